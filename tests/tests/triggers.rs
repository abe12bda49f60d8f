//! `examples/triggers`, on a real PostgreSQL and Redis.

use mtc_runtime::Cache;
use mtc_tests::{Gates, PATIENCE, Postgres, Redis, Rig, until};
use mtc_triggers::{Follower, SCHEMA, products};
use sqlx::{AssertSqlSafe, PgPool, postgres::PgConnectOptions};
use std::{
    io,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

/// A period that never ends, so that no clear comes to the aid of the rule under test.
const NEVER: Duration = Duration::from_hours(1);
const PERIOD: Duration = Duration::from_secs(1);
/// Two periods, and as long again for a busy machine.
const BOUND: Duration = Duration::from_secs(4);
const REGION: &str = "product name";

/// What stands between the follower and PostgreSQL.
#[derive(Default)]
struct Network {
    /// Holds a `LISTEN` on its way to the server.
    listens: Gates<()>,
    /// Connections that have listened stay open, and carry nothing.
    listeners_silent: AtomicBool,
    /// So do the others, old and new.
    others_silent: AtomicBool,
}

impl Network {
    async fn serve(self: Arc<Self>, socket: TcpListener, port: u16) {
        let mut relays = JoinSet::new();
        loop {
            let (client, _) = socket.accept().await.unwrap();
            relays.spawn(Arc::clone(&self).relay(client, port));
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream, port: u16) -> io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        let mut silent = &self.others_silent;
        loop {
            let (mut up, mut down) = (Vec::with_capacity(1 << 16), Vec::with_capacity(1 << 16));
            let read = tokio::select! {
                read = client.read_buf(&mut up) => read?,
                read = server.read_buf(&mut down) => read?,
            };
            if silent.load(Relaxed) {
                return std::future::pending().await;
            }
            if read == 0 {
                return Ok(());
            }
            if String::from_utf8_lossy(&up).contains("LISTEN \"") {
                self.listens.pass(()).await;
                silent = &self.listeners_silent;
            }
            server.write_all(&up).await?;
            client.write_all(&down).await?;
        }
    }
}

/// Two nodes, of which the first has the follower. Products 1 and 2 are there, named "first".
struct Site {
    nodes: [Cache; 2],
    db: PgPool,
    /// The same database, by way of `network`.
    distant_db: PgPool,
    network: Arc<Network>,
    _relays: AbortOnDropHandle<()>,
    _servers: (Postgres, Redis),
}

impl Site {
    async fn new() -> Self {
        let (postgres, redis) = (Postgres::start(), Redis::start());
        let options: PgConnectOptions = postgres.database("shop").parse().unwrap();
        let options = options.password("hunter-password");
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let distant = options.clone().port(socket.local_addr().unwrap().port());
        let network = Arc::<Network>::default();
        let relays = tokio::spawn(Arc::clone(&network).serve(socket, options.get_port()));
        // Nothing expires, so only the follower can end a stale answer.
        let node = async || {
            let builder = Rig::patient(Cache::builder("test")).missing_ttl(NEVER);
            builder.redis(redis.url()).build().await.unwrap()
        };
        let site = Self {
            nodes: [node().await, node().await],
            db: PgPool::connect_lazy_with(options.options([("search_path", "mtc_triggers")])),
            distant_db: PgPool::connect_lazy_with(distant),
            network,
            _relays: AbortOnDropHandle::new(relays),
            _servers: (postgres, redis),
        };
        site.run(SCHEMA).await;
        site.run("INSERT INTO products VALUES (1, 'first'), (2, 'first')").await;
        site
    }

    fn start(&self, period: Duration) -> Follower {
        Follower::start(&self.nodes[0], &self.distant_db, period)
    }

    async fn follow(&self, period: Duration) -> Follower {
        let follower = self.start(period);
        until("the first echo", || follower.is_listening()).await;
        follower
    }

    async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.db).await.unwrap();
    }

    async fn read(&self, node: &Cache, id: i64) -> Option<String> {
        node.scope(products::name(&self.db, id)).await.unwrap()
    }

    fn loads(&self) -> u64 {
        self.nodes.iter().map(|node| node.stats().region(REGION).loads()).sum()
    }

    /// Waits until both nodes give this answer without a load, so that it is there to go stale.
    async fn cached(&self, id: i64, name: Option<&str>) {
        eventually(&format!("product {id} is cached as {name:?}"), async || {
            let loads = self.loads();
            let names = [self.read(&self.nodes[0], id).await, self.read(&self.nodes[1], id).await];
            names.iter().all(|read| read.as_deref() == name) && self.loads() == loads
        })
        .await;
    }

    /// Renames product 1, and gives how long the cache took to follow.
    async fn rename(&self, name: &str) -> Duration {
        self.run(&format!("UPDATE products SET name = '{name}' WHERE id = 1")).await;
        let committed = Instant::now();
        self.cached(1, Some(name)).await;
        committed.elapsed()
    }

    /// Changes product 2 without a notification, so that only a clear can reveal it.
    async fn plant_witness(&self) {
        self.cached(2, Some("first")).await;
        self.run(
            "ALTER TABLE products DISABLE TRIGGER notify_update;
            UPDATE products SET name = 'cleared' WHERE id = 2;
            ALTER TABLE products ENABLE ALWAYS TRIGGER notify_update",
        )
        .await;
    }

    async fn was_cleared(&self) -> bool {
        self.read(&self.nodes[0], 2).await.unwrap() == "cleared"
    }

    async fn followers_connections(&self) -> i64 {
        let count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'mtc follower'";
        sqlx::query_scalar(count).fetch_one(&self.db).await.unwrap()
    }

    async fn terminate_listener(&self) {
        let terminate =
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'";
        let ended: Vec<bool> = sqlx::query_scalar(terminate).fetch_all(&self.db).await.unwrap();
        assert_eq!(ended, [true]);
    }
}

