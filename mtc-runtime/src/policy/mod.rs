//! What a region can do beyond plain reads. Each policy is a file that implements [`Policy`], and takes
//! part only in the calls that [`Policies::for_call`] gives it to.

mod audit;
mod backoff;
#[cfg(feature = "bloom")]
mod filter;
mod load_limit;
mod pending_audits;
mod refresh;
mod sliding;
mod stale;

use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use audit::{Verdicts, reconcile};
#[cfg(feature = "bloom")]
pub(crate) use filter::Filter;
pub(crate) use pending_audits::{PendingAudits, Verdict};
pub(crate) use stale::STALE;
pub use stale::detect_stale;

use self::{
    audit::Audit,
    backoff::{Backoff, Turns},
    load_limit::LoadLimit,
    refresh::Refresh,
    sliding::SlidingExpiry,
    stale::StaleAnswers,
};
use crate::{
    protocol::Moment,
    read::{Fetch, Policy},
    settings::RegionSettings,
};

/// No caller slows down for an audit in the background, so those need a bound of their own.
const BACKGROUND_AUDITS: usize = 8;

/// What one region's policies keep between calls.
pub(crate) struct Policies {
    audits: Arc<PendingAudits>,
    background_audits: Arc<Semaphore>,
    backoff: Arc<Backoff>,
    limit: Option<Arc<LoadLimit>>,
    #[cfg(feature = "bloom")]
    filters: std::sync::OnceLock<Arc<filter::Filters>>,
}

impl Policies {
    pub fn new(settings: &RegionSettings, audits: &Arc<PendingAudits>) -> Self {
        Self {
            audits: Arc::clone(audits),
            background_audits: Arc::new(Semaphore::new(BACKGROUND_AUDITS)),
            backoff: Arc::default(),
            limit: settings.max_loads.map(|loads| Arc::new(LoadLimit::new(loads))),
            #[cfg(feature = "bloom")]
            filters: std::sync::OnceLock::new(),
        }
    }

    /// For a fetch that has all its keys. With `audited`, its hits are checked against the body.
    pub fn for_call(&self, fetch: &Fetch, audited: bool) -> Vec<Box<dyn Policy>> {
        let (settings, mut policies) = (&fetch.region.settings, Vec::<Box<dyn Policy>>::new());
        if fetch.bypasses() {
            return policies;
        }
        if settings.sliding_ttl {
            policies.push(Box::new(SlidingExpiry::new(fetch)));
        }
        if !settings.refresh_ahead.is_zero() && !fetch.verifies {
            policies.push(Box::new(Refresh(Turns::new(&self.backoff))));
        }
        if audited {
            policies.push(Box::new(Audit::new(fetch, &self.audits)));
        }
        if !settings.stale_if_error.is_zero() {
            policies.push(Box::new(StaleAnswers(Turns::new(&self.backoff))));
        }
        #[cfg(feature = "bloom")]
        if let Some(filters) = self.filters.get() {
            policies.push(Box::new(Arc::clone(filters)));
        }
        if let Some(limit) = &self.limit {
            policies.push(Box::new(Arc::clone(limit)));
        }
        policies
    }

    /// `None` if too many run already.
    pub fn room_for_background_audit(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.background_audits).try_acquire_owned().ok()
    }

    /// Begins an existence filter, which hears of the region's writes from now on.
    #[cfg(feature = "bloom")]
    pub fn begin_filter(
        &self,
        region: &crate::local::RegionState,
        expected_keys: u32,
    ) -> Arc<Filter> {
        let filters = self.filters.get_or_init(Arc::default);
        region.l1.watch(Arc::clone(filters) as _);
        filters.begin(expected_keys)
    }

    pub fn tidy(&self, now: Moment) {
        self.backoff.tidy(now);
    }
}
