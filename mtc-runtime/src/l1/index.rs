//! One region's entries. Reads take no lock, and find all but a value's own heap in one allocation.

use foldhash::{HashMap, fast::RandomState};
use papaya::{Guard, LocalGuard};
use parking_lot::Mutex;
use std::any::Any;

use super::{Facts, Held, Row};

pub(super) struct Index<K, V> {
    /// By slot.
    pub entries: papaya::HashMap<u64, (Facts, Row<K, V>), RandomState>,
    /// Each entry's slot by its short id, which is all that a message names. Every change of
    /// `entries` is made under this lock. Values are dropped with the guard, and so outside it.
    slots: Mutex<HashMap<u64, u64>>,
}

/// An [`Index`], for code that does not know its types.
pub(super) trait AnyIndex: Any + Send + Sync {
    /// Puts a copy of `held` in, if `stands` still says so at a moment when nothing can be removed.
    fn insert(&self, slot: u64, held: &Held, facts: Facts, stands: &dyn Fn() -> bool) -> bool;

    /// Gives the slot that it was in.
    fn remove_key(&self, short_id: u64) -> Option<u64>;

    fn remove_slot_if(&self, slot: u64, wanted: &dyn Fn(&Facts) -> bool) -> bool;

    fn inspect(&self, slot: u64, visit: &mut dyn FnMut(&Facts));

    fn find_all(&self, wanted: &dyn Fn(&Facts) -> bool) -> Vec<u64>;

    fn len(&self) -> usize;
}

impl<K, V> Index<K, V> {
    pub fn new() -> Self {
        Self { entries: papaya::HashMap::default(), slots: Mutex::default() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut HashMap<u64, u64>, &LocalGuard<'_>) -> T) -> T {
        let guard = self.entries.guard();
        let outcome = change(&mut self.slots.lock(), &guard);
        // A thread that goes idle would otherwise keep the last few values alive.
        guard.flush();
        outcome
    }
}

impl<K: Clone + Send + Sync + 'static, V: Clone + Send + Sync + 'static> AnyIndex for Index<K, V> {
    fn insert(&self, slot: u64, held: &Held, facts: Facts, stands: &dyn Fn() -> bool) -> bool {
        let short_id = facts.short_id;
        let mut entry = held.row.downcast_ref::<Row<K, V>>().map(|row| (facts, row.clone()));
        self.change(|slots, guard| {
            let Some(entry) = entry.take_if(|_| stands()) else { return false };
            // Two keys may share a slot, or in theory a short id. No entry may be left out of reach.
            if let Some((replaced, _)) = self.entries.insert(slot, entry, guard) {
                slots.remove(&replaced.short_id);
            }
            if let Some(other) = slots.insert(short_id, slot) {
                self.entries.remove(&other, guard);
            }
            true
        })
    }

    fn remove_key(&self, short_id: u64) -> Option<u64> {
        self.change(|slots, guard| {
            slots.remove(&short_id).inspect(|slot| _ = self.entries.remove(slot, guard))
        })
    }

    fn remove_slot_if(&self, slot: u64, wanted: &dyn Fn(&Facts) -> bool) -> bool {
        self.change(|slots, guard| {
            let removed = self.entries.remove_if(&slot, |_, (facts, _)| wanted(facts), guard);
            removed.ok().flatten().map(|(_, (facts, _))| slots.remove(&facts.short_id)).is_some()
        })
    }

    fn inspect(&self, slot: u64, visit: &mut dyn FnMut(&Facts)) {
        if let Some((facts, _)) = self.entries.pin().get(&slot) {
            visit(facts);
        }
    }

    fn find_all(&self, wanted: &dyn Fn(&Facts) -> bool) -> Vec<u64> {
        self.entries
            .pin()
            .iter()
            .filter(|(_, (facts, _))| wanted(facts))
            .map(|(slot, _)| *slot)
            .collect()
    }

    fn len(&self) -> usize {
        self.entries.len()
    }
}
