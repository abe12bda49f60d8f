//! An index, and the store that decides what stays in it.
//!
//! A read of a store costs several times one of the index. So the store hears of every hit only while
//! it has to choose what to evict, and of a sample otherwise.

use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicI32, AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    AnyRow, Budget, CopyRow, Entry, EntryMeta, L1Factory, L1Room, L1Store, Row,
    budget::Usage,
    index::{AnyIndex, Index},
    meta::Watching,
};
use crate::protocol::Moment;

/// One hit in about this many is always reported.
const SAMPLE: u32 = 256;
/// Each eviction has this many hits reported, so with over 1.6% of misses the store hears of all.
const HITS_PER_EVICTION: i32 = 64;
/// Enough for one of moka's batches of evictions.
const MOST_OWED: i32 = 128 * HITS_PER_EVICTION;

/// Two bounds as one weight: an entry weighs its share of the entries or its share of the bytes,
/// whichever is more.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub entries: u64,
    pub bytes: Option<u64>,
}

impl Bounds {
    /// Fine enough that rounding wastes little.
    fn least_weight(self) -> u32 {
        let fitting = u32::MAX / u32::try_from(self.most_entries()).unwrap_or(u32::MAX);
        if self.bytes.is_some() { fitting.clamp(2, 256) } else { 1 }
    }

    /// With a bound in bytes, few enough that one weight can stand for all of it.
    fn most_entries(self) -> u64 {
        if self.bytes.is_some() { self.entries.min(1 << 30) } else { self.entries }
    }

    fn max_weight(self) -> u64 {
        self.most_entries() * u64::from(self.least_weight())
    }

    fn weight(self, bytes: u32) -> u32 {
        let share =
            |most: u64| (u128::from(bytes) * u128::from(self.max_weight())).div_ceil(most.into());
        u32::try_from(self.bytes.map_or(0, share)).unwrap_or(u32::MAX).max(self.least_weight())
    }
}

#[derive(Clone)]
pub(crate) struct EntryStore {
    shared: Arc<Shared>,
    /// A slot enters it after the index. So a race can cost a hit, but leaves no entry unbounded.
    store: Arc<dyn L1Store>,
    bounds: Bounds,
}

struct Shared {
    index: OnceLock<Box<dyn AnyIndex>>,
    usage: Arc<Usage>,
    evictions: AtomicU64,
    /// How many more hits to report.
    owed: AtomicI32,
}

impl Shared {
    /// Counts an eviction, if `remove` makes one.
    fn evict(&self, remove: impl FnOnce(&dyn AnyIndex) -> bool) -> bool {
        let remove = || self.index.get().is_some_and(|index| remove(&**index));
        // A value's `Drop` may panic, after which moka would report no eviction again.
        let removed = catch_unwind(AssertUnwindSafe(remove)).unwrap_or(true);
        self.evictions.fetch_add(removed.into(), Relaxed);
        self.owed.store(MOST_OWED.min(self.owed.load(Relaxed).max(0) + HITS_PER_EVICTION), Relaxed);
        removed
    }
}

impl EntryStore {
    pub(super) fn new(bounds: Bounds, make_store: &L1Factory, budget: &Budget) -> Self {
        let (index, evictions, owed) = Default::default();
        let usage = Arc::new(budget.new_usage());
        let shared = Arc::new(Shared { index, usage, evictions, owed });
        let evicting = Arc::clone(&shared);
        let evict =
            Arc::new(move |slot| _ = evicting.evict(|index| index.remove_slot_if(slot, &|_| true)));
        let room =
            L1Room { max_weight: bounds.max_weight(), max_slots: bounds.most_entries(), evict };
        let entries = Self { shared, store: make_store(room).into(), bounds };
        budget.add(entries.clone());
        entries
    }

    /// Makes room for the whole cache's sake. False if there was no entry.
    pub(super) fn evict_unused(&self) -> bool {
        self.shared
            .evict(|index| index.remove_unused().inspect(|slot| self.release(*slot)).is_some())
    }

    pub fn bytes(&self) -> u64 {
        self.shared.usage.get()
    }

    /// Comes before any claim whose answer is to be kept, so that a write which finds the claim finds
    /// the index.
    pub fn prepare<K: Clone + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static>(&self) {
        self.shared
            .index
            .get_or_init(|| Box::new(Index::<K, V>::new(Arc::clone(&self.shared.usage))));
    }

    fn index(&self) -> Option<&dyn AnyIndex> {
        self.shared.index.get().map(|index| &**index)
    }

