//! A region's existence filters on one node: the one in use, and the one that is being built.

use fastbloom::AtomicBloomFilter;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock, Weak};
use tokio_util::sync::CancellationToken;

use super::{Node, RegionState};
use crate::protocol::{Id, Token};

const FALSE_POSITIVES: f64 = 0.01;

/// The lock also orders each addition before any later look.
#[derive(Default)]
pub(crate) struct Filters(Mutex<Vec<Weak<Filter>>>);

/// Has every key that was written since it began, and once complete every key that had a row then.
pub(crate) struct Filter {
    keys: AtomicBloomFilter,
    /// Set when it is complete: the region's generation in each partition before its keys were read.
    generations: OnceLock<Vec<Token>>,
    /// Cancelled when a row may have come whose key the node has not heard.
    pub voided: CancellationToken,
}

impl Filters {
    pub fn begin(&self, expected_keys: u32) -> Arc<Filter> {
        let sized = AtomicBloomFilter::with_false_pos(FALSE_POSITIVES);
        let keys = sized.expected_items(expected_keys.max(1) as usize);
        let (generations, voided) = Default::default();
        let filter = Arc::new(Filter { keys, generations, voided });
        let mut filters = self.0.lock();
        filters.retain(|filter| filter.strong_count() > 0);
        filters.push(Arc::downgrade(&filter));
        filter
    }

    pub fn note_write(&self, id: Id) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|filter| filter.add(id));
    }

    pub fn void(&self) {
        self.0
            .lock()
            .drain(..)
            .filter_map(|filter| filter.upgrade())
            .for_each(|f| f.voided.cancel());
    }

    /// The newest filter that is complete, if it does not have the key.
    pub fn lacking(&self, id: Id) -> Option<Arc<Filter>> {
        let filters = self.0.lock();
        let mut newest_first = filters.iter().rev().filter_map(Weak::upgrade);
        newest_first
            .find(|filter| filter.generations.get().is_some())
            .filter(|filter| !filter.keys.contains_hash(id.short()))
    }
}

impl Filter {
    pub fn add(&self, id: Id) {
        self.keys.insert_hash(id.short());
    }

    pub fn complete(&self, generations: Vec<Token>) {
        let _ = self.generations.set(generations);
    }

    pub fn is_of(&self, partition: usize, generation: Token) -> bool {
        self.generations.get().and_then(|known| known.get(partition)) == Some(&generation)
    }
}

impl Node {
    /// By partition. `None` if L2 does not tell them all.
    pub async fn all_generations(self: &Arc<Self>, region: &RegionState) -> Option<Vec<Token>> {
        let Some(link) = &self.link else { return Some(Vec::new()) };
        let partitions = 0..self.partitions.count();
        let commands = partitions.map(|at| self.generation_command(link, region, at)).collect();
        let replies = self.ask(commands, self.now(), &mut { self.settings.l2_timeout }).await;
        replies.into_iter().map(|reply| Some(reply?.record.generation)).collect()
    }
}
