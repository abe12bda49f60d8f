//! `stale_if_error` and `load_deadline`

use futures_util::future::join_all;
use mtc_runtime::{Builder, Region, Tag, cached_read, detect_stale};
use mtc_tests::{DbError, Mode, Node, Point, Rig, USERS, User, in_modes, pass};
use std::time::Duration;
use tokio::time::Instant;

const DEADLINE: Duration = Duration::from_millis(300);
static TEAM: Tag<()> = Tag::new("team");
static MEMBERS: Region<i64, User> = Region::new("member");

fn lenient(builder: Builder) -> Builder {
    let builder = builder.ttl(Duration::from_secs(10)).ttl_jitter(0.0);
    builder.stale_if_error(Duration::from_secs(60)).load_deadline(DEADLINE)
}

#[cached_read(MEMBERS, key = id, skip(node), cache = node.cache, tags = [TEAM.of(())], ttl = Duration::from_secs(3))]
async fn member(node: &Node, id: i64) -> Result<Option<User>, DbError> {
    node.db.select(id).await
}

/// Node A has read row 1, which has just expired.
async fn expired(mode: Mode) -> Rig {
    let rig = Rig::paused_with(mode, lenient).await;
    assert_eq!(seen(&rig.a).await, FRESH);
    pass(10_001).await;
    rig
}

type Seen = (Result<Option<i64>, DbError>, bool);
const FRESH: Seen = (Ok(Some(1)), false);
const STALE: Seen = (Ok(Some(1)), true);
const FAILED: Seen = (Err(DbError), false);

async fn seen(node: &Node) -> Seen {
    detect_stale(async { Ok(node.find(1).await?.map(|user| user.version)) }).await
}

