//! Followers that leave, lose the database, or have to wait for it.

use mtc_runtime::FeedRole::{Active, Standby};
use mtc_tests::{PATIENCE, pass, until};
use std::time::Instant;

use crate::site::{AT_FIRST, Site};

const RENAME: &str = "UPDATE users SET name = 'al' WHERE id = 1";
const RENAMED: &str = "al bob - | al | bob | 2";
const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_that_is_down_costs_the_hits_of_followed_entries_and_no_others() {
    let mut site = Site::start(0).await;
    site.postgres.psql("CREATE ROLE cache LOGIN REPLICATION");
    for _ in 0..3 {
        let builder = mtc_runtime::Cache::builder("test").redis(site.redis.url());
        site.add(builder, &site.postgres.url().replace("test@", "cache@")).await;
    }
    site.warm().await;
    assert_eq!(site.nodes[2].teams().await, 2);
    site.postgres.psql("ALTER ROLE cache NOLOGIN");
    site.postgres.psql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'cache'",
    );
    site.write(RENAME, RENAMED).await;
    site.write("UPDATE users SET name = 'bo' WHERE id = 2", "al bo - | al | bo | 2").await;
    let health = site.nodes[2].cache.health();
    assert!(health.degraded && health.l1_trusted && health.feed.unwrap().behind);
    let before = site.loads();
    for node in &site.nodes {
        assert_eq!(node.teams().await, 2);
    }
    assert_eq!(site.loads(), before);

    // Nothing that was loaded meanwhile outlives the changes that nobody read.
    site.postgres.psql("DELETE FROM users WHERE id = 2; ALTER ROLE cache LOGIN");
    site.warm().await;
    site.assert_seen("al - - | al |  | 1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_end_of_either_followers_session_loses_no_change_and_no_other_entry() {
    let site = Site::start(2).await;
    for (round, order) in ["ASC", "DESC", "ASC"].into_iter().enumerate() {
        let end = format!(
            "SELECT pg_terminate_backend(pid, 5000) FROM (SELECT pid FROM pg_stat_replication ORDER BY backend_start {order} LIMIT 1) AS one"
        );
        site.postgres.psql(&end);
        let rename = format!("UPDATE users SET name = '{round}' WHERE id = 1");
        site.write(&rename, &format!("{round} bob - | {round} | bob | 2")).await;
        site.caught_up().await;
        let before = site.loads();
        for node in &site.nodes {
            assert_eq!(node.name(2).await.unwrap(), "bob");
        }
        assert_eq!(site.loads(), before);
        site.warm().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_deploy_keeps_the_cache_warm_and_the_last_node_leaves_no_slot() {
    for nodes in [1, 3] {
        let mut site = Site::start(nodes).await;
        for _ in 0..nodes {
            site.add_node().await;
            let leaving = site.nodes.remove(site.place_of(Active).unwrap_or(0));
            leaving.cache.shutdown().await;
            site.caught_up().await;
            assert_eq!((site.loads_of_views().await, site.clears()), (0, 0));
        }
        site.write(RENAME, RENAMED).await;
        for node in &site.nodes {
            node.cache.shutdown().await;
        }
        until("the end of the slots", || site.postgres.psql(SLOTS) == "0").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn both_followers_may_leave_at_once() {
    let mut site = Site::start(3).await;
    let leaving = [Active, Standby].map(|role| site.nodes.remove(site.place_of(role).unwrap()));
    // Redis holds both at the release of their seats, so neither has heard of the other's leaving.
    site.redis.run("CLIENT PAUSE 100");
    tokio::join!(leaving[0].cache.shutdown(), leaving[1].cache.shutdown());
    site.caught_up().await;
    assert_eq!((site.loads_of_views().await, site.clears()), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_changed_while_no_node_ran_is_not_served_from_redis() {
    let mut site = Site::start(1).await;
    site.nodes.remove(0).cache.shutdown().await;
    site.postgres.psql(RENAME);
    site.add_node().await;
    assert_eq!(site.nodes[0].view().await, RENAMED);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_while_redis_is_frozen_is_seen_then_and_afterwards() {
    let site = Site::start(3).await;
    site.redis.freeze();
    site.write(RENAME, RENAMED).await;
    site.redis.thaw();
    site.warm().await;
    for node in &site.nodes {
        assert_eq!(node.view().await, RENAMED);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_waits_for_a_standby_does_not_leave_the_old_row_cached() {
    let site = Site::start(2).await;
    let start_standby = site.postgres.prepare_standby("second");
    site.postgres.set("synchronous_standby_names", "second");
    site.warm().await;
    let mut writer = site.postgres.client("psql", &["-Xq", "-c", RENAME]).spawn().unwrap();
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    until("the commit's wait", || site.postgres.psql(waiting) == "1").await;
    // The log has the commit now. Reads go on until the feed has either passed it or stopped at it.
    let logged = Instant::now();
    loop {
        let (elapsed, feed) = (logged.elapsed(), site.nodes[1].feed());
        assert_eq!(site.nodes[1].view().await, AT_FIRST);
        if feed.behind || feed.lag < elapsed || elapsed > PATIENCE {
            break;
        }
        pass(5).await;
    }
    let _standby = start_standby();
    assert!(writer.wait().unwrap().success());
    site.assert_seen(RENAMED).await;
    site.warm().await;
    site.assert_seen(RENAMED).await;
}
