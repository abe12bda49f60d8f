//! What waiters do when the load that they wait for goes wrong.

use futures_util::{FutureExt, future::join_all};
use mtc_runtime::{Region, cached_read, l2::CommandKind::Read};
use mtc_tests::{At, DbError, Mode, Node, Point, Rig, USERS, User, in_modes};
use std::{pin::pin, time::Duration};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

const MOMENT: Duration = Duration::from_millis(10);

/// Twenty reads on the two nodes, which are all waiting when this returns.
async fn waiters(rig: &Rig) -> Vec<JoinHandle<Option<i64>>> {
    let reads = (0..10).flat_map(|_| [rig.a.spawn_read(1), rig.b.spawn_read(1)]).collect();
    sleep(MOMENT).await;
    reads
}

async fn time_to_answer(waiters: Vec<JoinHandle<Option<i64>>>) -> Duration {
    let began = Instant::now();
    assert!(join_all(waiters).await.into_iter().all(|read| read.unwrap() == Some(1)));
    began.elapsed()
}

in_modes!(#[tokio::test(start_paused = true)] one_waiter_takes_over_from_each_dropped_leader: l1_only, l2_only, both);
async fn one_waiter_takes_over_from_each_dropped_leader(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let leader = rig.a.spawn_read(1);
    loaded.reached().await;
    let waiters = waiters(&rig).await;
    leader.abort();
    assert!(time_to_answer(waiters).await < 10 * MOMENT);
    assert_eq!(rig.db.loads(), 2);
}

in_modes!(#[tokio::test(start_paused = true)] a_leader_dropped_as_it_gets_the_lease_releases_it: l2_only, both);
async fn a_leader_dropped_as_it_gets_the_lease_releases_it(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let granted = rig.a.faults.hold(At::After(Read));
    let leader = rig.a.spawn_read(1);
    granted.reached().await;
    leader.abort();
    assert!(time_to_answer(vec![rig.b.spawn_read(1)]).await < 10 * MOMENT);
}

in_modes!(#[tokio::test(start_paused = true)] one_waiter_takes_over_from_a_leader_that_panicked: l1_only, l2_only, both);
async fn one_waiter_takes_over_from_a_leader_that_panicked(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let leader = tokio::spawn(rig.a.cache.scope(USERS.get_or_load(1, async || -> User {
        sleep(3 * MOMENT).await;
        panic!("this loader is meant to panic")
    })));
    sleep(MOMENT).await;
    let waiters = waiters(&rig).await;
    assert!(leader.await.unwrap_err().is_panic());
    assert!(time_to_answer(waiters).await < 10 * MOMENT);
    assert_eq!(rig.db.loads(), 1);
}

in_modes!(#[tokio::test(start_paused = true)] one_waiter_takes_over_from_a_leader_that_is_no_longer_polled: l1_only, l2_only, both);
async fn one_waiter_takes_over_from_a_leader_that_is_no_longer_polled(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let mut leader = pin!(rig.a.version(1));
    tokio::select! {
        _ = &mut leader => panic!("the load is held"),
        () = loaded.reached() => {}
    }
    assert!(time_to_answer(waiters(&rig).await).await < Duration::from_millis(1100));
    assert_eq!(rig.db.loads(), 2);

    rig.b.touch(1).await.unwrap();
    loaded.open();
    assert_eq!(leader.await, Some(1));
    rig.assert_converged(1).await;
}

in_modes!(#[tokio::test(start_paused = true)] waiters_do_not_fail_one_after_another: l1_only, l2_only, both);
async fn waiters_do_not_fail_one_after_another(mode: Mode) {
    const LOAD: Duration = Duration::from_millis(500);

    #[cached_read(USERS, key = 1, skip(node), cache = node.cache)]
    async fn failing(node: &Node) -> Result<User, DbError> {
        sleep(LOAD).await;
        Err(DbError)
    }

    let rig = Rig::paused(mode).await;
    let began = Instant::now();
    let reads = join_all((0..50).flat_map(|_| [failing(&rig.a), failing(&rig.b)])).await;
    assert!(reads.iter().all(|read| *read == Err(DbError)));
    assert!(began.elapsed() < 6 * LOAD, "{:?}", began.elapsed());
}

in_modes!(#[tokio::test(start_paused = true)] a_load_that_hangs_holds_others_up_once: l1_only, l2_only, both);
async fn a_load_that_hangs_holds_others_up_once(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let _hung = rig.a.spawn_read(1);
    loaded.reached().await;
    let waited = time_to_answer(waiters(&rig).await).await;
    assert!(waited.abs_diff(Duration::from_secs(10)) < 10 * MOMENT, "{waited:?}");
    let loads = rig.db.loads();
    assert_eq!(time_to_answer(waiters(&rig).await).await, Duration::ZERO);
    assert_eq!(rig.db.loads(), loads);
}

in_modes!(#[tokio::test(start_paused = true)] the_lease_of_a_dead_node_lapses: l2_only, both);
async fn the_lease_of_a_dead_node_lapses(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let _dead = rig.a.spawn_read(1);
    loaded.reached().await;
    rig.a.faults.partition(true);
    let waited = time_to_answer(vec![rig.b.spawn_read(1)]).await;
    assert!(waited.abs_diff(Duration::from_millis(1500)) < 10 * MOMENT, "{waited:?}");
    assert_eq!(rig.b.stats().l2_stores_accepted, 1);
}

in_modes!(#[tokio::test(start_paused = true)] a_read_that_calls_itself_with_its_own_key_does_not_wait: l1_only, l2_only, both);
async fn a_read_that_calls_itself_with_its_own_key_does_not_wait(mode: Mode) {
    static DEPTHS: Region<(), u32> = Region::new("depth");

    #[cached_read(DEPTHS, key = (), skip(left))]
    fn depth(left: u32) -> futures_util::future::BoxFuture<'static, u32> {
        async move { if left == 0 { 0 } else { depth(left - 1).await + 1 } }.boxed()
    }

    let rig = Rig::paused(mode).await;
    let began = Instant::now();
    assert_eq!(rig.a.cache.scope(depth(3)).await, 3);
    assert_eq!(rig.b.cache.scope(depth(0)).await, 3, "the outermost answer is the cached one");
    assert_eq!(began.elapsed(), Duration::ZERO);
}

in_modes!(#[tokio::test(start_paused = true)] a_lease_whose_grant_timed_out_is_released_when_l2_is_back: l2_only, both);
async fn a_lease_whose_grant_timed_out_is_released_when_l2_is_back(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let _reply = rig.a.faults.hold(At::After(Read));
    let read = rig.a.spawn_read(1);
    sleep(MOMENT).await;
    rig.a.faults.partition(true);
    read.await.unwrap();
    sleep(MOMENT).await;
    rig.a.faults.partition(false);
    rig.a.replayed().await;
    assert!(time_to_answer(vec![rig.b.spawn_read(1)]).await < 10 * MOMENT);
}
