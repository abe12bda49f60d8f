//! The settings that are off by default. In half of the runs, each node has a mix of its own.

use futures_util::{StreamExt, stream};
use mtc_runtime::{Builder, RegionStats};
use std::{sync::Arc, time::Duration};

use crate::{
    repository::{IDS, ROWS, Repository},
    run::{Node, Sim},
};

pub const STALE_MS: u64 = 3_000;

type Count = (&'static str, fn(&RegionStats) -> u64);

/// A run of many seeds has to move each of these.
pub const COUNTS: [Count; 8] = [
    ("refreshes", |stats| stats.refreshes),
    ("stale answers", |stats| stats.stale_answers),
    ("overdue loads", |stats| stats.loads_overdue),
    ("overflows", |stats| stats.l2_queue_overflows),
    ("queued loads", |stats| stats.loads_queued),
    ("filtered reads", |stats| stats.filtered),
    ("matched audits", |stats| stats.audits_matched),
    ("inconclusive audits", |stats| stats.audits_inconclusive),
];

impl Sim {
    pub fn with_features(&self, builder: Builder) -> Builder {
        if !self.features {
            return builder;
        }
        let span = |odds, millis| Duration::from_millis(if self.chance(odds) { millis } else { 0 });
        let sliding = self.chance(0.2);
        builder
            .ttl(Duration::from_millis([300, 1_500, 300_000][self.number(0..3) as usize]))
            .sliding_ttl(sliding)
            .refresh_ahead(if sliding { Duration::ZERO } else { span(0.6, 1_000) })
            .stale_if_error(span(0.7, STALE_MS))
            .load_deadline(span(0.5, 200))
            .max_loads([1, 99][self.number(0..2) as usize])
            .audit([0.0, 0.3, 1.0][self.number(0..3) as usize])
            .track_hot_keys(self.chance(0.5))
            .enabled(self.chance(0.95))
    }

    pub fn maybe_keep_filter(self: &Arc<Self>, node: &Node) {
        if !(self.features && self.chance(0.6)) {
            return;
        }
        let repository = Repository::new(self, None);
        tokio::spawn(node.dead.clone().run_until_cancelled_owned(node.cache.scope(async move {
            let existing = || {
                stream::once(repository.select(&IDS)).flat_map(|rows| {
                    let ids = rows.map(|rows| {
                        rows.iter().filter(|row| row.exists).map(|row| Ok(row.id)).collect()
                    });
                    stream::iter(ids.unwrap_or_else(|failure| vec![Err(failure)]))
                })
            };
            ROWS.keep_filter(100, Duration::from_secs(1), existing).await;
        })));
    }

    pub async fn survey(self: &Arc<Self>, reconciling: bool) {
        let repository = Repository::new(self, None);
        let find = |id| repository.find(id);
        if reconciling {
            ROWS.reconcile(IDS, 2, find, drop).await;
        } else {
            // Keys that are as hot as each other come in any order.
            let mut hot = ROWS.hot_keys(IDS.len());
            hot.sort_unstable();
            ROWS.warm(hot, 2, find, drop).await;
        }
    }

    pub fn add_counts(&self, node: &Node) {
        let mismatches: Count = ("mismatches", |stats| stats.audits_mismatched);
        let stats = node.cache.stats();
        *self.world().history.counts.entry("suspensions").or_default() += stats.replay_suspensions;
        *self.world().history.counts.entry("hits of trees").or_default() +=
            stats.region("tree").l2_hits;
        for (name, read) in COUNTS.into_iter().chain([mismatches]) {
            *self.world().history.counts.entry(name).or_default() +=
                stats.regions.values().map(read).sum::<u64>();
        }
    }
}