in_modes!(#[tokio::test(start_paused = true)] stale_is_only_for_errors_and_only_for_its_time: l1_only, l2_only, both);
async fn stale_is_only_for_errors_and_only_for_its_time(mode: Mode) {
    let rig = expired(mode).await;
    rig.db.put(1, "unseen");
    assert_eq!(seen(&rig.b).await, (Ok(Some(2)), false));
    rig.db.fail(true);
    pass(69_000).await;
    assert_eq!(
        [seen(&rig.a).await, seen(&rig.b).await],
        [(Ok(Some(2)), true), (Ok(Some(2)), true)]
    );
    pass(1_001).await;
    assert_eq!([seen(&rig.a).await, seen(&rig.b).await], [FAILED, FAILED]);
}

in_modes!(#[tokio::test(start_paused = true)] it_is_off_by_default: l1_only, both);
async fn it_is_off_by_default(mode: Mode) {
    let rig = Rig::paused(mode).await;
    seen(&rig.a).await.0.unwrap();
    rig.db.fail(true);
    pass(301_000).await;
    assert_eq!(seen(&rig.a).await, FAILED);
}

in_modes!(#[tokio::test(start_paused = true)] a_written_value_is_kept_as_a_loaded_one_is: l1_only, l2_only, both);
async fn a_written_value_is_kept_as_a_loaded_one_is(mode: Mode) {
    let rig = Rig::paused_with(mode, lenient).await;
    rig.a.save(1, "written").await.unwrap();
    rig.db.fail(true);
    assert_eq!(seen(&rig.b).await, (Ok(Some(2)), false));
    pass(10_001).await;
    assert_eq!(seen(&rig.b).await, (Ok(Some(2)), true));
}

in_modes!(#[tokio::test(start_paused = true)] nothing_known_to_be_replaced_is_served: l1_only, l2_only, both);
async fn nothing_known_to_be_replaced_is_served(mode: Mode) {
    for (write, during_the_load) in (0..3).flat_map(|write| [(write, false), (write, true)]) {
        let rig = expired(mode).await;
        let write = async || {
            match write {
                0 => rig.b.touch(1).await.unwrap(),
                1 => rig.b.cache.scope(USERS.clear()).await,
                _ => rig.b.cache.scope(USERS.evict(1, 0)).await,
            }
            rig.messages_after(&rig.b).await;
        };
        if !during_the_load {
            write().await;
        }
        let loaded = rig.db.hold(Point::Loaded);
        let read = rig.a.spawn(async |node| seen(&node).await);
        loaded.reached().await;
        if during_the_load {
            write().await;
        }
        rig.db.fail(true);
        // The deadline has no more to offer than the error.
        pass(1_000).await;
        loaded.open();
        assert_eq!(read.await.unwrap(), FAILED);
    }
}

in_modes!(#[tokio::test(start_paused = true)] an_attributes_ttl_and_tags_hold: l1_only, l2_only, both);
async fn an_attributes_ttl_and_tags_hold(mode: Mode) {
    let rig = Rig::paused_with(mode, lenient).await;
    member(&rig.a, 1).await.unwrap();
    rig.db.fail(true);
    // Longer than a tag's generation would last for the TTL alone.
    pass(50_000).await;
    assert_eq!(detect_stale(member(&rig.b, 1)).await, (Ok(rig.db.row(1)), true));
    pass(1_000).await;
    let loaded = rig.db.hold(Point::Loaded);
    let read = rig.b.spawn(async |node| member(&node, 1).await);
    loaded.reached().await;
    rig.b.cache.scope(TEAM.invalidate(())).await;
    loaded.open();
    assert_eq!(read.await.unwrap(), Err(DbError));
}

#[tokio::test(start_paused = true)]
async fn what_l2_has_shown_to_be_replaced_stays_gone_without_the_message() {
    let rig = expired(Mode::Both).await;
    rig.a.faults.hold_messages();
    rig.b.touch(1).await.unwrap();
    rig.db.fail(true);
    assert_eq!(seen(&rig.a).await, FAILED);
    rig.a.faults.partition(true);
    assert_eq!(seen(&rig.a).await, FAILED);
}

#[tokio::test(start_paused = true)]
async fn without_redis_l1_serves_for_the_window_and_never_over_its_own_write() {
    for own_write in [false, true] {
        let rig =
            Rig::paused_with(Mode::Both, |builder| lenient(builder).ttl(Duration::from_mins(5)))
                .await;
        seen(&rig.a).await.0.unwrap();
        rig.a.faults.partition(true);
        if own_write {
            rig.a.touch(1).await.unwrap();
        }
        rig.db.fail(true);
        pass(59_000).await;
        assert_eq!(seen(&rig.a).await, if own_write { FAILED } else { STALE });
        pass(3_000).await;
        assert_eq!(seen(&rig.a).await, FAILED);
    }
}

in_modes!(#[tokio::test(start_paused = true)] failed_loads_back_off_and_recover: l1_only, l2_only, both);
async fn failed_loads_back_off_and_recover(mode: Mode) {
    let rig = expired(mode).await;
    rig.db.fail(true);
    for _ in 0..200 {
        assert!(join_all((0..5).map(|_| seen(&rig.a))).await.iter().all(|seen| *seen == STALE));
        pass(100).await;
    }
    // After 0, 0.3, 0.8, 1.8, 3.8, 7.8, 12.8 and 17.8 seconds.
    assert_eq!((rig.a.stats().loads_error, rig.a.stats().stale_answers), (8, 1_000));
    rig.db.fail(false);
    pass(5_000).await;
    assert_eq!([seen(&rig.a).await, seen(&rig.a).await], [FRESH, FRESH]);
}

in_modes!(#[tokio::test(start_paused = true)] a_late_load_is_dropped_and_stores_nothing: l1_only, l2_only, both);
async fn a_late_load_is_dropped_and_stores_nothing(mode: Mode) {
    let rig = expired(mode).await;
    let (_hung, began) = (rig.db.hold(Point::Loaded), Instant::now());
    let readers = [&rig.a, &rig.a, &rig.b, &rig.b];
    assert_eq!(join_all(readers.map(seen)).await, [STALE; 4]);
    assert_eq!((began.elapsed(), rig.a.stats().loads_none), (DEADLINE, 0));
    pass(1_000).await;
    assert_eq!([seen(&rig.a).await, seen(&rig.b).await], [FRESH, FRESH]);
}

in_modes!(#[tokio::test(start_paused = true)] a_waiter_keeps_its_deadline_behind_a_load_that_has_none: l1_only, l2_only, both);
async fn a_waiter_keeps_its_deadline_behind_a_load_that_has_none(mode: Mode) {
    let rig = expired(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    // Row 2 has nothing to fall back on.
    let batch = rig.a.spawn(async |node| node.find_all(&[1, 2]).await);
    loaded.reached().await;
    for node in [&rig.a, &rig.b] {
        let began = Instant::now();
        assert_eq!(seen(node).await, STALE);
        assert!(began.elapsed() <= DEADLINE);
    }
    loaded.open();
    assert_eq!(batch.await.unwrap().unwrap().len(), 1);
}

in_modes!(#[tokio::test(start_paused = true)] a_batch_falls_back_only_as_a_whole: l1_only, l2_only, both);
async fn a_batch_falls_back_only_as_a_whole(mode: Mode) {
    let rig = expired(mode).await;
    let rows = vec![rig.db.row(1).unwrap(), rig.a.save(2, "fresh").await.unwrap()];
    rig.db.fail(true);
    assert_eq!(detect_stale(rig.a.find_all(&[1, 2, 3])).await, (Err(DbError), false));
    let nested = detect_stale(detect_stale(rig.a.find_all(&[1, 2]))).await;
    assert_eq!(nested, ((Ok(rows), true), true));
}

#[tokio::test]
async fn on_redis_a_blocking_method_on_a_new_node_gets_the_stale_value() {
    #[cached_read(USERS, key = id, skip(node), cache = node.cache)]
    fn failing(node: &Node, id: i64) -> Result<User, DbError> {
        Err(DbError)
    }
    let short = |builder| Rig::patient(lenient(builder)).ttl(Duration::from_millis(1));
    let rig = Rig::on_redis(Mode::Both, short).await;
    rig.a.version(1).await;
    pass(5).await;
    assert_eq!(
        detect_stale(async { failing(&rig.b, 1) }).await,
        (Ok(rig.db.row(1).unwrap()), true)
    );
}

in_modes!(#[tokio::test(start_paused = true)] waiters_fall_back_together: l2_only, both);
async fn waiters_fall_back_together(mode: Mode) {
    let rig = expired(mode).await;
    rig.db.fail(true);
    rig.b.faults.delay(Duration::from_millis(2));
    assert_eq!(join_all((0..200).map(|_| seen(&rig.b))).await, [STALE; 200]);
    assert!(rig.b.faults.round_trips() <= 3, "{} round trips", rig.b.faults.round_trips());
}

in_modes!(#[tokio::test(start_paused = true)] a_load_that_stores_nothing_still_ends_the_old_value: l1_only, l2_only, both);
async fn a_load_that_stores_nothing_still_ends_the_old_value(mode: Mode) {
    let rig = Rig::paused_with(mode, |builder| lenient(builder).missing_ttl(Duration::ZERO)).await;
    seen(&rig.a).await.0.unwrap();
    rig.db.delete(1).await.unwrap();
    pass(10_001).await;
    assert_eq!(seen(&rig.a).await, (Ok(None), false));
    rig.db.fail(true);
    assert_eq!([seen(&rig.a).await, seen(&rig.b).await], [FAILED, FAILED]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_redis_does_not_use_up_the_deadline() {
    let rig = Rig::paused_with(Mode::Both, |builder| {
        lenient(builder).load_deadline(Duration::from_millis(20))
    })
    .await;
    seen(&rig.a).await.0.unwrap();
    pass(10_001).await;
    rig.a.faults.delay(Duration::from_millis(50));
    assert_eq!((seen(&rig.a).await, rig.db.loads()), (FRESH, 2));
}

#[tokio::test(start_paused = true)]
async fn a_method_that_cannot_say_none_gets_no_value_once_another_node_found_none() {
    #[cached_read(USERS, key = id, skip(node), cache = node.cache)]
    async fn required(node: &Node, id: i64) -> Result<User, DbError> {
        node.db.row(id).ok_or(DbError)
    }
    let rig = Rig::paused_with(Mode::Both, |builder| lenient(builder).max_loads(9)).await;
    seen(&rig.a).await.0.unwrap();
    rig.db.delete(1).await.unwrap();
    pass(10_001).await;
    let loaded = rig.db.hold(Point::Loaded);
    let holder = rig.a.spawn_read(1);
    loaded.reached().await;
    let waiter = rig.b.spawn(async |node| required(&node, 1).await);
    pass(10).await;
    loaded.open();
    assert_eq!((holder.await.unwrap(), waiter.await.unwrap()), (None, Err(DbError)));
}

#[tokio::test(start_paused = true)]
async fn a_value_that_stays_out_of_l2_is_served_stale_after_each_load() {
    static ODD: Region<(), Option<Option<u8>>> = Region::new("odd");
    let rig = Rig::paused_with(Mode::Both, lenient).await;
    for loaded in [Ok(Some(None)), Ok(Some(None)), Err(DbError)] {
        let read = ODD.get_or_load((), async || -> Result<Option<Option<u8>>, _> { loaded });
        assert_eq!(rig.a.cache.scope(read).await, Ok(Some(None)));
        pass(10_001).await;
    }
    assert_eq!(rig.a.cache.stats().region("odd").unstorable_values, 2);
}
