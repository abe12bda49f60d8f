use mtc_tests::{Mode, Point, Rig, in_modes, until};
use std::time::Duration;
use tokio::time::sleep;

const BOUND: Duration = Duration::from_secs(1);

in_modes!(#[tokio::test(start_paused = true)] when_the_link_goes_silent: l1_only, l2_only, both);
async fn when_the_link_goes_silent(mode: Mode) {
    // The write falls at each point between two heartbeats.
    for offset in [0, 1, 100, 249, 250] {
        let rig = Rig::paused(mode).await;
        sleep(Duration::from_millis(5_000 + offset)).await;
        assert_eq!(rig.b.version(1).await, Some(1));
        rig.b.faults.hold_messages();
        rig.a.save(1, "second").await.unwrap();
        sleep(BOUND).await;
        assert_eq!(rig.b.version(1).await, Some(2));
    }
}

in_modes!(#[tokio::test(start_paused = true)] when_the_reader_is_cut_off: l2_only, both);
async fn when_the_reader_is_cut_off(mode: Mode) {
    let rig = Rig::paused(mode).await;
    rig.b.faults.partition(true);
    for version in 1..5 {
        assert_eq!(rig.b.version(1).await, Some(version));
        rig.a.save(1, "newer").await.unwrap();
        sleep(BOUND).await;
    }
}

in_modes!(#[tokio::test(start_paused = true)] when_a_slow_flight_missed_the_message: l2_only, both);
async fn when_a_slow_flight_missed_the_message(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let loaded = rig.db.hold(Point::Loaded);
    let earlier = rig.b.spawn_read(1);
    loaded.reached().await;
    rig.b.faults.hold_messages();
    rig.a.touch(1).await.unwrap();
    sleep(BOUND).await;
    let later = rig.b.spawn_read(1);
    sleep(Duration::from_millis(1)).await;
    loaded.open();
    earlier.await.unwrap();
    assert_eq!(later.await.unwrap(), Some(2));
}

in_modes!(#[tokio::test(start_paused = true)] from_the_replay_of_a_write_that_could_not_reach_l2: l2_only, both);
async fn from_the_replay_of_a_write_that_could_not_reach_l2(mode: Mode) {
    let rig = Rig::paused(mode).await;
    rig.b.version(1).await;
    rig.a.faults.partition(true);
    rig.a.save(1, "second").await.unwrap();
    sleep(10 * BOUND).await;
    rig.b.faults.hold_messages();
    rig.a.faults.partition(false);
    rig.a.replayed().await;
    sleep(BOUND).await;
    assert_eq!(rig.b.version(1).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_late_heartbeat_vouches_only_for_the_time_that_it_was_sent() {
    let rig = Rig::paused(Mode::Both).await;
    rig.b.version(1).await;
    rig.b.faults.hold_messages();
    sleep(Duration::from_millis(900)).await;
    rig.b.faults.release_messages();
    rig.b.faults.hold_messages();
    // The last heartbeat to come back was sent at 750 ms.
    sleep(Duration::from_millis(849)).await;
    rig.b.version(1).await;
    assert_eq!(rig.b.stats().l1_hits, 1);
    sleep(Duration::from_millis(1)).await;
    rig.b.version(1).await;
    assert_eq!(rig.b.stats().l1_hits, 1);
}

in_modes!(#[tokio::test(start_paused = true)] costs_nothing_while_heartbeats_come_back: l1_only, both);
async fn costs_nothing_while_heartbeats_come_back(mode: Mode) {
    let rig = Rig::paused(mode).await;
    for _ in 0..500 {
        rig.b.version(1).await;
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!((rig.b.stats().l1_hits, rig.b.cache.stats().resyncs), (499, 0));
}

#[tokio::test(start_paused = true)]
async fn costs_a_load_a_second_for_a_hot_key_in_an_outage() {
    let rig = Rig::paused(Mode::Both).await;
    rig.b.faults.partition(true);
    for _ in 0..1000 {
        rig.b.version(1).await;
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(rig.db.loads(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_silent_subscription_is_replaced() {
    let rig = Rig::paused(Mode::Both).await;
    rig.b.faults.hold_messages();
    until("a new subscription", || rig.b.cache.stats().resyncs == 1).await;
}
