//! Hands the counters to the `metrics` facade, once a second and at the end.
//!
//! It gives what has changed since the last time, so the caches of one process add up.

use metrics::{Label, Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use std::{collections::BTreeMap, time::Duration};

use super::{
    Health, RegionStats, Stats,
    histograms::{L2, LOAD, VALUE_SIZE},
};
use crate::settings::Role;

type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const MORE_COUNTERS: [Metric<RegionStats>; 2] = [
    ("mtc_l1_hits_total", "Reads that L1 answered.", |stats| stats.l1_hits),
    ("mtc_l1_evictions_total", "Entries that L1 dropped for want of room.", |stats| {
        stats.l1_evictions
    }),
];
const RESTARTS: [Metric<Stats>; 1] =
    [("mtc_task_restarts_total", "Background tasks that panicked.", |stats| stats.task_restarts)];
const REGION_GAUGES: [Metric<RegionStats>; 3] = [
    ("mtc_l1_bytes", "An estimate of the memory of the entries in L1.", |stats| stats.l1_bytes),
    ("mtc_l1_size", "The entries in L1.", |stats| stats.l1_size),
    ("mtc_outbox_depth", "Keys that wait for replay.", |stats| stats.outbox_depth),
];
const NODE_GAUGES: [Metric<Snapshot>; 4] = [
    ("mtc_l2_queue_depth", "Commands that wait for their turn with L2.", |now| {
        now.stats.l2_queue_depth
    }),
    ("mtc_l2_down", "Caches that cannot reach all of their L2.", |now| now.l2_down.into()),
    ("mtc_l1_untrusted", "Caches that may not be hearing of writes.", |now| now.untrusted.into()),
    ("mtc_feed_behind", "Caches whose feed is down or behind.", |now| now.feed_behind.into()),
];
const FEED_LAG: &str = "mtc_feed_lag_seconds";
const CONSISTENCY: &str = "mtc_consistency_ratio";

#[derive(Default)]
struct Snapshot {
    stats: Stats,
    l2_down: bool,
    untrusted: bool,
    feed_behind: bool,
}

struct Exporter<F: Fn() -> (Stats, Health)> {
    observe: F,
    last: Snapshot,
}

pub(super) fn label(name: &str, role: Role) -> String {
    if role == Role::Tag { format!("tag:{name}") } else { name.to_owned() }
}

pub(crate) async fn export(has_l2: bool, observe: impl Fn() -> (Stats, Health)) {
    describe();
    let mut exporter = Exporter { observe, last: Snapshot::default() };
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        // It keeps its last snapshot through a panic in a user's store, or it would count twice.
        let Ok((stats, health)) = exporter.try_observe() else { continue };
        let l2_down = has_l2 && !health.l2_up;
        health.feed.inspect(|feed| gauge!(FEED_LAG).set(feed.lag));
        let feed_behind = health.feed.is_some_and(|feed| feed.behind);
        exporter.publish(Snapshot { stats, l2_down, untrusted: !health.l1_trusted, feed_behind });
    }
}

impl<F: Fn() -> (Stats, Health)> Drop for Exporter<F> {
    /// A cache that has stopped holds nothing.
    fn drop(&mut self) {
        let Ok((mut stats, _)) = self.try_observe() else { return };
        for region in stats.regions.values_mut().chain(stats.tags.values_mut()) {
            (region.l1_size, region.l1_bytes, region.outbox_depth) = (0, 0, 0);
        }
        stats.l2_queue_depth = 0;
        self.publish(Snapshot { stats, ..Snapshot::default() });
    }
}

impl<F: Fn() -> (Stats, Health)> Exporter<F> {
    fn try_observe(&self) -> std::thread::Result<(Stats, Health)> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(&self.observe))
    }

    fn publish(&mut self, now: Snapshot) {
        let last = std::mem::replace(&mut self.last, now);
        let now = &self.last;
        count(Stats::COUNTERS, &last.stats, &now.stats, &[]);
        count(&RESTARTS, &last.stats, &now.stats, &[]);
        adjust(&NODE_GAUGES, &last, now, &[]);
        publish_regions(Role::Shared, &last.stats.regions, &now.stats.regions);
        publish_regions(Role::Tag, &last.stats.tags, &now.stats.tags);
    }
}

fn publish_regions(
    role: Role,
    last: &BTreeMap<&'static str, RegionStats>,
    now: &BTreeMap<&'static str, RegionStats>,
) {
    let unused = RegionStats::default();
    for (name, now) in now {
        let labels = [Label::new("region", label(name, role))];
        let last = last.get(name);
        if last == Some(now) {
            continue;
        }
        let last = last.unwrap_or(&unused);
        count(RegionStats::COUNTERS, last, now, &labels);
        count(&MORE_COUNTERS, last, now, &labels);
        adjust(&REGION_GAUGES, last, now, &labels);
        if let Some(consistency) = now.consistency() {
            gauge!(CONSISTENCY, labels.iter()).set(consistency);
        }
    }
}

fn count<T>(metrics: &[Metric<T>], last: &T, now: &T, labels: &[Label]) {
    for (name, _, read) in metrics {
        counter!(*name, labels.iter()).increment(read(now).saturating_sub(read(last)));
    }
}

#[expect(clippy::cast_precision_loss, reason = "these are counts of things in memory")]
fn adjust<T>(metrics: &[Metric<T>], last: &T, now: &T, labels: &[Label]) {
    for (name, _, read) in metrics {
        gauge!(*name, labels.iter()).increment(read(now) as f64 - read(last) as f64);
    }
}

fn describe() {
    fn texts<T>(metrics: &[Metric<T>]) -> impl Iterator<Item = (&'static str, &'static str)> {
        metrics.iter().map(|(name, text, _)| (*name, text.trim()))
    }
    let counters =
        texts(Stats::COUNTERS).chain(texts(&RESTARTS)).chain(texts(RegionStats::COUNTERS));
    for (name, text) in counters.chain(texts(&MORE_COUNTERS)) {
        describe_counter!(name, text);
    }
    for (name, text) in texts(&REGION_GAUGES).chain(texts(&NODE_GAUGES)) {
        describe_gauge!(name, text);
    }
    describe_gauge!(CONSISTENCY, "The share of conclusive audits that found the entry right.");
    describe_gauge!(FEED_LAG, Unit::Seconds, "Every older commit has reached this node.");
    describe_histogram!(LOAD, Unit::Seconds, "How long a read's body ran.");
    describe_histogram!(L2, Unit::Seconds, "How long a round trip to L2 took.");
    describe_histogram!(VALUE_SIZE, Unit::Bytes, "How large a value was, as encoded for L2.");
}
