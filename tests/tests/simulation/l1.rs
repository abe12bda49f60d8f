//! An L1 store whose evictions depend on nothing but the order of its inserts.

use mtc_runtime::l1::{L1Room, L1Store};
use parking_lot::Mutex;
use std::collections::VecDeque;

pub struct Fifo {
    room: L1Room,
    weights: Mutex<VecDeque<(u64, u64)>>,
}

impl Fifo {
    pub fn new(room: L1Room) -> Self {
        Self { room, weights: Mutex::default() }
    }
}

impl L1Store for Fifo {
    fn insert(&self, slot: u64, weight: u32) {
        let mut weights = self.weights.lock();
        weights.retain(|held| held.0 != slot);
        weights.push_back((slot, weight.into()));
        while weights.iter().map(|held| held.1).sum::<u64>() > self.room.max_weight {
            self.room.evict(weights.pop_front().unwrap().0);
        }
    }

    fn touch(&self, _: u64) {}

    fn remove(&self, slot: u64) {
        self.weights.lock().retain(|held| held.0 != slot);
    }
}

#[test]
fn keeps_the_contract() {
    mtc_runtime::contract::l1_store(Fifo::new);
}
