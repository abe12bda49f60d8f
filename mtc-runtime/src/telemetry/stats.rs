//! Counters, and their snapshots.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use thread_local::ThreadLocal;

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn bump(&self) {
        self.add(1);
    }

    /// Gives the count from before.
    #[inline]
    pub fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Relaxed)
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A counter for the hit path, where threads must not write to the same memory.
#[derive(Default)]
pub(crate) struct ThreadCounter(ThreadLocal<CacheLine>);

#[derive(Default)]
#[repr(align(128))]
struct CacheLine(AtomicU64);

impl ThreadCounter {
    /// Gives this thread's count.
    #[inline]
    pub fn bump(&self) -> u64 {
        let own = &self.0.get_or_default().0;
        let count = own.load(Relaxed) + 1;
        own.store(count, Relaxed);
        count
    }

    pub fn get(&self) -> u64 {
        self.0.iter().map(|count| count.0.load(Relaxed)).sum()
    }
}

/// Declares a snapshot, and the live counters behind its first group of fields.
macro_rules! snapshot {
    (
        $(#[$meta:meta])*
        $Snapshot:ident of $Counters:ident { $($(#[doc = $doc:literal])* $counter:ident,)* }
        and { $($(#[$other_doc:meta])* $other:ident: $type:ty,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $Snapshot {
            $($(#[doc = $doc])* pub $counter: u64,)*
            $($(#[$other_doc])* pub $other: $type,)*
        }

        #[cfg(feature = "metrics")]
        impl $Snapshot {
            /// Each counter's metric name and description, and the way to its value.
            pub(crate) const COUNTERS: &[(&str, &str, fn(&Self) -> u64)] = &[$((
                concat!("mtc_", stringify!($counter), "_total"),
                concat!($($doc),*),
                |snapshot| snapshot.$counter,
            ),)*];
        }

        #[derive(Default)]
        pub(crate) struct $Counters {
            $(pub $counter: Counter,)*
        }

        impl $Counters {
            pub fn snapshot(&self) -> $Snapshot {
                $Snapshot { $($counter: self.$counter.get(),)* ..$Snapshot::default() }
            }
        }
    };
}

snapshot! {
    /// What one cache has done since it started. From [`Cache::stats`](crate::Cache::stats).
    Stats of NodeCounters {
        /// Writes that other nodes announced.
        messages_received,
        /// Payloads on the channel that could not be read.
        messages_malformed,
        /// Times that L1, or its part for one shard, was emptied because messages may have been lost.
        resyncs,
        /// Times that a server of L2 was taken to be down.
        breaker_openings,
        /// Failovers in which this node could vouch for the new primary's entries, and so kept them.
        handovers,
        /// Times that the replayer found work.
        replay_runs,
        /// Writes that it took up.
        replay_fetched,
        /// Rows of an unknown format, which it left for a newer build.
        replay_skipped,
        /// Writes that reached L2 on replay.
        replay_applied,
        /// Writes whose replay failed and will be tried again.
        replay_failed,
        /// Regions and kinds of tag, or their parts in a Cluster, that were suspended for a long replay.
        replay_suspensions,
        /// Invalidations that this node made for a writer that had died or stalled.
        intents_taken_over,
        /// Times that L2 had lost its intents, so that this node cleared its regions.
        intent_losses,
        /// Keys and tags that this node invalidated for its feed.
        feed_invalidations,
        /// Regions and kinds of tag that it cleared for its feed.
        feed_clears,
        /// Times that it lost the database's log, or could not open it.
        feed_failures,
    }
    and {
        /// Background tasks that panicked and were started again.
        task_restarts: u64,
        /// The commands that wait in this node for their turn with L2 now.
        l2_queue_depth: u64,
        /// Each region that an attribute names or that has been used, by name.
        regions: BTreeMap<&'static str, RegionStats>,
        /// Each kind of tag, likewise. Only the counters of writes move.
        tags: BTreeMap<&'static str, RegionStats>,
    }
}

snapshot! {
    /// What one cache has done for one region since it started.
    RegionStats of RegionCounters {
        /// Reads that L1 could not answer.
        l1_misses,
        /// Answers put into L1.
        l1_fills_applied,
        /// Answers kept out of L1 because a write overtook them or L2 refused them.
        l1_fills_skipped,
        /// Writes, from any node, that voided an entry or a call in flight here.
        l1_invalidations_applied,
        /// Writes that found nothing here to void.
        l1_invalidations_skipped,
        /// Lookups that L2 answered.
        l2_hits,
        /// Lookups that L2 had no usable answer for.
        l2_misses,
        /// Lookups that failed, or that were not tried because L2 was down.
        l2_read_failures,
        /// Lookups that were not tried because the queue for L2 was full.
        l2_queue_overflows,
        /// Loads that L2 stored.
        l2_stores_accepted,
        /// Loads that L2 refused: a write came first, or their version was too low.
        l2_stores_rejected,
        /// Loads that could not be sent to L2.
        l2_stores_failed,
        /// Writes that L2 took as they were.
        l2_writes_accepted,
        /// Writes that lost to the entry, or that contradicted it and left a fence.
        l2_writes_rejected,
        /// Writes that could not reach L2.
        l2_writes_failed,
        /// Writes that ran their bodies although L2 had not confirmed their intents.
        unprotected_writes,
        /// Loads that found a value.
        loads_value,
        /// Loads that found nothing.
        loads_none,
        /// Loads that returned an error.
        loads_error,
        /// Loads that were dropped, or no longer waited for, at `load_deadline`.
        loads_overdue,
        /// Loads that had to wait for `max_loads`.
        loads_queued,
        /// Loads that started beyond `max_loads`, because none had for `load_wait`.
        loads_over_limit,
        /// Loads of a value that had not expired yet, for `refresh_ahead`.
        refreshes,
        /// Expired values that were served, for `stale_if_error`.
        stale_answers,
        /// Reads that the existence filter answered.
        filtered,
        /// Times that the existence filter was built.
        filter_builds,
        /// Times that its keys gave an error.
        filter_failures,
        /// Audits that found the entry equal to the database's row.
        audits_matched,
        /// Audits that found it different, with no write to explain that.
        audits_mismatched,
        /// Audits that found it different while a write may have been on its way.
        audits_inconclusive,
        /// Reads that shared another call's answer.
        coalesced,
        /// Reads that skipped the cache: for `when` or `enabled`, in a transaction or a write, or in a body
        /// that is loading the same key.
        bypassed,
        /// Loads that were kept out of L2, because it could not follow one of the reads in their bodies.
        unshared_loads,
        /// Those of them that had too many dependencies.
        dependency_overflows,
        /// Values that were too large or too deep for L2, or did not survive the codec.
        unstorable_values,
        /// Calls whose key or tag did not survive serialization.
        unstorable_keys,
        /// Clears that a write caused by failing before its key was known.
        keyless_failures,
        /// `transactional` writes that ran outside a `transaction` scope.
        unscoped_writes,
        /// Batches whose rows did not match the keys that they were asked for.
        mismatched_batches,
        /// Writes saved for replay.
        outbox_saves_ok,
        /// Writes that the outbox could not take, so that the region is cleared instead.
        outbox_saves_failed,
    }
    and {
        /// Reads that L1 answered.
        l1_hits: u64,
        /// Keys that this node has yet to replay; a pending clear counts as one.
        outbox_depth: u64,
        /// The entries in L1 now.
        l1_size: u64,
        /// An estimate of their memory, as [`l1_total_bytes`](crate::Builder::l1_total_bytes) counts it.
        l1_bytes: u64,
        /// Entries that L1 dropped for want of room.
        l1_evictions: u64,
        /// The time that all finished loads took.
        load_time: Duration,
    }
}

impl Stats {
    /// One region's counters; all zero if it has not been used.
    #[must_use]
    pub fn region(&self, name: &str) -> RegionStats {
        self.regions.get(name).cloned().unwrap_or_default()
    }
}

impl RegionStats {
    /// All finished loads.
    #[must_use]
    pub fn loads(&self) -> u64 {
        self.loads_value + self.loads_none + self.loads_error
    }

    /// The share of conclusive audits that found the entry right. `None` before the first.
    #[must_use]
    #[expect(clippy::cast_precision_loss, reason = "a share needs no more than 52 bits")]
    pub fn consistency(&self) -> Option<f64> {
        let audits = self.audits_matched + self.audits_mismatched;
        (audits > 0).then(|| self.audits_matched as f64 / audits as f64)
    }
}
