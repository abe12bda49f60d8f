//! The writes of this node that L2 may not have seen. Reads take nothing from L2 for their keys.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

use crate::protocol::{Id, Target};

pub(crate) struct Pending {
    capacity: usize,
    marks: Arc<Mutex<Marks>>,
}

#[derive(Default)]
struct Marks {
    /// On their way to L2 or to the outbox, with how many of each.
    held: HashMap<Id, usize>,
    /// In the outbox, with the number of the latest save.
    saved: HashMap<Id, (u64, Target)>,
    /// Whole regions and kinds of tag, with writes that the outbox did not take, with the number of the latest.
    overflowed: BTreeMap<Id, (u64, Target)>,
    last: u64,
}

pub(crate) struct Hold {
    marks: Arc<Mutex<Marks>>,
    id: Id,
}

impl Pending {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, marks: Arc::default() }
    }

    /// `id` is a key's, a region's or a tag's. An entry depends on all three.
    pub fn covers(&self, id: Id) -> bool {
        let Marks { held, saved, overflowed, .. } = &*self.marks.lock();
        held.contains_key(&id) || saved.contains_key(&id) || overflowed.contains_key(&id)
    }

    pub fn hold(&self, target: Target) -> Hold {
        *self.marks.lock().held.entry(target.id()).or_default() += 1;
        Hold { marks: Arc::clone(&self.marks), id: target.id() }
    }

    /// Marks a write once its save has ended. Tells whether the key alone could be marked.
    pub fn owe(&self, target: Target, saved: bool) -> bool {
        let marks = &mut *self.marks.lock();
        marks.last += 1;
        let fits =
            saved && (marks.saved.len() < self.capacity || marks.saved.contains_key(&target.id()));
        if fits {
            marks.saved.insert(target.id(), (marks.last, target));
        } else {
            marks.overflowed.insert(target.region(), (marks.last, target.whole()));
        }
        fits
    }

    /// The number of the latest mark, and the regions that have to be cleared.
    pub fn owed(&self) -> (u64, Vec<Target>) {
        let marks = self.marks.lock();
        (marks.last, marks.overflowed.values().map(|mark| mark.1).collect())
    }

    /// The regions that were owed up to that number have been cleared.
    pub fn settle_overflowed(&self, up_to: u64) {
        self.marks.lock().overflowed.retain(|_, mark| mark.0 > up_to);
    }

    /// The saves up to that number have been replayed.
    pub fn settle_saved(&self, up_to: u64) {
        self.marks.lock().saved.retain(|_, mark| mark.0 > up_to);
    }

    /// Whether every write that this node has finished sending has reached L2.
    pub fn is_idle(&self) -> bool {
        let Marks { held, saved, overflowed, .. } = &*self.marks.lock();
        held.is_empty() && saved.is_empty() && overflowed.is_empty()
    }

    pub fn len(&self) -> usize {
        let marks = self.marks.lock();
        marks.saved.len() + marks.overflowed.len()
    }

    pub fn depths(&self) -> HashMap<Id, u64> {
        let marks = self.marks.lock();
        let regions = marks.saved.values().map(|mark| mark.1.region());
        let mut depths = HashMap::default();
        for region in regions.chain(marks.overflowed.keys().copied()) {
            *depths.entry(region).or_default() += 1;
        }
        depths
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let held = &mut self.marks.lock().held;
        match held.get_mut(&self.id) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(held.remove(&self.id)),
        }
    }
}
