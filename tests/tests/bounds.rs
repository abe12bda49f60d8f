//! Ten times the load does not grow memory, and a hit allocates nothing.
//!
//! `MTC_SCALE=100 cargo test --release -p mtc-tests --test bounds` runs it at full size.

use mtc_runtime::{
    Cache, Region, Tag, cached_read,
    l1::{L1Store, MokaStore},
};
use mtc_tests::{Mode, Rig, USERS, until};
use parking_lot::Mutex;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use std::{
    alloc::System,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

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
    hits().await;
}

async fn hits() {
    static SERIALIZED: AtomicUsize = AtomicUsize::new(0);

    #[derive(Clone, PartialEq, Eq, Hash, serde::Deserialize)]
    struct Counted(i64);

    impl serde::Serialize for Counted {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            SERIALIZED.fetch_add(1, Relaxed);
            serializer.serialize_i64(self.0)
        }
    }

    static PAGES: Region<(Counted, String), Arc<Counted>> = Region::new("page");
    static OWNER: Tag<String> = Tag::new("owner");

    #[cached_read(PAGES, key = (Counted(page), owner), tags = [OWNER.of(owner)])]
    async fn page(owner: &str, page: i64) -> std::io::Result<Option<Arc<Counted>>> {
        Ok(Some(Arc::new(Counted(page))))
    }

    let rig = Rig::racing(Mode::Both).await;
    let allocations = async || {
        let before = ALLOCATOR.stats().allocations;
        for number in 0..1_000 {
            assert_eq!(page("ada", number % 10).await.unwrap().unwrap().0, number % 10);
        }
        ALLOCATOR.stats().allocations - before
    };
    rig.a.cache.scope(allocations()).await;
    let (serialized, mut quiet_spells) = (SERIALIZED.load(Relaxed), 0);
    for _ in 0..20 {
        quiet_spells += usize::from(rig.a.cache.scope(allocations()).await == 0);
    }
    // Heartbeats allocate, on another thread.
    assert!(quiet_spells >= 10, "{quiet_spells} of 20 spells of hits allocated nothing");
    assert_eq!(SERIALIZED.load(Relaxed), serialized);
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
    // The node's record of recent writes takes this many to fill.
    for number in 0..50_000 {
        cache.scope(NUMBER.invalidate(-number)).await;
    }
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
    fn insert(&self, slot: u64, weight: u32) {
        self.0.insert(slot, weight);
    }

    fn touch(&self, _: u64) {}

    fn remove(&self, slot: u64) {
        let _turn = self.1.lock();
        self.0.remove(slot);
    }
}

async fn a_flood_that_outruns_the_listener() {
    let (rig, stall) = (Rig::racing(Mode::L1Only).await, Arc::new(Mutex::new(())));
    let (redis, shared) = (rig.redis(), Arc::clone(&stall));
    redis.run_with("CONFIG SET client-output-buffer-limit", b"pubsub 1mb 0 0");
    let builder = || Rig::patient(Cache::builder("test")).redis(redis.url());
    let stalling = move |room| Stalling(MokaStore::new(room), Arc::clone(&shared));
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
