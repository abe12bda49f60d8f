//! `refresh_ahead`

use mtc_runtime::{Builder, cached_read, l2::CommandKind};
use mtc_tests::{At, DbError, Mode, Node, Point, Rig, USERS, User, in_modes, pass, until};
use std::time::Duration;
use tokio::time::Instant;

fn refreshing(builder: Builder) -> Builder {
    builder.ttl(Duration::from_secs(20)).ttl_jitter(0.0).refresh_ahead(Duration::from_secs(5))
}

/// Both nodes have read row 1, which is now due. The database has changed it unseen.
async fn due(mode: Mode) -> Rig {
    let rig = Rig::paused_with(mode, refreshing).await;
    assert_eq!([rig.a.version(1).await, rig.b.version(1).await], [Some(1); 2]);
    pass(14_000).await;
    assert_eq!([rig.a.version(1).await, rig.b.version(1).await], [Some(1); 2]);
    assert_eq!(rig.db.loads(), 1);
    rig.db.put(1, "unseen");
    pass(2_000).await;
    rig
}

#[cached_read(USERS, key = id, skip(node), cache = node.cache, background)]
async fn find_without_waiting(node: Node, id: i64) -> Result<Option<User>, DbError> {
    node.db.select(id).await
}

in_modes!(#[tokio::test(start_paused = true)] one_caller_reloads_and_no_other_waits: l1_only, l2_only, both);
async fn one_caller_reloads_and_no_other_waits(mode: Mode) {
    let rig = due(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let refresher = rig.a.spawn_read(1);
    loaded.reached().await;
    // Longer than a lease, and than the pause between two tries.
    for _ in 0..30 {
        let began = Instant::now();
        assert_eq!([rig.a.version(1).await, rig.b.version(1).await], [Some(1); 2]);
        assert_eq!(began.elapsed(), Duration::ZERO);
        pass(100).await;
    }
    loaded.open();
    assert_eq!(refresher.await.unwrap(), Some(2));
    pass(2_000).await;
    assert_eq!([rig.a.version(1).await, rig.b.version(1).await], [Some(2); 2]);
    assert_eq!((rig.db.loads(), rig.a.stats().refreshes), (2, 1));
}

in_modes!(#[tokio::test(start_paused = true)] a_hot_entry_never_expires: l1_only, l2_only, both);
async fn a_hot_entry_never_expires(mode: Mode) {
    let rig = Rig::paused_with(mode, refreshing).await;
    for _ in 0..1_000 {
        assert_eq!([rig.a.version(1).await, rig.b.version(1).await], [Some(1); 2]);
        pass(100).await;
    }
    let peer = if mode == Mode::L1Only { 0 } else { rig.b.stats().refreshes };
    assert_eq!((rig.db.loads(), rig.a.stats().refreshes + peer), (7, 6));
}

in_modes!(#[tokio::test(start_paused = true)] in_the_background_no_caller_waits: l1_only, l2_only, both);
async fn in_the_background_no_caller_waits(mode: Mode) {
    let rig = due(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let began = Instant::now();
    assert_eq!(find_without_waiting(rig.a.clone(), 1).await.unwrap().unwrap().version, 1);
    assert_eq!(began.elapsed(), Duration::ZERO);
    loaded.reached().await;
    loaded.open();
    pass(1).await;
    assert_eq!((rig.a.version(1).await, rig.db.loads()), (Some(2), 2));
    // A miss has nothing to answer with, and loads as ever.
    assert_eq!(find_without_waiting(rig.a.clone(), 2).await, Ok(None));
    assert_eq!(rig.db.loads(), 3);
}

in_modes!(#[tokio::test(start_paused = true)] of_two_nodes_that_find_it_due_one_reloads: l2_only, both);
async fn of_two_nodes_that_find_it_due_one_reloads(mode: Mode) {
    let rig = due(mode).await;
    let (looked, loaded) =
        (rig.a.faults.hold(At::After(CommandKind::Read)), rig.db.hold(Point::Loaded));
    let second = rig.a.spawn_read(1);
    looked.reached().await;
    let first = rig.b.spawn_read(1);
    loaded.reached().await;
    looked.open();
    assert_eq!(second.await.unwrap(), Some(1));
    loaded.open();
    assert_eq!((first.await.unwrap(), rig.db.loads()), (Some(2), 2));
}

#[tokio::test(start_paused = true)]
async fn shutdown_ends_a_refresh_in_the_background() {
    let rig = due(Mode::Both).await;
    let loaded = rig.db.hold(Point::Loaded);
    let idle = std::sync::Arc::strong_count(&rig.db);
    find_without_waiting(rig.a.clone(), 1).await.unwrap();
    loaded.reached().await;
    rig.a.cache.shutdown().await;
    until("the body is dropped", || std::sync::Arc::strong_count(&rig.db) == idle).await;
}

in_modes!(#[tokio::test(start_paused = true)] a_failed_refresh_is_unseen_and_backs_off: l1_only, l2_only, both);
async fn a_failed_refresh_is_unseen_and_backs_off(mode: Mode) {
    let rig = due(mode).await;
    rig.db.fail(true);
    for _ in 0..390 {
        assert_eq!(rig.a.version(1).await, Some(1));
        pass(10).await;
    }
    assert!((3..=7).contains(&rig.db.loads()), "{} loads", rig.db.loads());
    pass(200).await;
    assert_eq!(rig.a.find(1).await, Err(DbError));
}

in_modes!(#[tokio::test(start_paused = true)] a_write_during_a_refresh_wins: l1_only, l2_only, both);
async fn a_write_during_a_refresh_wins(mode: Mode) {
    let rig = due(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let refresher = rig.a.spawn_read(1);
    loaded.reached().await;
    rig.b.touch(1).await.unwrap();
    loaded.open();
    refresher.await.unwrap();
    rig.assert_converged(1).await;
}

in_modes!(#[tokio::test(start_paused = true)] a_batch_refreshes_along_with_its_misses: l1_only, l2_only, both);
async fn a_batch_refreshes_along_with_its_misses(mode: Mode) {
    let rig = due(mode).await;
    let rows = [rig.db.row(1).unwrap(), rig.db.put(2, "new")];
    assert_eq!(rig.a.find_all(&[1, 2]).await.unwrap(), rows);
    pass(10_000).await;
    assert_eq!(rig.b.find_all(&[1, 2]).await.unwrap(), rows);
    assert_eq!((rig.db.loads(), rig.a.stats().refreshes), (2, 1));
}

in_modes!(#[tokio::test(start_paused = true)] a_window_longer_than_the_ttl_is_half_of_it: l1_only, l2_only, both);
async fn a_window_longer_than_the_ttl_is_half_of_it(mode: Mode) {
    let rig =
        Rig::paused_with(mode, |builder| refreshing(builder).refresh_ahead(Duration::MAX)).await;
    for _ in 0..250 {
        rig.a.version(1).await;
        pass(100).await;
    }
    assert_eq!(rig.db.loads(), 3);
}

#[tokio::test]
async fn on_redis_two_nodes_reload_once() {
    let short = |builder| Rig::patient(refreshing(builder)).ttl(Duration::from_secs(6));
    let rig = Rig::on_redis(Mode::Both, short).await;
    rig.a.version(1).await;
    rig.db.put(1, "unseen");
    let loaded = rig.db.hold(Point::Loaded);
    while rig.db.loads() < 2 {
        find_without_waiting(rig.a.clone(), 1).await.unwrap();
        pass(10).await;
    }
    assert_eq!(rig.b.version(1).await, Some(1));
    loaded.open();
    while rig.b.version(1).await != Some(2) {
        pass(10).await;
    }
    assert_eq!((rig.db.loads(), rig.a.stats().refreshes), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_failed_refresh_does_not_answer_with_a_row_deleted_meanwhile() {
    let rig = due(Mode::Both).await;
    let loaded = rig.db.hold(Point::Loaded);
    let refresher = rig.a.spawn(async |node| node.find(1).await);
    loaded.reached().await;
    rig.a.delete(1).await.unwrap();
    rig.db.fail(true);
    loaded.open();
    assert_eq!(refresher.await.unwrap(), Err(DbError));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_is_the_callers_and_ends_no_refresh_in_the_background() {
    let rig = Rig::paused_with(Mode::Both, |builder| {
        refreshing(builder).load_deadline(Duration::from_millis(10)).load_wait(Duration::ZERO)
    })
    .await;
    rig.a.version(1).await;
    pass(16_000).await;
    let loaded = rig.db.hold(Point::Loaded);
    find_without_waiting(rig.a.clone(), 1).await.unwrap();
    pass(1_000).await;
    loaded.open();
    pass(1).await;
    assert_eq!((rig.a.stats().refreshes, rig.a.stats().loads_overdue), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_its_runtime_never_runs_gives_up_its_lease() {
    let rig = due(Mode::L2Only).await;
    let idle = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut read = Box::pin(find_without_waiting(rig.a.clone(), 1));
    let entered = std::future::poll_fn(|context| {
        let _idle = idle.enter();
        read.as_mut().poll(context)
    });
    assert_eq!(entered.await.unwrap().unwrap().version, 1);
    pass(1_100).await;
    let refreshed = rig.b.version(1).await;
    idle.shutdown_background();
    assert_eq!(refreshed, Some(2));
}
