use mtc_runtime::l2::CommandKind::{Read, Write};
use mtc_tests::{At, DbError, Mode, Node, Point, Rig, in_modes, until};

async fn reads_back_each_kind_of_write(node: &Node) {
    let saved = node.save(1, "saved").await.unwrap();
    assert_eq!(node.find(1).await.unwrap(), Some(saved));
    node.touch(1).await.unwrap();
    assert_eq!(node.find(1).await.unwrap(), node.db.row(1));
    node.delete(1).await.unwrap();
    assert_eq!(node.find(1).await.unwrap(), None);
    let again = node.save(1, "again").await.unwrap();
    assert_eq!(node.find(1).await.unwrap(), Some(again));
}

in_modes!(#[tokio::test] with_no_help_from_messages: l1_only, l2_only, both);
async fn with_no_help_from_messages(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    rig.a.faults.hold_messages();
    reads_back_each_kind_of_write(&rig.a).await;
}

in_modes!(#[tokio::test] while_redis_is_down: l2_only, both);
async fn while_redis_is_down(mode: Mode) {
    let mut rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    rig.redis_mut().stop();
    reads_back_each_kind_of_write(&rig.a).await;
}

in_modes!(#[tokio::test] between_recovery_and_replay: l2_only, both);
async fn between_recovery_and_replay(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    rig.a.faults.partition(true);
    rig.a.save(1, "second").await.unwrap();
    let replay = rig.a.faults.hold(At::Before(Write));
    rig.a.faults.partition(false);
    replay.reached().await;
    assert_eq!(rig.a.version(1).await, Some(2));
}

in_modes!(#[tokio::test] past_a_load_that_began_before_the_write: l1_only, l2_only, both);
async fn past_a_load_that_began_before_the_write(mode: Mode) {
    let rig = Rig::racing(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let earlier = rig.a.spawn_read(1);
    loaded.reached().await;
    rig.a.touch(1).await.unwrap();
    let later = rig.a.spawn_read(1);
    until("the later read's own load", || rig.db.loads() == 2).await;
    assert_eq!(later.await.unwrap(), Some(2));
    loaded.open();
    earlier.await.unwrap();
    assert_eq!(rig.a.version(1).await, Some(2));
}

in_modes!(#[tokio::test] past_an_l2_hit_that_was_on_its_way: l2_only, both);
async fn past_an_l2_hit_that_was_on_its_way(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.b.version(1).await;
    let hit = rig.a.faults.hold(At::After(Read));
    let earlier = rig.a.spawn_read(1);
    hit.reached().await;
    rig.a.touch(1).await.unwrap();
    hit.open();
    assert_eq!(earlier.await.unwrap(), Some(1));
    assert_eq!(rig.a.version(1).await, Some(2));
}

in_modes!(#[tokio::test] after_a_write_that_failed_but_committed: l1_only, l2_only, both);
async fn after_a_write_that_failed_but_committed(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    let _invalidation = rig.a.faults.hold(At::Before(Write));
    rig.db.fail(true);
    assert_eq!(rig.a.save(1, "second").await, Err(DbError));
    rig.db.fail(false);
    assert_eq!(rig.a.version(1).await, Some(2));
}

#[tokio::test]
async fn when_the_entry_goes_back_to_an_older_one_during_the_load() {
    let rig = Rig::racing(Mode::L2Only).await;
    rig.a.version(1).await;
    let key = rig.redis().entry_keys().remove(0);
    let older: Vec<u8> = rig.redis().ask(&format!("GET {key}"));
    rig.a.touch(1).await.unwrap();
    let loaded = rig.db.hold(Point::Loaded);
    let read = rig.a.spawn_read(1);
    loaded.reached().await;
    rig.redis().run_with(&format!("SET {key}"), &older);
    loaded.open();
    assert_eq!((read.await.unwrap(), rig.a.stats().l2_stores_rejected), (Some(2), 1));
}

/// The node has a new connection, to a server without the delete, and has not yet subscribed again.
#[tokio::test]
async fn when_an_older_write_lands_on_a_server_that_lost_the_newer_one() {
    let rig = Rig::racing(Mode::Both).await;
    let committed = rig.db.hold(Point::Committed);
    let older = rig.a.spawn_save(1);
    committed.reached().await;
    rig.a.delete(1).await.unwrap();
    rig.redis().run("FLUSHALL");
    rig.redis().run("CLIENT KILL TYPE normal");
    rig.a.touch(2).await.unwrap();
    rig.a.replayed().await;
    committed.open();
    older.await.unwrap();
    assert_eq!((rig.a.version(1).await, rig.a.cache.stats().resyncs), (None, 0));
}
