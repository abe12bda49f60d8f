//! The bound on one region's loads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::clock::Moment;

pub(crate) struct LoadLimit {
    permits: Arc<Semaphore>,
    last_start: AtomicU64,
}

impl LoadLimit {
    pub fn new(loads: u32) -> Self {
        let permits = Semaphore::new(Semaphore::MAX_PERMITS.min(loads as usize));
        Self { permits: Arc::new(permits), last_start: AtomicU64::new(0) }
    }

    pub fn try_enter(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.permits).try_acquire_owned().ok()
    }

    /// First come, first served.
    pub async fn enter(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.permits).acquire_owned().await.ok()
    }

    pub fn note_start(&self, now: Moment) {
        self.last_start.fetch_max(now.0, Relaxed);
    }

    /// When a call that has waited `since` then may take the running loads to be stuck.
    pub fn stuck_at(&self, since: Moment, patience: Duration) -> Moment {
        since.max(Moment(self.last_start.load(Relaxed))) + patience
    }

    /// True for one of the calls that find them stuck.
    pub fn take_exception(&self, now: Moment, patience: Duration) -> bool {
        let start = |last| (Moment(last) + patience <= now).then_some(now.0);
        self.last_start.fetch_update(Relaxed, Relaxed, start).is_ok()
    }
}
