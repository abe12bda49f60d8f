//! The read path. [`from_l1`] answers most reads. For the keys that it cannot, a [`Fetch`] takes three steps:
//!
//! 1. [`look_up`]: share another call's flight ([`join`]), or lead one and ask L2 ([`lookup`]).
//! 2. [`load()`]: run the body, for the keys that are left.
//! 3. [`store()`]: put what the body found into L2 and L1, and give it to those who wait.
//!
//! A read of one key is a batch of one. Refresh, audits and the like are each a [`Policy`], outside this
//! module. It knows no key or value type: those stay behind [`RowType`].
//!
//! A read in another's body reports what it has used ([`nesting`]), and that becomes the other's dependencies.

mod body;
mod cycles;
mod fetch;
mod flights;
mod found;
mod inputs;
mod inspect;
mod join;
mod l1;
mod liveness;
pub(crate) mod load;
pub(crate) mod lookup;
mod mode;
mod nesting;
mod options;
mod policy;
mod round;
mod session;
mod store;
mod validate;
mod waiter;

use std::sync::Arc;

pub use body::WriteBody;
pub(crate) use body::note_uncacheable_read;
pub(crate) use fetch::{Fetch, Places, RowType};
pub(crate) use flights::Flights;
pub(crate) use inspect::inspect;
pub use inspect::{DependencyKind, EntryDependency, EntryState, Inspection, TierEntry};
pub(crate) use l1::{Found, Route, from_l1, route};
pub(crate) use load::load;
pub(crate) use mode::{MODE, Mode, Treatment};
pub use mode::{bypass, bypass_blocking};
pub use options::{Options, Tagging};
pub(crate) use policy::{Hit, L2Hit, LoadOutcome, Next, Policy, Source};
pub(crate) use store::{Loaded, loaded, store, too_deep};
pub(crate) use waiter::Waiter;

use self::{body::Body, liveness::LeaderLiveness};
use crate::{
    codec::AnyCodec,
    local::{CacheRef, LocalCache, RegionState},
    runtime::Runtime,
    settings::Settings,
    shared::SharedCache,
    write::WriteQueue,
};

/// The parts that a read uses.
pub(crate) struct Reader {
    pub runtime: Arc<Runtime>,
    pub local: Arc<LocalCache>,
    /// The two above, for entries of other caches to refer to.
    pub cache: CacheRef,
    pub shared: Option<Arc<SharedCache>>,
    pub writes: Arc<WriteQueue>,
    pub flights: Arc<Flights>,
    pub codec: Arc<AnyCodec>,
    pub settings: Settings,
}

impl Reader {
    /// Whether a hit is among those that go on to the body as well.
    pub fn samples(&self, region: &RegionState) -> bool {
        let fraction = region.settings.audit;
        fraction > 0.0 && self.runtime.random().picks(region.draws.bump(), fraction)
    }
}

/// Leaves each key answered or ready for the body. False if the call's tags cannot be cached.
pub(crate) async fn look_up(fetch: &mut Fetch, options: &Options) -> bool {
    if !begin(fetch, options) {
        return false;
    }
    policy::wait_for(fetch, |policy, fetch| policy.before_lookup(fetch)).await;
    loop {
        join::join_or_lead(fetch).await;
        let Some(liveness) = fetch.liveness() else { break };
        l1::recheck(fetch);
        if LeaderLiveness::watch(Some(&liveness), lookup::ask_l2(fetch)).await
            == lookup::Outcome::Done
        {
            break;
        }
        fetch.stop_leading();
    }
    policy::wait_for(fetch, |policy, fetch| policy.before_load(fetch)).await;
    fetch.load_began = fetch.now();
    true
}

/// The part of [`look_up`] that never waits. It does its work once, and gives the same outcome again.
pub(crate) fn begin(fetch: &mut Fetch, options: &Options) -> bool {
    if fetch.cacheable.is_none() && fetch.take_options(options) {
        l1::offer_hits(fetch);
        l1::trace_causes(fetch);
    }
    fetch.cacheable == Some(true)
}
