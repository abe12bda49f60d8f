//! An L1 store whose evictions depend on nothing but the order of its inserts.

use mtc_runtime::l1::{L1Entry, L1Limits, L1Store, L1Usage};
use parking_lot::Mutex;
use std::collections::VecDeque;

pub struct Fifo {
    capacity: u64,
    held: Mutex<(VecDeque<(u64, L1Entry)>, u64)>,
}

impl Fifo {
    pub fn new(limits: &L1Limits) -> Self {
        Self { capacity: limits.capacity, held: Mutex::default() }
    }
}

impl L1Store for Fifo {
    fn get(&self, slot: u64) -> Option<L1Entry> {
        self.held.lock().0.iter().find(|held| held.0 == slot).map(|held| held.1.clone())
    }

    fn insert(&self, slot: u64, entry: L1Entry) {
        let (entries, evictions) = &mut *self.held.lock();
        entries.retain(|held| held.0 != slot);
        entries.push_back((slot, entry));
        if entries.len() as u64 > self.capacity {
            entries.pop_front();
            *evictions += 1;
        }
    }

    fn remove(&self, slot: u64) {
        self.held.lock().0.retain(|held| held.0 != slot);
    }

    fn clear(&self) {
        self.held.lock().0.clear();
    }

    fn usage(&self) -> L1Usage {
        let (entries, evictions) = &*self.held.lock();
        L1Usage { entries: entries.len() as u64, evictions: *evictions }
    }
}

#[test]
fn keeps_the_contract() {
    mtc_runtime::contract::l1_store(Fifo::new);
}
