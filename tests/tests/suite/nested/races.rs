//! Writes that come while an entry is being built, or that its node has yet to hear of.

use mtc_runtime::{Region, cached_read, l2::CommandKind};
use mtc_tests::{At, DbError, Mode, Node, Point, Rig, in_modes, pass};

use super::{PAGES, Versions, assert_seen, builds, page, rows, truth};

static SLOW: Region<(), Versions> = Region::new("slow view");

/// Row 1, and then a query of its own, at which a test can hold it.
#[cached_read(SLOW, key = (), cache = node.cache, skip(node))]
async fn slow(node: &Node) -> Result<Versions, DbError> {
    let versions = rows(node, 1..2).await;
    node.db.select(99).await.and(versions)
}

in_modes!(#[tokio::test] a_write_during_the_outer_body_is_not_lost: l1_only, l2_only, both);
async fn a_write_during_the_outer_body_is_not_lost(mode: Mode) {
    for on_the_writer in [true, false] {
        let rig = Rig::racing(mode).await;
        let builder = if on_the_writer { &rig.a } else { &rig.b };
        builder.version(1).await;
        let held = rig.db.hold(Point::Loaded);
        let building = builder.spawn(async |node| slow(&node).await);
        held.reached().await;
        rig.a.save(1, "meanwhile").await.unwrap();
        rig.messages_through().await;
        held.open();
        assert_eq!(building.await.unwrap(), Ok(vec![Some(1)]));
        assert_seen(&rig, slow, 1..2).await;
    }
}

in_modes!(#[tokio::test(start_paused = true)] a_read_after_the_write_does_not_share_the_old_build: l1_only, l2_only, both);
async fn a_read_after_the_write_does_not_share_the_old_build(mode: Mode) {
    let rig = Rig::paused(mode).await;
    rig.a.version(1).await;
    let held = rig.db.hold(Point::Loaded);
    let before = [(); 9].map(|()| rig.a.spawn(async |node| slow(&node).await));
    pass(5).await;
    rig.a.save(1, "meanwhile").await.unwrap();
    let after = rig.a.spawn(async |node| slow(&node).await);
    pass(5).await;
    held.open();
    for read in before {
        assert_eq!(read.await.unwrap(), Ok(vec![Some(1)]));
    }
    assert_eq!(after.await.unwrap(), Ok(vec![Some(2)]));
    assert_eq!(builds(&rig, mode, SLOW.name()), 2);
}

#[tokio::test]
async fn a_part_that_is_a_moment_behind_gives_an_entry_that_is_void_in_redis() {
    let rig = Rig::racing(Mode::Both).await;
    rig.b.version(1).await;
    rig.b.faults.hold_messages();
    rig.a.save(1, "unheard").await.unwrap();
    assert_eq!(page(&rig.b).await.unwrap()[1], Some(1));
    assert_eq!(page(&rig.a).await, truth(&rig, 0..6));
    rig.b.faults.release_messages();
    assert_seen(&rig, page, 0..6).await;
}

#[tokio::test]
async fn a_write_right_after_the_check_keeps_the_entry_out_of_l1() {
    let rig = Rig::racing(Mode::Both).await;
    page(&rig.a).await.unwrap();
    let checked = rig.b.faults.hold(At::After(CommandKind::Check));
    let reading = rig.b.spawn(async |node| page(&node).await);
    checked.reached().await;
    rig.a.save(1, "meanwhile").await.unwrap();
    rig.messages_through().await;
    checked.open();
    assert_eq!(reading.await.unwrap().unwrap()[1], Some(1));
    assert_seen(&rig, page, 0..6).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_hears_nothing_keeps_the_bound_for_the_oldest_part() {
    let rig = Rig::paused(Mode::Both).await;
    rig.b.faults.partition(true);
    pass(1_100).await;
    rig.b.version(1).await;
    rig.a.save(1, "unheard").await.unwrap();
    pass(900).await;
    assert_eq!(page(&rig.b).await.unwrap()[1], Some(1));
    pass(101).await;
    assert_eq!(page(&rig.b).await, truth(&rig, 0..6));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_waits_in_the_outbox_is_seen_by_its_own_node() {
    let rig = Rig::paused(Mode::Both).await;
    page(&rig.a).await.unwrap();
    rig.a.faults.fail_writes(true);
    rig.a.save(1, "pending").await.unwrap();
    assert_eq!(page(&rig.a).await, truth(&rig, 0..6));
    rig.a.faults.fail_writes(false);
    rig.a.replayed().await;
    assert_seen(&rig, page, 0..6).await;
}

#[tokio::test(start_paused = true)]
async fn without_redis_a_page_is_kept_for_a_second_and_follows_its_own_nodes_writes() {
    let rig = Rig::paused(Mode::Both).await;
    rig.a.faults.partition(true);
    pass(1_100).await;
    for built in [1, 2] {
        assert_eq!([page(&rig.a).await, page(&rig.a).await], [(); 2].map(|()| truth(&rig, 0..6)));
        assert_eq!(builds(&rig, Mode::Both, PAGES.name()), built);
        rig.a.save(1, "own").await.unwrap();
    }
    page(&rig.a).await.unwrap();
    rig.b.save(1, "a peer's").await.unwrap();
    pass(1_001).await;
    assert_eq!(page(&rig.a).await, truth(&rig, 0..6));
}

#[tokio::test(start_paused = true)]
async fn a_row_from_a_lagging_replica_is_stored_in_no_entry() {
    let rig = Rig::paused(Mode::Both).await;
    let old = rig.db.row(1).unwrap();
    let new = rig.db.put(1, "new");
    rig.a.cache.scope(mtc_tests::USERS.update(1, new.clone())).await;
    rig.db.restore(old);
    assert_eq!(page(&rig.b).await.unwrap()[1], Some(1));
    rig.db.restore(new);
    assert_seen(&rig, page, 0..6).await;
}
