use moka::{notification::RemovalCause, sync::Cache};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{L1Entry, L1Limits, L1Store, L1Usage};

/// The default L1 store, on [moka](https://docs.rs/moka).
pub struct MokaStore {
    entries: Cache<u64, L1Entry, foldhash::fast::RandomState>,
    evictions: Arc<AtomicU64>,
}

impl MokaStore {
    /// An empty store.
    #[must_use]
    pub fn new(limits: &L1Limits) -> Self {
        let evictions = Arc::new(AtomicU64::new(0));
        let counted = Arc::clone(&evictions);
        let mut builder = Cache::builder()
            .max_capacity(limits.capacity)
            .time_to_live(limits.ttl)
            .eviction_listener(move |_, _, cause| {
                counted.fetch_add((cause == RemovalCause::Size).into(), Relaxed);
            });
        if let Some(idle_ttl) = limits.idle_ttl {
            builder = builder.time_to_idle(idle_ttl);
        }
        Self {
            entries: builder.build_with_hasher(foldhash::fast::RandomState::default()),
            evictions,
        }
    }
}

impl L1Store for MokaStore {
    fn get(&self, slot: u64) -> Option<L1Entry> {
        self.entries.get(&slot)
    }

    fn insert(&self, slot: u64, entry: L1Entry) {
        self.entries.insert(slot, entry);
    }

    fn remove(&self, slot: u64) {
        self.entries.invalidate(&slot);
    }

    fn clear(&self) {
        self.entries.invalidate_all();
    }

    fn usage(&self) -> L1Usage {
        self.entries.run_pending_tasks();
        L1Usage { entries: self.entries.entry_count(), evictions: self.evictions.load(Relaxed) }
    }
}

impl fmt::Debug for MokaStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MokaStore")
            .field("entries", &self.entries.entry_count())
            .finish_non_exhaustive()
    }
}
