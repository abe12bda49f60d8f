//! Five faults that other caches lose to: on a real Redis, with two nodes and default settings.

use futures_util::future::join_all;
use mtc_runtime::{Cache, l2::MemoryStore};
use mtc_tests::{Db, Faults, Node, Point, Redis, until};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{Mutex, MutexGuard};

struct Drill {
    a: Node,
    b: Node,
    db: Arc<Db>,
    redis: Redis,
    /// The default timeouts are real ones, so drills do not compete for the processor.
    _alone: MutexGuard<'static, ()>,
}

impl Drill {
    async fn start() -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let alone = TURN.lock().await;
        let (redis, db) = (Redis::start(), Arc::new(Db::default()));
        db.put(1, "first");
        let node = async || Node {
            cache: Cache::builder("drill").redis(redis.url()).build().await.unwrap(),
            db: Arc::clone(&db),
            faults: Faults::around(MemoryStore::new()),
        };
        Self { a: node().await, b: node().await, db, redis, _alone: alone }
    }

    async fn versions(&self) -> [Option<i64>; 2] {
        [self.a.version(1).await, self.b.version(1).await]
    }
}

async fn heard(node: &Node, writes: u64) {
    until("the peer's message", || node.cache.stats().messages_received == writes).await;
}

#[tokio::test]
async fn a_slow_load_does_not_bring_back_what_an_update_or_a_delete_replaced() {
    for deletes in [false, true] {
        let drill = Drill::start().await;
        let loaded = drill.db.hold(Point::Loaded);
        let read = drill.a.spawn_read(1);
        loaded.reached().await;
        let expected = if deletes {
            drill.b.delete(1).await.map(|_| None).unwrap()
        } else {
            Some(drill.b.save(1, "second").await.unwrap().version)
        };
        loaded.open();
        assert_eq!(read.await.unwrap(), expected);
        assert_eq!(drill.versions().await, [expected; 2]);
        assert_eq!(drill.db.loads(), 1);
    }
}

#[tokio::test]
async fn a_late_write_of_an_older_version_is_refused() {
    let drill = Drill::start().await;
    let committed = drill.db.hold(Point::Committed);
    let second = drill.a.spawn_save(1);
    committed.reached().await;
    assert_eq!(drill.b.save(1, "third").await.unwrap().version, 3);
    committed.open();
    assert_eq!(second.await.unwrap().version, 2);
    heard(&drill.b, 1).await;
    assert_eq!(drill.versions().await, [Some(3); 2]);
    assert_eq!((drill.db.loads(), drill.a.stats().l2_writes_rejected), (0, 1));
}

#[tokio::test]
async fn an_update_is_seen_within_a_second_of_a_killed_subscription() {
    let drill = Drill::start().await;
    assert_eq!(drill.versions().await, [Some(1); 2]);
    assert_eq!(drill.redis.ask::<u32>("CLIENT KILL TYPE pubsub"), 2);
    drill.a.save(1, "second").await.unwrap();
    let written = Instant::now();
    loop {
        let overdue = written.elapsed() >= Duration::from_secs(1);
        if drill.b.version(1).await == Some(2) {
            break;
        }
        assert!(!overdue, "a read that started a second after the write got the old row");
        tokio::task::yield_now().await;
    }
    until("the resync", || drill.b.cache.stats().resyncs == 1).await;
}

#[tokio::test]
async fn a_frozen_redis_costs_one_wait_and_loses_no_write() {
    let drill = Drill::start().await;
    assert_eq!(drill.versions().await, [Some(1); 2]);
    drill.redis.freeze();
    let mut waits = Vec::new();
    for id in 1..=20 {
        let began = Instant::now();
        let saved = drill.a.save(id, "in the outage").await.unwrap();
        assert_eq!(drill.a.find(id).await.unwrap(), Some(saved));
        waits.push(began.elapsed());
    }
    println!(
        "first call {:?}, slowest of the rest {:?}",
        waits[0],
        waits[1..].iter().max().unwrap()
    );
    let timeout = Duration::from_millis(250);
    assert!(waits[0] < 2 * timeout && waits[1..].iter().all(|wait| *wait < timeout), "{waits:?}");
    assert_eq!(drill.a.stats().outbox_depth, 20);

    drill.redis.thaw();
    drill.a.replayed().await;
    assert_eq!(drill.a.cache.stats().replay_applied, 20);
    let newcomer = Cache::builder("drill").redis(drill.redis.url()).build().await.unwrap();
    assert_eq!(Node { cache: newcomer, ..drill.b.clone() }.version(1).await, Some(2));
    until("the peer's news", || drill.b.stats().l1_size == 0).await;
    assert_eq!(drill.versions().await, [Some(2); 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_misses_on_two_nodes_are_one_load() {
    let drill = Drill::start().await;
    let loaded = drill.db.hold(Point::Loaded);
    let reads: Vec<_> =
        (0..500).flat_map(|_| [drill.a.spawn_read(1), drill.b.spawn_read(1)]).collect();
    loaded.reached().await;
    until("every miss", || drill.a.stats().l1_misses + drill.b.stats().l1_misses == 1000).await;
    loaded.open();
    assert!(join_all(reads).await.into_iter().all(|read| read.unwrap() == Some(1)));
    assert_eq!(drill.db.loads(), 1);
}
