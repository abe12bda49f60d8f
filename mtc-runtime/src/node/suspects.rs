//! Entries that an audit found to differ from the database, until it is known whether a write explains it.

use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::SetOnce;

use super::{Intent, Node, RegionState};
use crate::{
    clock::Moment,
    l1::{Stripes, Ticket},
    protocol::Id,
};

/// True for a mismatch.
pub(crate) type Verdict = Arc<SetOnce<bool>>;

/// What the audits of one key in a reconciliation came to.
#[derive(Default)]
pub(crate) struct Verdicts {
    pub compared: bool,
    pub awaited: Vec<Verdict>,
}

#[derive(Default)]
pub(crate) struct Suspects(Mutex<BTreeMap<Id, Suspect>>);

/// Stands until the node hears of a write that would have voided the audited entry.
pub(crate) struct Watch {
    pub ticket: Arc<Ticket>,
    pub era: u64,
    /// With how many writes of tags the node had heard of before the entry was loaded.
    pub tags: Option<(Stripes, u64)>,
    /// Whether something other than a write may explain the difference.
    pub excused: bool,
}

struct Suspect {
    region: Arc<RegionState>,
    watch: Watch,
    /// Every write that had committed before the audit has reached L2 by then.
    due: Moment,
    /// How many audits have found the difference.
    audits: u64,
    verdict: Verdict,
}

impl Drop for Suspect {
    fn drop(&mut self) {
        let _ = self.verdict.set(false);
        let counters = &self.region.counters;
        let mismatch = self.verdict.get() == Some(&true);
        if mismatch { &counters.audits_mismatched } else { &counters.audits_inconclusive }
            .add(self.audits);
    }
}

impl Suspects {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Node {
    fn is_unexplained(&self, Suspect { region, watch, .. }: &Suspect) -> bool {
        watch.ticket.stands()
            && !watch.excused
            && watch.era == region.local.era()
            && watch
                .tags
                .as_ref()
                .is_none_or(|(tags, since)| self.tags.untouched(Some(tags), *since))
    }

    pub fn suspect(self: &Arc<Self>, region: &Arc<RegionState>, id: Id, watch: Watch) -> Verdict {
        // A write that fails may commit for `settle`, and its second invalidation waits for a replay run.
        let lag = self.settings.settle + self.settings.replay_interval + self.settings.l2_timeout;
        let (region, due) = (Arc::clone(region), self.now() + lag);
        let new = Suspect { region, watch, due, audits: 1, verdict: Verdict::default() };
        let verdict = Arc::clone(&new.verdict);
        let mut suspects = self.suspects.0.lock();
        let fits = suspects.len() < self.settings.outbox_capacity;
        match suspects.get_mut(&id) {
            _ if self.is_closed() || !new.watch.ticket.stands() => {}
            // Its verdict and repair are for both, so a hot key cannot put them off.
            Some(known)
                if self.is_unexplained(known)
                    || (known.watch.ticket.stands() && !self.is_unexplained(&new)) =>
            {
                let mut new = new;
                known.audits += std::mem::take(&mut new.audits);
                return Arc::clone(&known.verdict);
            }

            Some(known) => *known = new,
            None if fits => drop(suspects.insert(id, new)),
            None => {
                drop(suspects);
                self.submit_unawaited(vec![self.repair(id, &new)]);
            }
        }
        verdict
    }

    /// A difference that no write has explained, on a node that would have heard of one, is a mismatch.
    pub fn judge_suspects(self: &Arc<Self>) {
        let (now, trust, staleness) = (self.now(), self.trust(), self.settings.max_staleness);
        let heard = |suspect: &Suspect| trust.holds_at(suspect.due + staleness);
        let ripe = |_: &Id, suspect: &mut Suspect| {
            suspect.due <= now && (heard(suspect) || suspect.due + 2 * staleness <= now)
        };
        let mut judged: Vec<_> = self.suspects.0.lock().extract_if(.., ripe).collect();
        // Only a write of the key itself is sure to have replaced the entry.
        judged.retain(|(_, suspect)| suspect.watch.ticket.stands());
        if judged.is_empty() {
            return;
        }
        let repairs = judged.iter().map(|(id, suspect)| self.repair(*id, suspect)).collect();
        judged.retain(|(_, suspect)| heard(suspect) && self.is_unexplained(suspect));
        self.submit_unawaited(repairs);
        if let Some((id, first)) = judged.first() {
            tracing::warn!(
                region = first.region.name,
                redis_key = self.link.as_ref().map(|link| link.entry_key(*id)),
                others = judged.len() - 1,
                "an entry differed from the database and has been invalidated; look for a write that \
                 bypasses the cache"
            );
        }
        for (_, suspect) in judged {
            let _ = suspect.verdict.set(true);
        }
    }

    fn repair(&self, id: Id, Suspect { region, .. }: &Suspect) -> Intent {
        Intent::invalidation(Arc::clone(region), region.target(id), self.writes.token())
    }
}
