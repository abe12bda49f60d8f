//! What each kind of change invalidates, and what it leaves.

use mtc_runtime::{Cache, Region, cache_update, feed};
use mtc_tests::{Deployment, pass};
use std::time::{Duration, Instant};

use crate::{
    HEAP, MAX_STALENESS,
    site::{AT_FIRST, NAMES, Site},
};

const UNPUBLISHED: &str =
    "ALTER PUBLICATION mtc DROP TABLE users; UPDATE users SET name = 'BO' WHERE id = 2;
    ALTER PUBLICATION mtc ADD TABLE users";

async fn every_kind_of_change(site: &Site) {
    for (sql, view) in [
        ("INSERT INTO users VALUES (3, 'cy', 1)", "ann bob cy | ann cy | bob | 3"),
        ("UPDATE users SET name = 'al' WHERE id = 1", "al bob cy | al cy | bob | 3"),
        ("UPDATE users SET team = 2 WHERE id = 1", "al bob cy | cy | al bob | 3"),
        ("DELETE FROM users WHERE id = 3", "al bob - |  | al bob | 2"),
        ("UPDATE users SET id = 3 WHERE id = 1", "- bob al |  | bob al | 2"),
        ("COPY users FROM PROGRAM 'echo 1,di,1' (FORMAT csv)", "di bob al | di | bob al | 3"),
        ("UPDATE users SET team = NULL WHERE id = 2", "di bob al | di | al | 3"),
        (
            "ALTER TABLE users ALTER name TYPE varchar(9) USING upper(name)",
            "DI BOB AL | DI | AL | 3",
        ),
        (UNPUBLISHED, "DI BO AL | DI | AL | 3"),
        ("DELETE FROM teams WHERE id = 2", "DI BO - | DI |  | 2"),
        ("TRUNCATE teams CASCADE", "- - - |  |  | 0"),
    ] {
        site.warm().await;
        site.write(sql, view).await;
    }
    assert!(site.nodes.iter().all(|node| node.cache.stats().feed_failures == 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_change_is_seen_on_every_node() {
    every_kind_of_change(&Site::start(3).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_single_process_needs_no_redis() {
    let mut site = Site::start(0).await;
    site.add(Cache::builder("test"), &site.postgres.url()).await;
    every_kind_of_change(&site).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_works_on_a_cluster() {
    let mut site = Site::start(0).await;
    let cluster = Deployment::cluster(false, Duration::from_secs(5));
    for _ in 0..2 {
        site.add(cluster.configure(Cache::builder("test")), &site.postgres.url()).await;
    }
    every_kind_of_change(&site).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_database_keeps_its_hits_and_a_change_costs_only_its_own() {
    let site = Site::start(3).await;
    let began = Instant::now();
    while began.elapsed() < 3 * MAX_STALENESS {
        assert_eq!(site.loads_of_views().await, 0);
        pass(20).await;
    }
    site.postgres.psql("INSERT INTO teams VALUES (3); BEGIN; DELETE FROM users; ROLLBACK");
    site.caught_up().await;
    assert_eq!(site.loads_of_views().await, 0);

    site.postgres.psql("UPDATE users SET name = 'al' WHERE id = 1");
    site.caught_up().await;
    // The name, the members of that team, and the count.
    assert_eq!(site.loads_of_views().await, 3);
    assert_eq!(site.postgres.psql("SELECT count(*) FROM pg_replication_slots"), "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_with_an_attribute_is_seen_at_once_and_its_echo_costs_one_load_at_most() {
    #[cache_update(NAMES, key = 1, cache = site.nodes[0].cache)]
    async fn rename(site: &Site) -> String {
        site.postgres.psql("UPDATE users SET name = 'al' WHERE id = 1 RETURNING name")
    }
    let site = Site::start(3).await;
    rename(&site).await;
    assert_eq!(site.nodes[0].name(1).await.unwrap(), "al");
    site.caught_up().await;
    let before = site.loads();
    for _ in 0..3 {
        for node in &site.nodes {
            assert_eq!(node.name(1).await.unwrap(), "al");
        }
        site.caught_up().await;
    }
    assert!(site.loads() - before <= 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_of_a_million_rows_takes_bounded_memory() {
    let site = Site::start(1).await;
    site.assert_seen(AT_FIRST).await;
    let live = || HEAP.stats().bytes_allocated.saturating_sub(HEAP.stats().bytes_deallocated);
    let (before, mut peak) = (live(), 0);
    let insert =
        "INSERT INTO users SELECT id, repeat('x', 100) FROM generate_series(4, 1000003) AS id";
    site.postgres.psql("ALTER TABLE users DROP CONSTRAINT users_team_fkey");
    site.postgres.psql(&format!("{insert}; UPDATE users SET name = 'al' WHERE id = 1"));
    let committed = Instant::now();
    while committed.elapsed() <= site.nodes[0].feed().lag {
        peak = peak.max(live());
        assert!(committed.elapsed() < 4 * mtc_tests::PATIENCE);
        pass(1).await;
    }
    let growth = peak.saturating_sub(before);
    println!("the heap grew by {} KiB, in {:?}", growth >> 10, committed.elapsed());
    assert!(growth < 32 << 20);
    assert_eq!(site.nodes[0].view().await, "al bob - | al | bob | 1000002");
    assert_eq!(site.nodes[0].cache.stats().feed_failures, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_and_keys_that_are_stored_out_of_line_are_followed() {
    static PARTS: Region<i32, String> = Region::new("part");
    static LONG: Region<String, String> = Region::new("long");
    let site = Site::start(0).await;
    let psql = |sql: &str| site.postgres.psql(sql);
    let long = psql(
        "CREATE TABLE parts (id INT PRIMARY KEY, name TEXT) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (LIKE parts INCLUDING ALL);
        CREATE TABLE long (id TEXT PRIMARY KEY, name TEXT);
        ALTER PUBLICATION mtc ADD TABLE parts, long;
        INSERT INTO high VALUES (11, 'a');
        INSERT INTO long SELECT string_agg(md5(n::text), ''), 'a' FROM generate_series(1, 75) AS n RETURNING id",
    );
    let feed = feed::Postgres::new(site.postgres.url()).key("parts", ["id"], &PARTS).key(
        "long",
        ["id"],
        &LONG,
    );
    let cache = Cache::builder("test").follow(feed).build().await.unwrap();
    let name = async |table: &str, id: String| {
        psql(&format!("SELECT name FROM {table} WHERE id = '{id}'"))
    };
    for (sql, expected) in [
        ("", ",,a"),
        ("INSERT INTO low VALUES (1, 'b')", "b,,a"),
        ("ALTER TABLE parts ATTACH PARTITION high FOR VALUES FROM (10) TO (20)", "b,a,a"),
        ("UPDATE high SET name = 'c'", "b,c,a"),
        ("TRUNCATE low", ",c,a"),
        ("DROP TABLE high", ",,a"),
        ("UPDATE long SET name = 'd'", ",,d"),
    ] {
        psql(sql);
        crate::site::caught_up(&cache).await;
        let reads = async {
            [
                PARTS.get_or_load(1, || name("parts", "1".into())).await,
                PARTS.get_or_load(11, || name("parts", "11".into())).await,
                LONG.get_or_load(long.clone(), || name("long", long.clone())).await,
            ]
        };
        assert_eq!(cache.scope(reads).await.join(","), expected, "{sql}");
    }
    assert!(cache.stats().region("long").l1_hits >= 4);
}
