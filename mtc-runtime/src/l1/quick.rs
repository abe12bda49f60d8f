use foldhash::fast::RandomState;
use quick_cache::{Lifecycle, OptionsBuilder, Weighter, sync::Cache};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{L1Entry, L1Limits, L1Store, L1Usage};
use crate::clock::millis;

/// More would leave no shard room for a large value.
const MOST_SHARDS: u64 = 8;
/// Its tables are sized for this many entries at most, until it has more.
const MOST_EXPECTED: u64 = 1 << 20;

/// An L1 store on [`quick_cache`](https://docs.rs/quick_cache), which takes less memory for each entry
/// than the default and more time for each hit: `.l1_store(QuickCacheStore::new)`.
pub struct QuickCacheStore {
    entries: Cache<u64, Kept, Scale, RandomState, Evictions>,
    evictions: Evictions,
    limits: L1Limits,
    started: Instant,
    swept_at: AtomicU64,
}

/// Times are milliseconds since the store was made.
#[derive(Clone)]
struct Kept {
    entry: L1Entry,
    expires_at: u64,
    /// Only with an idle TTL.
    read_at: Option<Arc<AtomicU64>>,
}

#[derive(Clone)]
struct Scale(L1Limits);

impl Weighter<u64, Kept> for Scale {
    fn weight(&self, _: &u64, kept: &Kept) -> u64 {
        self.0.weight(&kept.entry).into()
    }
}

#[derive(Clone, Default)]
struct Evictions(Arc<AtomicU64>);

impl Lifecycle<u64, Kept> for Evictions {
    /// What is evicted is dropped with this, outside the store's lock.
    type RequestState = Vec<Kept>;

    fn on_evict(&self, evicted: &mut Vec<Kept>, _: u64, kept: Kept) {
        self.0.fetch_add(1, Relaxed);
        evicted.push(kept);
    }
}

impl QuickCacheStore {
    /// An empty store.
    #[must_use]
    #[expect(clippy::missing_panics_doc, reason = "the one required option is set")]
    pub fn new(limits: &L1Limits) -> Self {
        let (shards, evictions) =
            (1 << (limits.capacity / 1_000).clamp(1, MOST_SHARDS).ilog2(), Evictions::default());
        let options = OptionsBuilder::new()
            .shards(shards)
            .estimated_items_capacity(
                limits.capacity.min(MOST_EXPECTED).try_into().unwrap_or(usize::MAX),
            )
            // Each shard's share is rounded up.
            .weight_capacity(limits.max_weight() - limits.max_weight() % shards as u64)
            .build()
            .expect("the capacity is set");
        let entries =
            Cache::with_options(options, Scale(*limits), RandomState::default(), evictions.clone());
        Self {
            entries,
            evictions,
            limits: *limits,
            started: Instant::now(),
            swept_at: AtomicU64::new(0),
        }
    }

    fn now(&self) -> u64 {
        millis(self.started.elapsed())
    }

    fn is_idle(&self, kept: &Kept) -> bool {
        let idle = kept.read_at.as_ref().zip(self.limits.idle_ttl);
        idle.is_some_and(|(read_at, idle_ttl)| {
            read_at.load(Relaxed) + millis(idle_ttl) <= self.now()
        })
    }
}

impl L1Store for QuickCacheStore {
    fn get(&self, slot: u64) -> Option<L1Entry> {
        self.entries.peek(&slot).filter(|kept| !self.is_idle(kept)).map(|kept| kept.entry)
    }

    fn read(&self, slot: u64, visit: &mut dyn FnMut(&L1Entry)) {
        let Some(kept) = self.entries.get(&slot).filter(|kept| !self.is_idle(kept)) else { return };
        if let Some(read_at) = kept.read_at {
            read_at.store(self.now(), Relaxed);
        }
        visit(&kept.entry);
    }

    fn insert(&self, slot: u64, entry: L1Entry) {
        let now = self.now();
        let read_at = self.limits.idle_ttl.map(|_| Arc::new(AtomicU64::new(now)));
        self.entries
            .insert(slot, Kept { entry, expires_at: now + millis(self.limits.ttl), read_at });
    }

    fn remove(&self, slot: u64) {
        self.entries.remove(&slot);
    }

    fn clear(&self) {
        self.entries.clear();
    }

    /// `quick_cache` knows nothing of time, so this looks at every entry a few times in a TTL.
    fn usage(&self) -> L1Usage {
        let (now, life) =
            (self.now(), self.limits.ttl.min(self.limits.idle_ttl.unwrap_or(Duration::MAX)));
        if self.swept_at.load(Relaxed) + millis(life / 4) <= now {
            self.swept_at.store(now, Relaxed);
            self.entries.retain(|_, kept| now < kept.expires_at && !self.is_idle(kept));
        }
        L1Usage { entries: self.entries.len() as u64, evictions: self.evictions.0.load(Relaxed) }
    }
}

impl fmt::Debug for QuickCacheStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuickCacheStore")
            .field("entries", &self.entries.len())
            .finish_non_exhaustive()
    }
}
