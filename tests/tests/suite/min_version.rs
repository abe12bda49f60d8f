//! `min_version`

use mtc_runtime::{cached_batch, cached_read};
use mtc_tests::{Mode, Node, Point, Rig, USERS, User, in_modes};

#[cached_read(USERS, key = id, skip(node), cache = node.cache, min_version = seen)]
async fn find(node: &Node, id: i64, seen: Option<i64>) -> Option<User> {
    node.db.select(id).await.unwrap()
}

#[cached_batch(USERS, keys = ids, row_key = ret.id, skip(node), cache = node.cache, min_version = seen)]
async fn find_all(node: &Node, ids: &[i64], seen: i32) -> Vec<User> {
    node.db.select_where(|user| ids.contains(&user.id)).await.unwrap()
}

#[tokio::test]
async fn a_peer_whose_message_is_late_reads_the_write_without_a_load() {
    let rig = Rig::racing(Mode::Both).await;
    rig.b.version(1).await;
    rig.b.faults.hold_messages();
    let saved = rig.a.save(1, "new").await.unwrap();
    assert_eq!(find(&rig.b, 1, None).await.unwrap().version, 1);
    assert_eq!(find(&rig.b, 1, Some(saved.version)).await, Some(saved));
    assert_eq!((rig.b.version(1).await, rig.db.loads()), (Some(2), 1));
}

in_modes!(#[tokio::test] an_older_entry_is_repaired_in_both_tiers: l1_only, l2_only, both);
async fn an_older_entry_is_repaired_in_both_tiers(mode: Mode) {
    let rig = Rig::racing(mode).await;
    assert_eq!((rig.a.version(1).await, rig.a.version(2).await), (Some(1), None));
    let rows = [rig.db.put(1, "unseen"), rig.db.put(2, "unseen")];
    assert_eq!(find(&rig.a, 1, Some(1)).await.unwrap().version, 1);
    for row in rows {
        assert_eq!(find(&rig.a, row.id, Some(row.version)).await.as_ref(), Some(&row));
        for node in [&rig.a, &rig.b] {
            assert_eq!(node.find(row.id).await.unwrap().as_ref(), Some(&row));
        }
    }
    assert_eq!(rig.db.loads(), 4);
}

in_modes!(#[tokio::test] a_tombstone_counts_at_its_version: l1_only, l2_only, both);
async fn a_tombstone_counts_at_its_version(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.a.delete(1).await.unwrap();
    assert_eq!((find(&rig.a, 1, Some(1)).await, rig.db.loads()), (None, 0));
    let reborn = rig.db.put(1, "unseen");
    assert_eq!(find_all(&rig.a, &[1], 2).await, [reborn]);
}

in_modes!(#[tokio::test] an_older_load_in_flight_does_not_answer: l1_only, l2_only, both);
async fn an_older_load_in_flight_does_not_answer(mode: Mode) {
    let rig = Rig::racing(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let old = rig.a.spawn_read(1);
    loaded.reached().await;
    let new = rig.db.put(1, "unseen");
    let mut read = Box::pin(find(&rig.a, 1, Some(2)));
    assert!(futures_util::FutureExt::now_or_never(&mut read).is_none());
    loaded.open();
    assert_eq!((old.await.unwrap(), read.await), (Some(1), Some(new)));
}

in_modes!(#[tokio::test] what_a_lagging_replica_gives_is_returned_and_not_stored: l1_only, l2_only, both);
async fn what_a_lagging_replica_gives_is_returned_and_not_stored(mode: Mode) {
    let rig = Rig::racing(mode).await;
    assert_eq!(find(&rig.a, 1, Some(2)).await.unwrap().version, 1);
    rig.db.put(1, "caught up");
    assert_eq!(rig.a.version(1).await, Some(2));
}

#[tokio::test]
async fn a_lagging_replica_brings_no_deleted_row_back() {
    let rig = Rig::racing(Mode::Both).await;
    let old = rig.db.row(1).unwrap();
    rig.a.delete(1).await.unwrap();
    rig.messages_through().await;
    rig.db.restore(old);
    let loaded = rig.db.hold(Point::Loaded);
    let careful = rig.b.spawn(async |node| find(&node, 1, Some(2)).await);
    loaded.reached().await;
    let mut plain = Box::pin(rig.b.version(1));
    assert!(futures_util::FutureExt::now_or_never(&mut plain).is_none());
    loaded.open();
    assert_eq!((careful.await.unwrap(), plain.await), (None, None));
}
