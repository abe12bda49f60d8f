//! `inspect` and `health`

use mtc_runtime::{
    EntryState::{self, Absent, Fence, Missing, Stale, Tombstone, Unknown, Value, Void},
    Inspection,
};
use mtc_tests::{Mode, Node, Rig, USERS, pass};
use std::time::Duration;

async fn inspect(node: &Node, id: i64) -> Inspection {
    node.cache.scope(USERS.inspect(id)).await.unwrap()
}

async fn states(node: &Node, id: i64) -> [(EntryState, Option<i64>); 2] {
    let Inspection { l1, l2, .. } = inspect(node, id).await;
    [l1, l2].map(|tier| (tier.state, tier.version))
}

#[tokio::test]
async fn inspect_follows_a_key_through_its_states_and_changes_nothing() {
    let rig = Rig::racing(Mode::Both).await;
    assert_eq!(states(&rig.a, 1).await, [(Absent, None); 2]);
    assert!(rig.redis().entry_keys().is_empty());
    rig.a.version(1).await;
    assert_eq!(states(&rig.a, 1).await, [(Value, Some(1)); 2]);
    assert_eq!(rig.redis().entry_keys(), [inspect(&rig.a, 1).await.redis_key.unwrap()]);
    for _ in 0..2 {
        assert_eq!(states(&rig.b, 1).await, [(Absent, None), (Value, Some(1))]);
    }
    rig.a.delete(1).await.unwrap();
    assert_eq!(states(&rig.a, 1).await, [(Tombstone, Some(1)); 2]);
    rig.a.touch(1).await.unwrap();
    assert_eq!(states(&rig.a, 1).await, [(Absent, None), (Fence, Some(2))]);
    rig.a.version(2).await;
    assert_eq!(states(&rig.a, 2).await, [(Missing, None); 2]);
    rig.a.cache.scope(USERS.clear()).await;
    assert_eq!(states(&rig.a, 2).await, [(Absent, None), (Void, None)]);
    assert_eq!(rig.b.stats().l2_hits + rig.b.stats().l1_misses, 0);
}

#[tokio::test(start_paused = true)]
async fn inspect_tells_the_time_left() {
    let rig = Rig::paused_with(Mode::Both, |builder| {
        builder
            .ttl(Duration::from_secs(100))
            .ttl_jitter(0.0)
            .stale_if_error(Duration::from_secs(50))
    })
    .await;
    let left = async || {
        let Inspection { l1, l2, .. } = inspect(&rig.a, 1).await;
        [l1, l2].map(|tier| (tier.state, tier.remaining.map(|left| left.as_secs())))
    };
    rig.a.version(1).await;
    pass(10_000).await;
    assert_eq!(left().await, [(Value, Some(50)), (Value, Some(90))]);
    pass(95_000).await;
    assert_eq!(left().await, [(Stale, Some(5)), (Stale, Some(45))]);
    rig.a.faults.partition(true);
    assert_eq!(left().await[1], (Unknown, None));
}

#[tokio::test(start_paused = true)]
async fn without_an_l2_a_cache_is_healthy_and_has_no_redis_key() {
    let rig = Rig::paused(Mode::L1Only).await;
    assert_eq!(inspect(&rig.a, 1).await.redis_key, None);
    let health = rig.a.cache.health();
    assert!(health.running && !health.degraded && !health.l2_up);
    assert_eq!(USERS.inspect(1).await, None);
}

#[tokio::test(start_paused = true)]
async fn an_outage_degrades_and_only_shutdown_stops() {
    let rig = Rig::paused(Mode::Both).await;
    let health = || {
        let health = rig.a.cache.health();
        ([health.running, health.degraded, health.l2_up, health.l1_trusted], health.pending_writes)
    };
    assert_eq!(health(), ([true, false, true, true], 0));
    rig.a.faults.hold_messages();
    pass(1_100).await;
    assert_eq!(health(), ([true, true, true, false], 0));
    rig.a.faults.partition(true);
    rig.a.touch(1).await.unwrap();
    assert_eq!(health(), ([true, true, false, false], 1));
    rig.a.faults.partition(false);
    pass(2_000).await;
    assert_eq!(health(), ([true, false, true, true], 0));
    rig.a.cache.shutdown().await;
    assert_eq!(health().0[..3], [false, true, false]);
}
