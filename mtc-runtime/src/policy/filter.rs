//! `keep_filter`: a Bloom filter of the keys that have a row answers "no row" for the others.

use fastbloom::AtomicBloomFilter;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock, Weak};
use tokio_util::sync::CancellationToken;

use crate::{
    local::WriteWatcher,
    protocol::{Id, State, Token},
    read::{Fetch, Policy, lookup},
    telemetry::Tier,
};

const FALSE_POSITIVES: f64 = 0.01;

/// A region's filters: the one in use, and the one that is being built. The lock also orders each addition
/// before any later look.
#[derive(Default)]
pub(super) struct Filters(Mutex<Vec<Weak<Filter>>>);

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

    /// The newest filter that is complete, if it vouches for the key's having no row, as far as this node
    /// has heard.
    fn lacking(&self, fetch: &Fetch, place: usize) -> Option<Arc<Filter>> {
        let (trust, filters) = (fetch.reader.local.trust(), self.0.lock());
        let newest = filters
            .iter()
            .rev()
            .filter_map(Weak::upgrade)
            .find(|filter| filter.generations.get().is_some())?;
        (!newest.keys.contains_hash(fetch.id(place).short())
            && trust.holds_at(fetch.now(), fetch.region.is_followed))
        .then_some(newest)
    }
}

impl WriteWatcher for Filters {
    fn written(&self, id: Id) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|filter| filter.add(id));
    }

    fn lost_track(&self) {
        self.0
            .lock()
            .drain(..)
            .filter_map(|filter| filter.upgrade())
            .for_each(|f| f.voided.cancel());
    }
}

impl Policy for Arc<Filters> {
    /// The message of a write that has returned may still be on its way, but L2 has its trace: an entry
    /// or a fence, or for a clear, another generation.
    fn before_lookup<'a>(&'a mut self, fetch: &'a mut Fetch) -> Option<BoxFuture<'a, ()>> {
        let mut places = fetch.unanswered();
        places.retain(|place| {
            fetch.fallback(*place).is_none()
                && fetch.absence(*place).is_some()
                && self.lacking(fetch, *place).is_some()
        });
        places.first()?;
        Some(Box::pin(async move {
            if let Some(shared) = fetch.reader.shared.clone() {
                let mut replies = lookup::peek(fetch, &shared, &places).await.into_iter();
                places.retain(|place| {
                    let (Some(Some(reply)), Some(filter), Some(generation)) =
                        (replies.next(), self.lacking(fetch, *place), fetch.generation(*place))
                    else {
                        return false;
                    };
                    let is_current = filter.is_of(fetch.partition(*place), generation);
                    if !is_current {
                        self.lost_track();
                    }
                    is_current && reply.record.state == State::Absent
                });
            }
            for place in places {
                let Some(absence) = fetch.absence(place).cloned() else { continue };
                fetch.answer_alone(place, absence);
                fetch.region.counters.filtered.bump();
                fetch.trace.answered_by(Tier::Filter);
            }
        }))
    }
}

impl Filter {
    pub fn add(&self, id: Id) {
        self.keys.insert_hash(id.short());
    }

    pub fn complete(&self, generations: Vec<Token>) {
        let _ = self.generations.set(generations);
    }

    fn is_of(&self, partition: usize, generation: Token) -> bool {
        self.generations.get().and_then(|known| known.get(partition)) == Some(&generation)
    }
}