/// `until`, for a condition that has to ask a server.
async fn eventually(what: &str, condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    assert!(timeout(PATIENCE, waiting).await.is_ok(), "never happened: {what}");
}

#[tokio::test]
async fn each_kind_of_statement_invalidates_its_own_rows_on_both_nodes() {
    let site = Site::new().await;
    let _follower = site.follow(NEVER).await;
    site.plant_witness().await;
    for (sql, third, fourth) in [
        ("DELETE FROM products WHERE false", None, None),
        ("INSERT INTO products VALUES (3, 'a')", Some("a"), None),
        ("UPDATE products SET name = 'b' WHERE id = 3", Some("b"), None),
        ("UPDATE products SET id = 4 WHERE id = 3", None, Some("b")),
        (
            "INSERT INTO products VALUES (3, 'c'), (4, 'c') ON CONFLICT (id) DO UPDATE SET name = 'd'",
            Some("c"),
            Some("d"),
        ),
        ("BEGIN; TRUNCATE products; ROLLBACK", Some("c"), Some("d")),
        ("DELETE FROM products WHERE id = 3", None, Some("d")),
        (
            "SET LOCAL session_replication_role = replica; DELETE FROM products WHERE id = 4",
            None,
            None,
        ),
    ] {
        site.run(sql).await;
        site.cached(3, third).await;
        site.cached(4, fourth).await;
    }
    assert!(!site.was_cleared().await);

    site.run("TRUNCATE products").await;
    site.cached(2, None).await;
}

#[tokio::test]
async fn an_unreadable_payload_clears() {
    let site = Site::new().await;
    let _follower = site.follow(NEVER).await;
    site.run("ALTER TABLE products DISABLE TRIGGER notify_update").await;
    site.cached(1, Some("first")).await;
    for payload in ["", "7,", "7,x", "9223372036854775808", "é"] {
        let update = format!("UPDATE products SET name = '{payload}'");
        site.run(&format!("{update}; NOTIFY products_changed, '{payload}'")).await;
        site.cached(1, Some(payload)).await;
    }
}

#[tokio::test]
async fn a_change_just_before_the_first_listen_is_not_left_stale() {
    let site = Site::new().await;
    let listen = site.network.listens.hold(());
    let follower = site.start(NEVER);
    listen.reached().await;
    site.cached(1, Some("first")).await;
    site.run("UPDATE products SET name = 'unheard'").await;
    site.cached(1, Some("first")).await;
    assert!(!follower.is_listening());
    listen.open();
    site.cached(1, Some("unheard")).await;
}

#[tokio::test]
async fn a_change_while_the_connection_is_down_is_not_left_stale() {
    let site = Site::new().await;
    let follower = site.follow(NEVER).await;
    let listen = site.network.listens.hold(());
    site.terminate_listener().await;
    listen.reached().await;
    // The clear at the loss has to be through on the second node too.
    until("the clears", || site.nodes[1].stats().messages_received >= 2).await;
    site.cached(1, Some("first")).await;
    site.run("UPDATE products SET name = 'unheard'").await;
    site.cached(1, Some("first")).await;
    assert!(!follower.is_listening());

    listen.open();
    site.cached(1, Some("unheard")).await;
    until("the echo", || follower.is_listening()).await;
    site.rename("heard").await;
}

#[tokio::test]
async fn a_silent_listener_is_noticed_within_two_periods_and_replaced() {
    let site = Site::new().await;
    let follower = site.follow(PERIOD).await;
    site.cached(1, Some("first")).await;
    site.network.listeners_silent.store(true, Relaxed);
    assert!(site.rename("unheard").await < BOUND);
    assert!(!follower.is_listening());

    site.network.listeners_silent.store(false, Relaxed);
    until("the echo", || follower.is_listening()).await;
}

