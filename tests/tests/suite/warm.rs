//! Getting entries in and keeping them: `warm`, `hot_keys` and `sliding_ttl`.

use futures_util::stream;
use mtc_runtime::{Builder, EntryState, cached_read};
use mtc_tests::{DbError, Mode, Node, Rig, USERS, User, in_modes, pass};
use std::time::Duration;
use tokio::time::Instant;

in_modes!(#[tokio::test(start_paused = true)] warming_loads_a_few_at_a_time_and_reports: l1_only, l2_only, both);
async fn warming_loads_a_few_at_a_time_and_reports(mode: Mode) {
    let (rig, began, mut reports) = (Rig::paused(mode).await, Instant::now(), Vec::new());
    let slowly = async |id| {
        pass(100).await;
        if id == 7 { Err(DbError) } else { rig.a.find(id).await }
    };
    let end = USERS.warm(0..20, 4, slowly, |progress| reports.push(progress.done)).await;
    assert_eq!((end.done, end.failed, end.cut_short), (20, 1, false));
    assert_eq!((reports, began.elapsed()), ((1..=20).collect(), Duration::from_millis(500)));
    assert_eq!((rig.b.version(1).await, rig.db.loads()), (Some(1), 19));
}

#[tokio::test(start_paused = true)]
async fn keys_may_be_a_stream_and_its_error_ends_them() {
    let rig = Rig::paused(Mode::Both).await;
    let warming = rig.a.spawn(async |node| {
        let plain = USERS.warm(stream::iter([1, 2]), 0, |id| node.find(id), drop).await;
        let queried = stream::iter([Ok(3), Err(DbError), Ok(4)]);
        [plain, USERS.warm(queried, 8, |id| node.find(id), drop).await]
    });
    assert_eq!(
        warming.await.unwrap().map(|end| (end.done, end.cut_short)),
        [(2, false), (1, true)]
    );
    assert_eq!(rig.db.loads(), 3);
}

#[tokio::test(start_paused = true)]
async fn hot_keys_are_the_values_read_most() {
    for (tracked, hottest) in [(true, vec![3, 1, 4]), (false, vec![])] {
        let rig = Rig::paused_with(Mode::Both, |builder| builder.track_hot_keys(tracked)).await;
        (2..5).for_each(|id| drop(rig.db.put(id, "row")));
        for (id, reads) in [(1, 20), (2, 3), (3, 50), (4, 5), (99, 100)] {
            for _ in 0..reads {
                rig.a.version(id).await;
            }
        }
        assert_eq!(rig.a.cache.scope(async { USERS.hot_keys(3) }).await, hottest);
    }
}

fn sliding(builder: Builder) -> Builder {
    builder.ttl(Duration::from_secs(20)).ttl_jitter(0.0).sliding_ttl(true)
}

in_modes!(#[tokio::test(start_paused = true)] a_value_that_is_read_stays_and_then_goes: l2_only, both);
async fn a_value_that_is_read_stays_and_then_goes(mode: Mode) {
    let rig = Rig::paused_with(mode, sliding).await;
    for pause in [100, 4_000, 9_900].repeat(20) {
        rig.a.version(1).await;
        pass(pause).await;
    }
    assert_eq!((rig.b.version(1).await, rig.db.loads()), (Some(1), 1));
    pass(20_001).await;
    assert_eq!((rig.a.version(1).await, rig.db.loads()), (Some(1), 2));
}

#[tokio::test(start_paused = true)]
async fn neither_an_attributes_ttl_nor_an_absence_slides() {
    #[cached_read(USERS, key = id, skip(node), cache = node.cache, ttl = Duration::from_secs(10))]
    async fn timed(node: &Node, id: i64) -> Option<User> {
        node.db.select(id).await.unwrap()
    }
    let rig = Rig::paused_with(Mode::Both, sliding).await;
    for _ in 0..25 {
        timed(&rig.a, 1).await;
        rig.a.version(2).await;
        pass(1_001).await;
    }
    assert_eq!((rig.a.stats().loads_value, rig.a.stats().loads_none), (3, 2));
}

#[tokio::test]
async fn on_redis_a_read_puts_the_end_off() {
    let jittered =
        |builder| Rig::patient(sliding(builder)).ttl(Duration::from_hours(1)).ttl_jitter(0.9);
    let rig = Rig::on_redis(Mode::L2Only, jittered).await;
    for id in 1..20 {
        rig.db.put(id, "row");
        rig.a.version(id).await;
        rig.b.version(id).await;
        let extended = async {
            loop {
                let l2 = rig.a.cache.scope(USERS.inspect(id)).await.unwrap().l2;
                assert_eq!(l2.state, EntryState::Value);
                if l2.remaining > Some(Duration::from_mins(44)) {
                    break;
                }
            }
        };
        tokio::time::timeout(mtc_tests::PATIENCE, extended).await.unwrap();
    }
}
