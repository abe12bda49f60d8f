//! The default store. A lock-free index serves the reads, and moka decides what stays in it.
//!
//! A read of moka costs several times one of the index, as moka notes it for its policy. So moka is
//! told of every read only while it has to choose what to evict, and of a sample otherwise.

use foldhash::fast::RandomState;
use moka::{notification::RemovalCause, sync::Cache};
use papaya::Guard;
use std::{
    cell::Cell,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicI32, AtomicU64, Ordering::Relaxed},
    },
};

use super::{L1Entry, L1Limits, L1Store, L1Usage};

/// One read in about this many is always reported.
const SAMPLE: u32 = 256;
/// Each eviction has this many hits reported, so with over 1.6% of misses moka hears of all.
const HITS_PER_EVICTION: i32 = 64;
/// Enough for one of moka's batches of evictions.
const MOST_OWED: i32 = 128 * HITS_PER_EVICTION;

/// The default L1 store, on [moka](https://docs.rs/moka).
pub struct MokaStore {
    shared: Arc<Shared>,
    /// An entry enters it after the index, and its leaving takes it out of the index. So a race can
    /// cost a hit, but leaves nothing in the index for good.
    policy: Cache<u64, Stub, RandomState>,
    limits: L1Limits,
}

/// What moka knows of an entry.
#[derive(Clone, Copy)]
struct Stub {
    weight: u32,
    /// Tells it from the next one in its slot, which may be in the index before this one has left.
    mark: u32,
}

#[expect(clippy::cast_possible_truncation, reason = "two equal marks cost a miss at most")]
fn mark(entry: &L1Entry) -> u32 {
    Arc::as_ptr(&entry.0.row).addr() as u32
}

struct Shared {
    index: papaya::HashMap<u64, L1Entry, RandomState>,
    evictions: AtomicU64,
    /// How many more hits to report.
    owed: AtomicI32,
}

impl Shared {
    fn remove_if(&self, slot: u64, wanted: impl Fn(&L1Entry) -> bool) {
        let guard = self.index.guard();
        let _ = self.index.remove_if(&slot, |_, entry| wanted(entry), &guard);
        // An idle thread would otherwise keep the last few values alive.
        guard.flush();
    }
}

impl MokaStore {
    /// An empty store.
    #[must_use]
    pub fn new(limits: &L1Limits) -> Self {
        let (index, evictions, owed) = Default::default();
        let shared = Arc::new(Shared { index, evictions, owed });
        let listening = Arc::clone(&shared);
        let mut builder = Cache::builder()
            .max_capacity(limits.max_weight())
            .time_to_live(limits.ttl)
            .eviction_listener(move |slot: Arc<u64>, stub: Stub, cause| {
                if cause == RemovalCause::Size {
                    listening.evictions.fetch_add(1, Relaxed);
                    let owed = listening.owed.load(Relaxed).max(0) + HITS_PER_EVICTION;
                    listening.owed.store(owed.min(MOST_OWED), Relaxed);
                }
                listening.remove_if(*slot, |entry| mark(entry) == stub.mark);
            });
        if limits.max_bytes.is_some() {
            builder = builder.weigher(|_, stub| stub.weight);
        }
        if let Some(idle_ttl) = limits.idle_ttl {
            builder = builder.time_to_idle(idle_ttl);
        }
        Self { shared, policy: builder.build_with_hasher(RandomState::default()), limits: *limits }
    }

    #[inline]
    fn is_worth_reporting(&self) -> bool {
        thread_local!(static DRAW: Cell<u32> = const { Cell::new(1) });
        // At random, as a fixed stride could fall in step with the caller's keys.
        let draw = DRAW.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        DRAW.set(draw);
        let owed = &self.shared.owed;
        draw < u32::MAX / SAMPLE || (owed.load(Relaxed) > 0 && owed.fetch_sub(1, Relaxed) > 0)
    }

    /// Tells whether moka still has the slot.
    #[cold]
    fn report(&self, slot: u64) -> bool {
        self.policy.get(&slot).is_some()
    }
}

impl L1Store for MokaStore {
    fn get(&self, slot: u64) -> Option<L1Entry> {
        let idle = self.limits.idle_ttl.is_some() && !self.policy.contains_key(&slot);
        self.shared.index.pin().get(&slot).filter(|_| !idle).cloned()
    }

    fn read(&self, slot: u64, visit: &mut dyn FnMut(&L1Entry)) {
        // Only moka knows when an entry was last read.
        if self.limits.idle_ttl.is_some() {
            return self.report(slot).then(|| self.get(slot)).flatten().iter().for_each(visit);
        }
        let found = self.shared.index.pin().get(&slot).map(visit).is_some();
        if !found || self.is_worth_reporting() {
            self.report(slot);
        }
    }

    fn insert(&self, slot: u64, entry: L1Entry) {
        let stub = Stub { weight: self.limits.weight(&entry), mark: mark(&entry) };
        self.shared.index.pin().insert(slot, entry);
        self.policy.insert(slot, stub);
    }

    fn remove(&self, slot: u64) {
        self.shared.remove_if(slot, |_| true);
        self.policy.invalidate(&slot);
    }

    fn clear(&self) {
        self.policy.invalidate_all();
        let guard = self.shared.index.guard();
        if !self.shared.index.is_empty() {
            self.shared.index.clear(&guard);
        }
        guard.flush();
    }

    fn usage(&self) -> L1Usage {
        self.policy.run_pending_tasks();
        let Shared { index, evictions, .. } = &*self.shared;
        L1Usage { entries: index.len() as u64, evictions: evictions.load(Relaxed) }
    }
}

impl fmt::Debug for MokaStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MokaStore")
            .field("entries", &self.shared.index.len())
            .finish_non_exhaustive()
    }
}
