//! For each rule of the protocol, the shortest schedule that serves a stale row without it.

use mtc_runtime::l2::CommandKind::{Fill, Write};
use mtc_tests::{At, Mode, Point, Rig, USERS, until};

#[tokio::test]
async fn lease_keeps_a_slow_load_out_of_an_expired_entry() {
    let rig = Rig::racing(Mode::Both).await;
    let loaded = rig.db.hold(Point::Loaded);
    let read = rig.a.spawn_read(1);
    loaded.reached().await;
    let committed = rig.db.hold(Point::Committed);
    let second = rig.a.spawn_save(1);
    committed.reached().await;
    rig.b.save(1, "third").await.unwrap();
    committed.open();
    second.await.unwrap();
    rig.redis().lose_entries();
    loaded.open();
    read.await.unwrap();
    rig.assert_converged(1).await;
    assert_eq!(rig.a.stats().l2_stores_rejected, 1);
}

#[tokio::test]
async fn spoil_keeps_an_overtaken_load_out_of_l1() {
    let rig = Rig::racing(Mode::Both).await;
    let stored = rig.b.faults.hold(At::After(Fill));
    let read = rig.b.spawn_read(1);
    stored.reached().await;
    rig.a.save(1, "second").await.unwrap();
    assert_eq!(rig.a.version(1).await, Some(2));
    rig.messages_through().await;
    stored.open();
    assert_eq!(read.await.unwrap(), Some(1));
    rig.assert_converged(1).await;
    assert_eq!(rig.b.stats().l1_fills_skipped, 1);
}

#[tokio::test]
async fn spoil_keeps_later_reads_out_of_an_overtaken_flight() {
    let rig = Rig::racing(Mode::Both).await;
    let stored = rig.b.faults.hold(At::After(Fill));
    let earlier = rig.b.spawn_read(1);
    stored.reached().await;
    rig.a.save(1, "second").await.unwrap();
    rig.messages_through().await;
    let later = rig.b.spawn_read(1);
    until("the later read's miss", || rig.b.stats().l1_misses == 2).await;
    stored.open();
    assert_eq!((earlier.await.unwrap(), later.await.unwrap()), (Some(1), Some(2)));
}

#[tokio::test]
async fn spoil_keeps_an_overtaken_write_out_of_its_own_l1() {
    let rig = Rig::racing(Mode::Both).await;
    let accepted = rig.a.faults.hold(At::After(Write));
    let second = rig.a.spawn_save(1);
    accepted.reached().await;
    rig.b.save(1, "third").await.unwrap();
    rig.messages_through().await;
    accepted.open();
    second.await.unwrap();
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn publish_announces_a_write_that_lost_to_a_load() {
    let rig = Rig::racing(Mode::Both).await;
    let accepted = rig.a.faults.hold(At::After(Write));
    let second = rig.a.spawn_save(1);
    accepted.reached().await;
    let committed = rig.db.hold(Point::Committed);
    let third = rig.b.spawn_save(1);
    committed.reached().await;
    rig.messages_through().await;
    rig.redis().lose_entries();
    let loaded = rig.db.hold(Point::Loaded);
    let stored = rig.a.faults.hold(At::After(Fill));
    let read = rig.a.spawn_read(1);
    loaded.reached().await;
    accepted.open();
    second.await.unwrap();
    loaded.open();
    stored.reached().await;
    committed.open();
    third.await.unwrap();
    assert_eq!(rig.b.stats().l2_writes_rejected, 1);
    stored.open();
    read.await.unwrap();
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn resync_voids_l1_after_a_lost_message() {
    let rig = Rig::racing(Mode::Both).await;
    rig.a.save(1, "second").await.unwrap();
    rig.a.faults.hold_messages();
    rig.b.save(1, "third").await.unwrap();
    assert_eq!(rig.a.version(1).await, Some(2));
    rig.a.faults.break_subscription();
    until("the new subscription", || rig.a.cache.stats().resyncs == 1).await;
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn resync_voids_a_load_in_flight_after_a_lost_message() {
    let rig = Rig::racing(Mode::Both).await;
    let stored = rig.a.faults.hold(At::After(Fill));
    let read = rig.a.spawn_read(1);
    stored.reached().await;
    rig.a.faults.break_subscription();
    rig.b.save(1, "second").await.unwrap();
    until("the new subscription", || rig.a.cache.stats().resyncs == 1).await;
    stored.open();
    read.await.unwrap();
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn conflict_leaves_a_delete_with_an_outdated_version_to_the_database() {
    let rig = Rig::racing(Mode::Both).await;
    rig.a.save(1, "second").await.unwrap();
    rig.db.delete(1).await.unwrap();
    rig.b.cache.scope(USERS.evict(1, 1)).await;
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn conflict_lets_a_deleted_row_come_back() {
    let rig = Rig::racing(Mode::Both).await;
    rig.a.delete(1).await.unwrap();
    assert_eq!(rig.b.version(1).await, None);
    rig.a.save(1, "again").await.unwrap();
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn replay_carries_no_value_into_an_expired_entry() {
    let rig = Rig::racing(Mode::Both).await;
    rig.a.faults.fail_writes(true);
    rig.a.save(1, "second").await.unwrap();
    rig.b.save(1, "third").await.unwrap();
    rig.redis().lose_entries();
    rig.a.faults.fail_writes(false);
    rig.a.replayed().await;
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn pending_keeps_a_writer_from_reading_its_old_row_in_l2() {
    let rig = Rig::racing(Mode::Both).await;
    let loaded = rig.db.hold(Point::Loaded);
    let read = rig.a.spawn_read(1);
    loaded.reached().await;
    rig.a.faults.fail_writes(true);
    rig.a.save(1, "second").await.unwrap();
    loaded.open();
    read.await.unwrap();
    assert_eq!(rig.a.stats().l2_stores_accepted, 1, "L2 holds the old row");
    assert_eq!(rig.a.version(1).await, Some(2));
    rig.a.faults.fail_writes(false);
    rig.a.replayed().await;
    rig.assert_converged(1).await;
}