    /// Lends the slot's entry, without counting that as a use.
    #[inline]
    pub fn peek<K: 'static, V: 'static, T>(
        &self,
        slot: u64,
        visit: impl FnOnce(&EntryMeta, &Row<K, V>) -> Option<T>,
    ) -> Option<T> {
        self.typed::<K, V>()?.entries.pin().get(&slot).and_then(|(meta, row)| visit(meta, row))
    }

    /// [`peek`](Self::peek) at the entry of `key`'s key, for code that does not know its types.
    pub fn lend<T>(
        &self,
        slot: u64,
        key: &dyn AnyRow,
        mut visit: impl FnMut(&EntryMeta, CopyRow) -> Option<T>,
    ) -> Option<T> {
        let mut outcome = None;
        self.index()?.lend(slot, key, &mut |meta, copy| outcome = visit(meta, copy));
        outcome
    }

    #[inline]
    fn typed<K: 'static, V: 'static>(&self) -> Option<&Index<K, V>> {
        let index: &dyn Any = &**self.shared.index.get()?;
        index.downcast_ref()
    }

    /// The keys of the values with the most counted hits, for their age.
    pub fn hottest<K: Clone + 'static, V: 'static>(&self, count: usize, now: Moment) -> Vec<K> {
        let Some(entries) = self.typed::<K, V>().map(|index| index.entries.pin()) else {
            return Vec::new();
        };
        let values = entries.values().filter(|(_, row)| row.value.is_some());
        let mut heats: Vec<_> = values.map(|(meta, row)| (meta.heat(now), &row.key)).collect();
        heats.retain(|(heat, _)| *heat > 0.0);
        heats.sort_unstable_by(|one, other| other.0.total_cmp(&one.0));
        heats.into_iter().take(count).map(|(_, key)| key.clone()).collect()
    }

    #[inline]
    pub fn note_read(&self, slot: u64, hit: bool) {
        thread_local!(static DRAW: Cell<u32> = const { Cell::new(u32::MAX) });
        // At random, as a fixed stride could fall in step with the caller's keys.
        let draw = DRAW.with(|draw| {
            draw.replace(draw.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
        });
        let owed = &self.shared.owed;
        if !hit
            || draw < u32::MAX / SAMPLE
            || (owed.load(Relaxed) > 0 && owed.fetch_sub(1, Relaxed) > 0)
        {
            self.report_read(slot, hit);
        }
    }

    #[inline(never)]
    fn report_read(&self, slot: u64, hit: bool) {
        self.store.touch(slot);
        if hit {
            self.inspect(slot, |meta| {
                (!meta.used.load(Relaxed)).then(|| meta.used.store(true, Relaxed))
            });
        }
    }

    pub fn inspect<T>(&self, slot: u64, read: impl Fn(&EntryMeta) -> Option<T>) -> Option<T> {
        let mut outcome = None;
        self.index()?.inspect(slot, &mut |meta| outcome = read(meta));
        outcome
    }

    /// Tells whether it went in, which it does only if `stands` says so at the last moment.
    pub fn insert(
        &self,
        slot: u64,
        entry: &Entry,
        watching: Watching,
        stands: &dyn Fn() -> bool,
    ) -> bool {
        let inserted = self
            .index()
            .is_some_and(|index| index.insert(slot, entry, EntryMeta::of(entry, watching), stands));
        if inserted {
            self.store.insert(slot, self.bounds.weight(entry.size.value));
        }
        inserted
    }

    /// Tells whether there was an entry.
    pub fn remove(&self, short_id: u64) -> bool {
        self.index()
            .and_then(|index| index.remove_key(short_id))
            .inspect(|slot| self.release(*slot))
            .is_some()
    }

    pub fn remove_if(&self, short_id: u64, wanted: &dyn Fn(&EntryMeta) -> bool) {
        if let Some(index) = self.index()
            && let Some(slot) = index.slot_of(short_id)
            && index.remove_slot_if(slot, wanted)
        {
            self.release(slot);
        }
    }

    pub fn remove_all(&self, wanted: &dyn Fn(&EntryMeta) -> bool) {
        let Some(index) = self.index().filter(|index| index.len() > 0) else { return };
        for slot in
            index.find_all(wanted).into_iter().filter(|slot| index.remove_slot_if(*slot, wanted))
        {
            self.release(slot);
        }
    }

    /// Another entry may have taken the slot meanwhile.
    fn release(&self, slot: u64) {
        self.store.remove(slot);
        if let Some(size) = self.index().and_then(|index| index.size(slot)) {
            self.store.insert(slot, self.bounds.weight(size.value));
        }
    }

    pub fn len(&self) -> usize {
        self.index().map_or(0, AnyIndex::len)
    }

    /// Has the store catch up, and gives the number of evictions so far.
    pub fn tidy(&self) -> u64 {
        self.store.tidy();
        self.shared.evictions.load(Relaxed)
    }
}
