//! One region's entries. Reads take no lock, and find all but a value's own heap in one allocation.

use foldhash::{HashMap, fast::RandomState};
use papaya::{Guard, LocalGuard};
use parking_lot::Mutex;
use std::{
    any::Any,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{AnyRow, Entry, EntryMeta, Row, SharedRow, Size, budget::Usage};

pub(super) struct Index<K, V> {
    /// By slot.
    pub entries: papaya::HashMap<u64, (EntryMeta, Row<K, V>), RandomState>,
    /// Every change of `entries` is made under this lock. Values are dropped with the guard, and so
    /// outside it.
    slots: Mutex<Slots>,
}

struct Slots {
    /// Each entry's slot and size by its short id, which is all that a message names.
    by_id: HashMap<u64, (u64, Size)>,
    /// The short ids that this round of the search for unused entries has yet to visit.
    unvisited: Vec<u64>,
    usage: Arc<Usage>,
}

impl Slots {
    /// Gives the slot that the id had before.
    fn insert(&mut self, short_id: u64, slot: u64, size: Size) -> Option<u64> {
        let before = self.remove(short_id);
        self.usage.add(size.total());
        self.by_id.insert(short_id, (slot, size));
        before
    }

    fn remove(&mut self, short_id: u64) -> Option<u64> {
        let (slot, size) = self.by_id.remove(&short_id)?;
        self.usage.subtract(size.total());
        Some(slot)
    }
}

pub(crate) type CopyRow<'a> = &'a dyn Fn() -> SharedRow;

/// An [`Index`], for code that does not know its types.
pub(super) trait AnyIndex: Any + Send + Sync {
    /// Puts a copy of `new` in, if `stands` still says so at a moment when nothing can be removed.
    fn insert(&self, slot: u64, new: &Entry, meta: EntryMeta, stands: &dyn Fn() -> bool) -> bool;

    /// Gives the slot that it was in.
    fn remove_key(&self, short_id: u64) -> Option<u64>;

    fn slot_of(&self, short_id: u64) -> Option<u64>;

    fn remove_slot_if(&self, slot: u64, wanted: &dyn Fn(&EntryMeta) -> bool) -> bool;

    fn inspect(&self, slot: u64, visit: &mut dyn FnMut(&EntryMeta));

    /// Lends the entry of `key`'s key, with a way to copy its row.
    fn lend(&self, slot: u64, key: &dyn AnyRow, visit: &mut dyn FnMut(&EntryMeta, CopyRow));

    fn find_all(&self, wanted: &dyn Fn(&EntryMeta) -> bool) -> Vec<u64>;

    /// Removes an entry that has had no hit of late, as the CLOCK algorithm does, and gives its slot.
    fn remove_unused(&self) -> Option<u64>;

    fn size(&self, slot: u64) -> Option<Size>;

    fn len(&self) -> usize;
}

impl<K, V> Index<K, V> {
    pub fn new(usage: Arc<Usage>) -> Self {
        let slots = Slots { by_id: HashMap::default(), unvisited: Vec::new(), usage };
        Self { entries: papaya::HashMap::default(), slots: Mutex::new(slots) }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Slots, &LocalGuard<'_>) -> T) -> T {
        let guard = self.entries.guard();
        let outcome = change(&mut self.slots.lock(), &guard);
        // A thread that goes idle would otherwise keep the last few values alive.
        guard.flush();
        outcome
    }
}

impl<K: Clone + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> AnyIndex
    for Index<K, V>
{
    fn insert(&self, slot: u64, new: &Entry, meta: EntryMeta, stands: &dyn Fn() -> bool) -> bool {
        let short_id = meta.short_id;
        let mut entry = new.row.typed::<K, V>().map(|row| (meta, row.clone()));
        self.change(|slots, guard| {
            let Some(entry) = entry.take_if(|_| stands()) else { return false };
            // Two keys may share a slot, or in theory a short id. No entry may be left out of reach.
            if let Some((replaced, _)) = self.entries.insert(slot, entry, guard) {
                slots.remove(replaced.short_id);
            }
            if let Some(other) = slots.insert(short_id, slot, new.size) {
                self.entries.remove(&other, guard);
            }
            true
        })
    }

    fn remove_key(&self, short_id: u64) -> Option<u64> {
        self.change(|slots, guard| {
            slots.remove(short_id).inspect(|slot| _ = self.entries.remove(slot, guard))
        })
    }

    fn slot_of(&self, short_id: u64) -> Option<u64> {
        self.slots.lock().by_id.get(&short_id).map(|(slot, _)| *slot)
    }

    fn remove_slot_if(&self, slot: u64, wanted: &dyn Fn(&EntryMeta) -> bool) -> bool {
        self.change(|slots, guard| {
            let removed = self.entries.remove_if(&slot, |_, (meta, _)| wanted(meta), guard);
            removed.ok().flatten().map(|(_, (meta, _))| slots.remove(meta.short_id)).is_some()
        })
    }

    fn inspect(&self, slot: u64, visit: &mut dyn FnMut(&EntryMeta)) {
        if let Some((meta, _)) = self.entries.pin().get(&slot) {
            visit(meta);
        }
    }

    fn lend(&self, slot: u64, key: &dyn AnyRow, visit: &mut dyn FnMut(&EntryMeta, CopyRow)) {
        if let (Some((meta, row)), Some(wanted)) =
            (self.entries.pin().get(&slot), key.typed::<K, V>())
            && row.key == wanted.key
        {
            visit(meta, &|| Arc::new(row.clone()));
        }
    }

    fn find_all(&self, wanted: &dyn Fn(&EntryMeta) -> bool) -> Vec<u64> {
        self.entries
            .pin()
            .iter()
            .filter(|(_, (meta, _))| wanted(meta))
            .map(|(slot, _)| *slot)
            .collect()
    }

    fn remove_unused(&self) -> Option<u64> {
        /// Bounds the time under the lock when every entry is in use.
        const MOST_SPARED: usize = 64;
        self.change(|slots, guard| {
            let mut spared = 0;
            loop {
                if slots.unvisited.is_empty() {
                    slots.unvisited.extend(slots.by_id.keys());
                }
                let short_id = slots.unvisited.pop()?;
                let Some(&(slot, _)) = slots.by_id.get(&short_id) else { continue };
                let entry = self.entries.get(&slot, guard);
                spared += 1;
                if spared > MOST_SPARED
                    || entry.is_none_or(|(meta, _)| !meta.used.swap(false, Relaxed))
                {
                    self.entries.remove(&slot, guard);
                    return slots.remove(short_id);
                }
            }
        })
    }

    fn size(&self, slot: u64) -> Option<Size> {
        let short_id = self.entries.pin().get(&slot)?.0.short_id;
        self.slots.lock().by_id.get(&short_id).map(|(_, size)| *size)
    }

    fn len(&self) -> usize {
        self.entries.len()
    }
}
