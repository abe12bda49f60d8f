//! `audit` and `reconcile`: the body runs for a key that the cache has answered, to compare the two.

use parking_lot::Mutex;
use std::sync::Arc;

use super::{PendingAudits, Verdict, pending_audits::Watch};
use crate::{
    local::Ticket,
    read::{Fetch, Hit, LoadOutcome, MODE, Mode, Next, Policy, Source},
};

tokio::task_local! {
    static RECONCILIATION: Arc<Mutex<Verdicts>>;
}

/// What the audits of one key in a reconciliation came to.
#[derive(Default)]
pub(crate) struct Verdicts {
    pub compared: bool,
    pub awaited: Vec<Verdict>,
}

/// Runs `read` with each of its answers audited.
pub(crate) async fn reconcile(read: impl Future) -> Verdicts {
    let verdicts = Arc::<Mutex<Verdicts>>::default();
    RECONCILIATION
        .scope(Arc::clone(&verdicts), MODE.scope(Mode::verifying(), async { drop(read.await) }))
        .await;
    std::mem::take(&mut verdicts.lock())
}

pub(super) struct Audit {
    pending: Arc<PendingAudits>,
    /// Taken before either tier is asked, so that they hear of every write which an answer may lack.
    /// Each is with its partition's epoch.
    tickets: Vec<(Arc<Ticket>, u32)>,
    /// By place: what is known of the answer that is audited.
    hits: Vec<Option<AuditedHit>>,
}

struct AuditedHit {
    version: Option<i64>,
    /// Whether every replica has had time to catch up with it.
    settled: bool,
    watch: Watch,
}

impl Audit {
    pub fn new(fetch: &Fetch, pending: &Arc<PendingAudits>) -> Self {
        let l1 = &fetch.region.l1;
        let ticket = |id| (l1.observer_ticket(id), l1.epoch(l1.partitions().byte_of(id)));
        let tickets = fetch.ids().map(ticket).collect();
        Self { pending: Arc::clone(pending), tickets, hits: fetch.ids().map(|_| None).collect() }
    }
}

impl Policy for Audit {
    fn on_hit(&mut self, fetch: &Fetch, place: usize, hit: &Hit) -> Next {
        // The key is being refreshed.
        if fetch.fallback(place).is_some() {
            return Next::Serve;
        }
        let settled = match &hit.source {
            // A write that this node keeps in L1 has committed within `settle` of its beginning.
            Source::L1 { now, .. } => hit.stamp.began + 2 * fetch.reader.settings.settle <= *now,
            Source::L2(hit) => hit.reply.record.settles_at <= hit.reply.now,
        };
        let ((ticket, epoch), dependencies) =
            (self.tickets[place].clone(), hit.dependencies.cloned());
        let watch =
            Watch { ticket, partition: hit.stamp.partition, epoch, dependencies, excused: false };
        self.hits[place] = Some(AuditedHit { version: hit.version, settled, watch });
        Next::Check
    }

    /// The caller gets the cached answer either way: the body's may be from a replica that is behind.
    fn after_load(&mut self, fetch: &mut Fetch, place: usize, outcome: &LoadOutcome) {
        let (&LoadOutcome::Loaded { row, version }, Some(hit), Some(cached)) =
            (outcome, self.hits[place].take(), fetch.fallback(place))
        else {
            return;
        };
        let mut verdict = None;
        if fetch.rows.equal(cached, row) == Some(true) {
            fetch.region.counters.audits_matched.bump();
        } else {
            // A row at its tombstone's version is from before the delete.
            let behind = version < hit.version
                || (!cached.has_value() && version.is_some() && version == hit.version);
            // A value with a NaN differs even from itself.
            let excused = (behind && !hit.settled) || fetch.rows.equal(row, row) != Some(true);
            verdict = Some(self.pending.add(
                &fetch.region,
                fetch.id(place),
                Watch { excused, ..hit.watch },
            ));
        }
        let _ = RECONCILIATION.try_with(|verdicts| {
            let mut verdicts = verdicts.lock();
            verdicts.compared = true;
            verdicts.awaited.extend(verdict);
        });
        fetch.take_fallback(place);
    }
}
