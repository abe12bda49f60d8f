//! How far the node's heartbeats vouch for each partition.

use arc_swap::ArcSwap;
use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

use crate::protocol::{Moment, Partitions, Trust};

pub(super) struct TrustTable {
    max_staleness: Duration,
    /// Every message that was published `max_staleness` before this moment has been handled.
    until: AtomicU64,
    /// Whether some partitions are about to lose their trust while others keep theirs. Only then does a hit
    /// look at `by_partition`.
    is_uneven: AtomicBool,
    by_partition: ArcSwap<Vec<Moment>>,
    feed_until: AtomicU64,
}

impl TrustTable {
    pub fn new(partitions: Partitions, max_staleness: Duration) -> Self {
        let by_partition = ArcSwap::from_pointee(vec![Moment::default(); partitions.count()]);
        Self {
            max_staleness,
            until: 0.into(),
            is_uneven: false.into(),
            by_partition,
            feed_until: 0.into(),
        }
    }

    #[inline]
    pub fn get(&self) -> Trust {
        Trust {
            until: Moment(self.until.load(Acquire)),
            by_partition: self.is_uneven.load(Acquire).then(|| self.by_partition()),
            feed_until: Moment(self.feed_until.load(Acquire)),
            max_staleness: self.max_staleness,
        }
    }

    #[cold]
    fn by_partition(&self) -> Arc<Vec<Moment>> {
        self.by_partition.load_full()
    }

    pub fn extend_feed(&self, as_of: Moment) {
        self.feed_until.fetch_max((as_of + self.max_staleness).0, Release);
    }

    pub fn extend(&self, heard_as_of: impl Fn(usize) -> Option<Moment>) {
        let extended = |(partition, until): (usize, &Moment)| {
            heard_as_of(partition).map_or(*until, |heard| (heard + self.max_staleness).max(*until))
        };
        self.by_partition.rcu(|all| all.iter().enumerate().map(extended).collect::<Vec<_>>());
        let all = self.by_partition.load();
        if let (Some(least), Some(most)) = (all.iter().min(), all.iter().max()) {
            self.until.fetch_max(least.0, Release);
            self.is_uneven.store(most.since(*least) > self.max_staleness / 3, Release);
        }
    }
}
