//! How soon a commit reaches a peer's L1 by way of the feed, and whether the feed keeps up with `pgbench`.

use mtc_bench::{Series, builder, heading};
use mtc_runtime::{Cache, FeedRole, Region, feed};
use mtc_tests::{Postgres, Redis, until};
use sqlx::PgPool;
use std::{
    thread::sleep,
    time::{Duration, Instant},
};
use tokio::runtime::Runtime;

const COMMITS: i64 = 2_000;
const CLIENTS: [&str; 4] = ["1", "2", "4", "8"];

static BALANCES: Region<i64, i64> = Region::new("balance");
static BY_HAND: Region<i64, i64> = Region::new("balance, not followed");

/// Microseconds from a commit's return until a read on `peer` has missed L1 and L2, and calls its loader.
async fn delay(db: &PgPool, peer: &Cache, writer: Option<&Cache>, id: i64) -> f64 {
    let region = if writer.is_some() { &BY_HAND } else { &BALANCES };
    let misses = async || {
        let mut has_loaded = None;
        let load = || {
            has_loaded = Some(Instant::now());
            async { id }
        };
        peer.scope(region.get_or_load(id, load)).await;
        has_loaded
    };
    while misses().await.is_some() {}
    let update = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = $1";
    sqlx::query(update).bind(id).execute(db).await.unwrap();
    let committed = Instant::now();
    if let Some(writer) = writer {
        writer.scope(region.invalidate(id)).await;
    }
    loop {
        match misses().await {
            Some(at) => return (at - committed).as_secs_f64() * 1e6,
            None => sleep(Duration::from_micros(20)),
        }
    }
}

/// Updates a second, and the greatest lag that any of `nodes` has had meanwhile.
fn pgbench(postgres: &Postgres, clients: &str, nodes: &[Cache]) -> (f64, Duration) {
    let script = "\\set id random(1, 100000)\nUPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :id;\n";
    let script = postgres.write("update.sql", script);
    let arguments =
        ["-n", "-M", "prepared", "-c", clients, "-T", "10", "-f", script.to_str().unwrap()];
    let (mut running, mut lag) =
        (postgres.client("pgbench", &arguments).spawn().unwrap(), Duration::ZERO);
    while running.try_wait().unwrap().is_none() {
        lag = nodes.iter().map(|node| node.health().feed.unwrap().lag).fold(lag, Ord::max);
        sleep(Duration::from_millis(10));
    }
    let report = std::io::read_to_string(running.stdout.unwrap()).unwrap();
    (report.split_once("tps = ").unwrap().1.split(' ').next().unwrap().parse().unwrap(), lag)
}

pub fn run() {
    let (postgres, redis, runtime) =
        (Postgres::start_logical(), Redis::start(), Runtime::new().unwrap());
    assert!(postgres.client("pgbench", &["-i", "-q"]).output().unwrap().status.success());
    postgres.psql("CREATE PUBLICATION mtc FOR TABLE pgbench_accounts");
    let without_feed = CLIENTS.map(|clients| pgbench(&postgres, clients, &[]).0);
    let nodes = [(); 3].map(|()| {
        let feed = feed::Postgres::new(postgres.url()).key("pgbench_accounts", ["aid"], &BALANCES);
        runtime.block_on(builder("feed").redis(redis.url()).follow(feed).build()).unwrap()
    });
    let in_role = |role| nodes.iter().find(|node| node.health().feed.unwrap().role == role);
    runtime.block_on(until("the standby", || in_role(FeedRole::Standby).is_some()));
    let (peer, writer) = (in_role(FeedRole::Listener).unwrap(), in_role(FeedRole::Standby));

    let mut delays = [Series::default(), Series::default()];
    runtime.block_on(async {
        let db = PgPool::connect(&postgres.url()).await.unwrap();
        for id in 1..=COMMITS {
            delays[0].0.push(delay(&db, peer, None, id).await);
            delays[1].0.push(delay(&db, peer, writer, COMMITS + id).await);
        }
    });
    heading(&["From the commit to a peer's miss", "Median, µs", "p99, µs"]);
    for (name, delays) in ["By the feed", "By the writer's own `invalidate`"].iter().zip(delays) {
        println!("| {name} | {:.0} | {:.0} |", delays.median(), delays.quantile(0.99));
    }

    let clears = || nodes.iter().map(|node| node.stats().feed_clears).sum::<u64>();
    heading(&[
        "Clients",
        "Updates a second, alone",
        "With the nodes",
        "Greatest lag, ms",
        "Clears",
    ]);
    for (clients, alone) in CLIENTS.into_iter().zip(without_feed) {
        let (before, (with_feed, lag)) = (clears(), pgbench(&postgres, clients, &nodes));
        println!(
            "| {clients} | {alone:.0} | {with_feed:.0} | {} | {} |",
            lag.as_millis(),
            clears() - before
        );
    }
    nodes.iter().for_each(|node| runtime.block_on(node.shutdown()));
}
