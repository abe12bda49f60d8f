//! Whether a node may still serve an answer that it holds.
//!
//! A write of the key itself is not asked about here. That removes the key's entry, and revokes the
//! ticket of any answer that is on its way.

use std::{sync::Arc, time::Duration};

use super::{Moment, PartitionSet};

/// What a node knew before it asked L2 or the database for an answer.
#[derive(Clone, Copy)]
pub(crate) struct Stamp<'a> {
    /// That of its key.
    pub partition: u8,
    /// The region's local epoch in that partition, which a clear or a gap in the messages ends.
    pub epoch: u32,
    /// The answer reflects every write that had reached L2 by then.
    pub began: Moment,
    /// Those of its dependencies.
    pub other_partitions: Option<&'a PartitionSet>,
    /// Whether the node has heard of a write of one of its dependencies.
    pub is_outdated: bool,
    /// Whether a feed invalidates its key or one of its dependencies.
    pub is_followed: bool,
}

/// How far a node's heartbeats show that it has heard of every write.
pub(crate) struct Trust {
    /// For every partition.
    pub until: Moment,
    /// For each, if some are far behind the others.
    pub by_partition: Option<Arc<Vec<Moment>>>,
    /// For what a feed invalidates, this counts as well.
    pub feed_until: Moment,
    pub max_staleness: Duration,
}

impl Trust {
    /// Whether every write that a read at that moment has to see has been heard of.
    pub fn holds_at(&self, moment: Moment, is_followed: bool) -> bool {
        moment < self.with_feed(self.until, is_followed)
    }

    #[inline]
    fn with_feed(&self, until: Moment, is_followed: bool) -> Moment {
        if is_followed { until.min(self.feed_until) } else { until }
    }

    /// An answer depends only on the servers of its key and of its dependencies.
    #[inline]
    pub fn until_for(&self, stamp: Stamp) -> Moment {
        let until = self.by_partition.as_deref().map_or(self.until, |all| {
            least(all, stamp.other_partitions).min(all[usize::from(stamp.partition)])
        });
        self.with_feed(until, stamp.is_followed)
    }

    pub fn until_for_all(&self, partitions: &PartitionSet, is_followed: bool) -> Moment {
        let until =
            self.by_partition.as_deref().map_or(self.until, |all| least(all, Some(partitions)));
        self.with_feed(until, is_followed)
    }
}

#[cold]
fn least(by_partition: &[Moment], partitions: Option<&PartitionSet>) -> Moment {
    let Some(partitions) = partitions else { return Moment::NEVER };
    let needed = by_partition.iter().enumerate().filter(|(at, _)| partitions.contains(*at));
    needed.map(|(_, until)| *until).fold(Moment::NEVER, Moment::min)
}

impl Stamp<'_> {
    /// Whether no write that the node has heard of voids the answer.
    #[inline]
    pub fn is_current(self, epoch: u32) -> bool {
        self.epoch == epoch && !self.is_outdated
    }

    /// `None` unless it is current. Otherwise the moment from which a write that the node has not heard of
    /// might void it.
    #[inline]
    pub fn valid_until(self, trust: &Trust, epoch: u32) -> Option<Moment> {
        self.is_current(epoch).then(|| trust.until_for(self).max(self.began + trust.max_staleness))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_lasts_while_the_node_is_trusted_or_the_answer_is_young() {
        let max_staleness = Duration::from_nanos(10);
        let trust = |until| Trust {
            until: Moment(until),
            by_partition: None,
            feed_until: Moment(200),
            max_staleness,
        };
        let [first, second] = [0, 1].map(|partition| PartitionSet::from_iter([partition]));
        let (began, other_partitions) = (Moment(100), Some(&second));
        let stamp = Stamp {
            partition: 0,
            epoch: 1,
            began,
            other_partitions,
            is_outdated: false,
            is_followed: false,
        };
        assert_eq!(stamp.valid_until(&trust(50), 1), Some(Moment(110)));
        assert_eq!(stamp.valid_until(&trust(500), 1), Some(Moment(500)));
        assert_eq!(stamp.valid_until(&trust(500), 2), None);
        assert_eq!(Stamp { is_outdated: true, ..stamp }.valid_until(&trust(500), 1), None);
        let followed = Stamp { is_followed: true, ..stamp };
        assert_eq!(followed.valid_until(&trust(500), 1), Some(Moment(200)));

        let uneven =
            Trust { by_partition: Some(Arc::new(vec![Moment(500), Moment(50)])), ..trust(50) };
        assert_eq!(uneven.until_for(stamp), Moment(50));
        assert_eq!(
            uneven.until_for(Stamp { other_partitions: Some(&first), ..stamp }),
            Moment(500)
        );
    }
}