#[tokio::test]
async fn staleness_stays_bounded_while_the_follower_cannot_connect() {
    let site = Site::new().await;
    let follower = site.follow(PERIOD).await;
    site.cached(1, Some("first")).await;
    site.network.listeners_silent.store(true, Relaxed);
    site.network.others_silent.store(true, Relaxed);
    for name in ["second", "third", "fourth"] {
        assert!(site.rename(name).await < BOUND);
        assert!(!follower.is_listening());
    }
    timeout(PERIOD, follower.stop()).await.expect("stopping waits for the database");
}

#[tokio::test]
async fn followers_that_hear_their_echoes_do_not_clear() {
    let site = Site::new().await;
    let _followers = [site.follow(2 * PERIOD).await, site.follow(2 * PERIOD).await];
    site.plant_witness().await;
    let echoes = "SELECT min(query_start)::text FROM pg_stat_activity
        WHERE application_name = 'mtc follower' AND query LIKE '%pg_notify%'";
    let oldest = async || -> Option<String> {
        sqlx::query_scalar(echoes).fetch_one(&site.db).await.unwrap()
    };
    for _ in 0..4 {
        let before = oldest().await;
        eventually("another echo", async || oldest().await != before).await;
    }
    assert!(!site.was_cleared().await);
}

#[tokio::test]
async fn the_longest_list_of_ids_fits_a_payload_and_a_bulk_statement_is_one_clear() {
    let site = Site::new().await;
    site.run("INSERT INTO products SELECT generate_series(3, 200000), 'first'").await;
    let _follower = site.follow(NEVER).await;
    site.plant_witness().await;
    site.cached(i64::MIN, None).await;
    let (low, high) = (i64::MIN, i64::MIN + 299);
    site.run(&format!("INSERT INTO products SELECT generate_series({low}, {high}), 'long'")).await;
    site.cached(i64::MIN, Some("long")).await;
    assert!(!site.was_cleared().await);

    site.cached(200_000, Some("first")).await;
    site.run("UPDATE products SET name = 'bulk'").await;
    site.cached(200_000, Some("bulk")).await;
    // The clear at the start, the list, and one clear more.
    until("the messages", || site.nodes[1].stats().messages_received >= 302).await;
    assert_eq!(site.nodes[1].stats().messages_received, 302);
}

#[tokio::test]
async fn a_flood_of_small_statements_is_not_worked_through_key_by_key() {
    let site = Site::new().await;
    let _follower = site.follow(NEVER).await;
    site.plant_witness().await;
    site.cached(50_000, None).await;
    let inserts = "FOR id IN 3..50000 LOOP INSERT INTO products VALUES (id, 'flood'); END LOOP";
    site.run(&format!("DO $$ BEGIN {inserts}; END $$")).await;
    site.cached(50_000, Some("flood")).await;
    assert!(site.was_cleared().await);
}

#[tokio::test]
async fn a_follower_that_is_stopped_or_dropped_leaves_no_connection() {
    let site = Site::new().await;
    for dropped in [false, true] {
        let follower = site.follow(NEVER).await;
        assert_eq!(site.followers_connections().await, 2);
        if dropped {
            drop(follower)
        } else {
            follower.stop().await
        }
        eventually("the connections end", async || site.followers_connections().await == 0).await;
    }
}

#[tokio::test]
async fn no_key_value_or_password_is_logged() {
    const KEY: i64 = 7_351_908_264_017;
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    subscriber.with_writer(Arc::new(log.reopen().unwrap())).init();

    let site = Site::new().await;
    let follower = site.follow(NEVER).await;
    site.cached(KEY, None).await;
    // Bound, since sqlx logs the text of the test's own statements.
    let insert = sqlx::query("INSERT INTO products VALUES ($1, $2)").bind(KEY).bind("hunter-value");
    insert.execute(&site.db).await.unwrap();
    site.cached(KEY, Some("hunter-value")).await;
    site.plant_witness().await;
    let notify = sqlx::query("SELECT pg_notify('products_changed', $1)").bind("hunter-payload");
    notify.execute(&site.db).await.unwrap();
    site.cached(2, Some("cleared")).await;
    let listen = site.network.listens.hold(());
    site.terminate_listener().await;
    listen.reached().await;
    follower.stop().await;

    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains("the connection was lost"));
    assert!(!log.contains("hunter") && !log.contains(&KEY.to_string()));
}

#[test]
fn the_program_prints_the_pages_table_with_and_without_redis() {
    let page = include_str!("../../docs/triggers.md");
    let table = page.split("```text\n").nth(1).unwrap().split("```").next().unwrap();
    let (postgres, redis) = (Postgres::start(), Redis::start());
    let mut program = Command::new(env!("CARGO"));
    program.args(["run", "--quiet", "-p", "mtc-triggers"]);
    program.env("DATABASE_URL", postgres.database("shop")).env_remove("REDIS_URL");
    // The later runs start on what the earlier left in the table and in Redis.
    for _ in 0..3 {
        let output = program.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8(output.stdout).unwrap(), table);
        program.env("REDIS_URL", redis.url());
    }
    assert!(!redis.entry_keys().is_empty());
}
