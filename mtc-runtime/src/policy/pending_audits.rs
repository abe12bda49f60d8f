//! Entries that an audit found to differ from the database, until it is known whether a write explains it.

use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::SetOnce;

use crate::{
    local::{Dependencies, RegionState, Ticket},
    protocol::{Id, Moment},
    read::Reader,
};

/// True for a mismatch.
pub(crate) type Verdict = Arc<SetOnce<bool>>;

pub(crate) struct PendingAudits {
    reader: Arc<Reader>,
    differences: Mutex<BTreeMap<Id, Difference>>,
}

/// Stands until the node hears of a write that would have voided the audited entry.
pub(super) struct Watch {
    pub ticket: Arc<Ticket>,
    pub partition: u8,
    pub epoch: u32,
    pub dependencies: Option<Arc<Dependencies>>,
    /// Whether something other than a write may explain the difference.
    pub excused: bool,
}

struct Difference {
    region: Arc<RegionState>,
    watch: Watch,
    /// Every write that had committed before the audit has reached L2 by then.
    due: Moment,
    /// How many audits have found the difference.
    audits: u64,
    verdict: Verdict,
}

impl Drop for Difference {
    fn drop(&mut self) {
        let _ = self.verdict.set(false);
        let counters = &self.region.counters;
        let mismatch = self.verdict.get() == Some(&true);
        if mismatch { &counters.audits_mismatched } else { &counters.audits_inconclusive }
            .add(self.audits);
    }
}

impl PendingAudits {
    pub fn new(reader: &Arc<Reader>) -> Self {
        Self { reader: Arc::clone(reader), differences: Mutex::default() }
    }

    pub fn clear(&self) {
        self.differences.lock().clear();
    }

    fn is_unexplained(Difference { region, watch, .. }: &Difference) -> bool {
        watch.ticket.stands()
            && !watch.excused
            && watch.epoch == region.l1.epoch(watch.partition)
            && watch.dependencies.as_ref().is_none_or(|dependencies| dependencies.stand())
    }

    pub(super) fn add(&self, region: &Arc<RegionState>, id: Id, watch: Watch) -> Verdict {
        // A failed write is invalidated again after `settle`, and that waits for a replay run.
        let lag = self.reader.settings.settle
            + self.reader.settings.replay_interval
            + self.reader.settings.l2_timeout;
        let (region, due) = (Arc::clone(region), self.reader.runtime.now() + lag);
        let new = Difference { region, watch, due, audits: 1, verdict: Verdict::default() };
        let verdict = Arc::clone(&new.verdict);
        let mut differences = self.differences.lock();
        let fits = differences.len() < self.reader.settings.outbox_capacity;
        match differences.get_mut(&id) {
            _ if self.reader.runtime.is_closed() || !new.watch.ticket.stands() => {}
            // Its verdict and repair are for both, so a hot key cannot put them off.
            Some(known)
                if Self::is_unexplained(known)
                    || (known.watch.ticket.stands() && !Self::is_unexplained(&new)) =>
            {
                let mut new = new;
                known.audits += std::mem::take(&mut new.audits);
                return Arc::clone(&known.verdict);
            }
            Some(known) => *known = new,
            None if fits => drop(differences.insert(id, new)),
            None => {
                drop(differences);
                self.reader.writes.invalidate([(Arc::clone(&new.region), id)]);
            }
        }
        verdict
    }

    /// A difference that no write has explained, on a node that would have heard of one, is a mismatch.
    pub fn judge(&self) {
        let (now, trust, staleness) = (
            self.reader.runtime.now(),
            self.reader.local.trust(),
            self.reader.settings.max_staleness,
        );
        let heard = |Difference { region, watch, due, .. }: &Difference| {
            let has_followed_parts =
                watch.dependencies.as_ref().is_some_and(|it| it.are_followed());
            trust.holds_at(*due + staleness, region.is_followed || has_followed_parts)
        };
        let ripe = |(_, difference): &(&Id, &Difference)| {
            difference.due <= now && (heard(difference) || difference.due + 2 * staleness <= now)
        };
        let mut judged: Vec<_> = {
            let all = &mut *self.differences.lock();
            let ids: Vec<_> = all.iter().filter(ripe).map(|(id, _)| *id).collect();
            ids.iter().filter_map(|id| all.remove_entry(id)).collect()
        };
        // Only a write of the key itself is sure to have replaced the entry.
        judged.retain(|(_, difference)| difference.watch.ticket.stands());
        if judged.is_empty() {
            return;
        }
        let repairs: Vec<_> =
            judged.iter().map(|(id, difference)| (Arc::clone(&difference.region), *id)).collect();
        judged.retain(|(_, difference)| heard(difference) && Self::is_unexplained(difference));
        self.reader.writes.invalidate(repairs);
        if let Some((id, first)) = judged.first() {
            tracing::warn!(
                region = first.region.name,
                redis_key =
                    self.reader.shared.as_ref().map(|shared| shared.commands().entry_key(*id)),
                others = judged.len() - 1,
                "an entry differed from the database and has been invalidated; look for a write that \
                 bypasses the cache"
            );
        }
        for (_, difference) in judged {
            let _ = difference.verdict.set(true);
        }
    }
}
