//! Running the body for a key that the cache has answered, to compare the two.

use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

use super::{Fetch, Stage};
use crate::{
    context,
    l1::{Row, Stripes, Ticket},
    node::{Verdicts, Watch},
    protocol::Id,
};

/// Begun before either tier is asked, so that it hears of every write which the answer may lack.
pub(super) struct Audit {
    ticket: Arc<Ticket>,
    era: u64,
    reconciliation: Option<Arc<Mutex<Verdicts>>>,
    cached: Option<Cached>,
    /// Held while it runs in the background.
    pub room: Option<OwnedSemaphorePermit>,
}

/// What is known of the answer that is audited.
pub(super) struct Cached {
    pub version: Option<i64>,
    /// With how many writes of tags the node had heard of before it was loaded.
    pub tags: Option<(Stripes, u64)>,
    /// Whether every replica has had time to catch up with it.
    pub settled: bool,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    pub(super) fn begin_audit(&self, id: Id) -> Option<Box<Audit>> {
        self.region.equal?;
        let (local, reconciliation) = (&self.state.local, context::reconciliation());
        let (era, ticket) = (local.era(), local.audit_ticket(id));
        Some(Box::new(Audit { ticket, era, reconciliation, cached: None, room: None }))
    }

    pub(super) fn is_reconciling(&self) -> bool {
        let audit = self.wanted.first().and_then(|wanted| wanted.audit.as_ref());
        audit.is_some_and(|audit| audit.reconciliation.is_some())
    }

    /// A tier has just answered the key. If that is to be audited, it waits for the body.
    pub(super) fn audit_answer(&mut self, place: usize, cached: Cached) {
        let wanted = &mut self.wanted[place];
        if let (Some(audit), Stage::Answered(row)) = (&mut wanted.audit, &wanted.stage) {
            (audit.cached, wanted.spare) = (Some(cached), Some(Arc::clone(row)));
            wanted.stage = Stage::Aside;
        }
    }

    /// The caller gets the cached answer either way: the body's may be from a replica that is behind.
    pub(super) fn conclude_audit(&mut self, place: usize, value: Option<&V>, version: Option<i64>) {
        let wanted = &mut self.wanted[place];
        let audit = wanted.audit.take().filter(|_| matches!(wanted.stage, Stage::Aside));
        let row = wanted.spare.as_ref().and_then(|row| row.downcast_ref::<Row<K, V>>());
        let (Some(audit), Some(row), Some(equal)) = (audit, row, self.region.equal) else { return };
        let Audit { ticket, era, reconciliation, cached: Some(cached), .. } = *audit else {
            return;
        };
        let same = match (&row.value, value) {
            (Some(cached), Some(loaded)) => equal(cached, loaded),
            (cached, loaded) => cached.is_none() && loaded.is_none(),
        };
        // A row at its tombstone's version is from before the delete.
        let behind = version < cached.version
            || (row.value.is_none() && version.is_some() && version == cached.version);
        let (counters, mut verdict) = (&self.state.counters, None);
        if same {
            counters.audits_matched.bump();
        } else {
            // A value with a NaN differs even from itself.
            let excused =
                (behind && !cached.settled) || value.is_some_and(|value| !equal(value, value));
            let watch = Watch { ticket, era, tags: cached.tags, excused };
            verdict = Some(self.node.suspect(&self.state, wanted.id, watch));
        }
        if let Some(verdicts) = reconciliation {
            let mut verdicts = verdicts.lock();
            verdicts.compared = true;
            verdicts.awaited.extend(verdict);
        }
        self.take_spare(place);
    }
}
