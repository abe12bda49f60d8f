//! Counters, spans, and with the `metrics` feature, metrics. None names more than the region.

mod health;
mod stats;

#[cfg(feature = "metrics")]
mod export;
#[cfg_attr(not(feature = "metrics"), path = "no_histograms.rs")]
mod histograms;

#[cfg(feature = "metrics")]
pub(crate) use export::export;
pub(crate) use histograms::Histograms;

use tracing::{Span, field::Empty};

pub use health::{FeedHealth, FeedRole, Health};
pub(crate) use stats::{Counter, NodeCounters, RegionCounters, ThreadCounter};
pub use stats::{RegionStats, Stats};

/// What answered a read. Of a batch's tiers, the last in this order counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    L1,
    #[cfg(feature = "bloom")]
    Filter,
    L2,
    /// Another call's flight.
    Shared,
    Load,
    Stale,
}

/// A read's span, which gets its tier at its end.
pub(crate) struct Trace {
    pub span: Span,
    tier: Option<Tier>,
}

impl Default for Trace {
    fn default() -> Self {
        Self { span: Span::none(), tier: None }
    }
}

impl Trace {
    pub fn begin(&mut self, region: &'static str) -> &mut Self {
        self.span = tracing::debug_span!(
            "mtc.read",
            region,
            tier = Empty,
            dependency = Empty,
            dependency_id = Empty
        );
        self
    }

    /// `name` is that of the dependency's region or kind of tag, if the node knows it.
    pub fn missed_for(&self, name: Option<&str>, id: &str) {
        self.span.record("dependency", name).record("dependency_id", id);
    }

    pub fn answered_by(&mut self, tier: Tier) {
        self.tier = self.tier.max(Some(tier));
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let name = self.tier.map(|tier| match tier {
            Tier::L1 => "l1",
            #[cfg(feature = "bloom")]
            Tier::Filter => "filter",
            Tier::L2 => "l2",
            Tier::Shared => "shared",
            Tier::Load => "load",
            Tier::Stale => "stale",
        });
        self.span.record("tier", name);
    }
}
