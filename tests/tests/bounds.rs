//! Ten times the load does not grow memory.
//!
//! `MTC_SCALE=100 cargo test --release -p mtc-tests --test bounds` runs it at full size.

use mtc_runtime::{
    Cache, Region, Tag, cached_read,
    l1::{L1Entry, L1Limits, L1Store, L1Usage, MokaStore},
};
use mtc_tests::{Mode, Rig, USERS, until};
use parking_lot::Mutex;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use std::{alloc::System, sync::Arc, time::Duration};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn live_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

/// Runs `work` for each number below `count`, and compares memory after the first tenth and at the end.
async fn assert_bounded(what: &str, count: u64, work: impl AsyncFn(i64)) {
    let mut after_a_tenth = 0;
    for number in 0..count {
        work(number as i64).await;
        if number == count / 10 {
            after_a_tenth = live_bytes();
        }
    }
    let at_the_end = live_bytes();
    println!(
        "{count} {what}: {} KiB after a tenth, {} KiB at the end",
        after_a_tenth >> 10,
        at_the_end >> 10
    );
    assert!(at_the_end < after_a_tenth + (512 << 10), "{what}");
}

/// There is one allocator, so the cases take turns.
#[tokio::test]
async fn memory_is_bounded() {
    let scale: u64 =
        std::env::var("MTC_SCALE").map_or(1, |scale| scale.parse().expect("MTC_SCALE is a number"));
    distinct_keys(100_000 * scale).await;
    writes_in_an_outage(10_000 * scale, 500 * scale as usize).await;
    a_flood_that_outruns_the_listener().await;
}

async fn distinct_keys(count: u64) {
    static NUMBERS: Region<i64, i64> = Region::new("number").l1_capacity(1_000);
    static NUMBER: Tag<i64> = Tag::new("number");

    #[cached_read(NUMBERS, key = number, tags = [NUMBER.of(number)])]
    async fn read(number: i64) -> i64 {
        number
    }

    let cache = Cache::builder("test").build().await.unwrap();
    let work = async |number| {
        assert_eq!(read(number).await, number);
        NUMBER.invalidate(number - 100).await;
    };
    cache.scope(assert_bounded("distinct keys", count, work)).await;
    assert!(cache.stats().region("number").l1_size <= 1_000);
    cache.shutdown().await;
}

async fn writes_in_an_outage(count: u64, capacity: usize) {
    let mut rig = Rig::on_redis(Mode::Both, |builder| builder.outbox_capacity(capacity)).await;
    rig.redis_mut().stop();
    rig.a
        .cache
        .scope(assert_bounded("writes in an outage", count, async |id| USERS.invalidate(id).await))
        .await;
    assert_eq!(rig.a.stats().outbox_depth, capacity as u64 + 1);
    rig.redis_mut().restart();
    rig.a.replayed().await;
}

/// Holds whoever removes an entry, for as long as the test holds the lock.
struct Stalling(MokaStore, Arc<Mutex<()>>);

impl L1Store for Stalling {
    fn get(&self, slot: u64) -> Option<L1Entry> {
        self.0.get(slot)
    }

    fn insert(&self, slot: u64, entry: L1Entry) {
        self.0.insert(slot, entry);
    }

    fn remove(&self, slot: u64) {
        let _turn = self.1.lock();
        self.0.remove(slot);
    }

    fn clear(&self) {
        self.0.clear();
    }

    fn usage(&self) -> L1Usage {
        self.0.usage()
    }
}

async fn a_flood_that_outruns_the_listener() {
    let (rig, stall) = (Rig::racing(Mode::L1Only).await, Arc::new(Mutex::new(())));
    let (redis, shared) = (rig.redis(), Arc::clone(&stall));
    redis.run_with("CONFIG SET client-output-buffer-limit", b"pubsub 1mb 0 0");
    let builder = || Rig::patient(Cache::builder("test")).redis(redis.url());
    let stalling = move |limits: &L1Limits| Stalling(MokaStore::new(limits), Arc::clone(&shared));
    let slow = mtc_tests::Node {
        cache: builder().l1_store(stalling).build().await.unwrap(),
        ..rig.a.clone()
    };
    let writer = mtc_tests::Node { cache: builder().build().await.unwrap(), ..rig.a.clone() };
    slow.version(1).await;
    slow.version(2).await;

    let (stalled, before, mut flooded) = (stall.lock(), live_bytes(), 0);
    mtc_runtime::block_on(writer.save(1, "stalls the listener")).unwrap();
    let (mut connection, mut flood) = (redis.connect(), redis::pipe());
    for _ in 0..100 {
        flood.publish("mtc:events:test", &[b'x'; 1_000][..]).ignore();
    }
    let began = std::time::Instant::now();
    while redis.ask::<String>("INFO stats").contains("pubsub_channels:3") {
        flood.exec(&mut connection).unwrap();
        flooded += 100;
        assert!(began.elapsed() < Duration::from_secs(30), "Redis does not end the subscription");
    }
    drop(flood);
    mtc_runtime::block_on(writer.save(2, "its message is lost")).unwrap();
    println!("{flooded} KB of messages: {} KiB more", live_bytes().saturating_sub(before) >> 10);
    assert!(live_bytes() < before + (512 << 10));
    drop(stalled);
    until("the resync", || slow.cache.stats().resyncs > 0).await;
    assert_eq!(slow.find(2).await.unwrap(), rig.db.row(2));
}
