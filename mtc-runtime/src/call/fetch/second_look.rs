//! What L1 may still have for a key that was no plain hit.

use std::sync::Arc;

use super::{Fetch, Stage, audit::Cached};
use crate::{
    call::hit::is_valid,
    clock::Moment,
    l1::{Facts, Row, SharedRow},
    node::Outcome,
    telemetry::Tier,
};

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    /// Lends the key's entry, with when it ends for this node, if no write has voided it.
    pub(super) fn in_l1<T>(
        &self,
        place: usize,
        visit: impl FnOnce(&Facts, &Row<K, V>, Moment) -> Option<T>,
    ) -> Option<T> {
        let (wanted, trust) = (&self.wanted[place], self.node.trust());
        self.state.local.shelf.as_ref()?.peek(wanted.slot, |facts, row: &Row<K, V>| {
            (row.key == wanted.key && is_valid(&self.node, &self.state, facts, &self.options))
                .then(|| visit(facts, row, facts.expires().min(trust.ends(facts.began))))?
        })
    }

    /// [`in_l1`](Self::in_l1), with a copy of the row, for an entry that has not ended.
    fn alive_in_l1<T>(
        &self,
        place: usize,
        read: impl FnOnce(&Facts, Moment) -> T,
    ) -> Option<(SharedRow, T)> {
        self.in_l1(place, |facts, row, ends| {
            let now = self.node.now();
            (now < ends && self.state.local.stays_awake(facts, || now))
                .then(|| (Arc::new(row.clone()) as SharedRow, read(facts, now)))
        })
    }

    /// Finds the entries that are due for a refresh or an audit.
    pub(super) fn look_ahead(&mut self) {
        let refreshes = !self.state.settings.refresh_ahead.is_zero();
        for place in 0..self.wanted.len() {
            let audited = self.wanted[place].audit.is_some();
            let read = |facts: &Facts, now| {
                let next = self.state.local.next_refresh(now, facts.expires());
                let cached = Cached {
                    version: facts.version(),
                    tags: facts.tags().map(|(tags, since)| (Arc::clone(tags), since)),
                    // A write that is stored has committed within `settle` of its beginning.
                    settled: facts.began + 2 * self.node.settings.settle <= now,
                };
                (!self.is_reconciling() && facts.take_refresh(now, next), cached)
            };
            let found = (refreshes || audited).then(|| self.alive_in_l1(place, read)).flatten();
            let Some((row, (refresh, cached))) = found else { continue };
            self.trace.answered_by(Tier::L1);
            if refresh {
                (self.wanted[place].spare, self.wanted[place].audit) = (Some(row), None);
            } else {
                self.wanted[place].stage = Stage::Answered(row);
                self.audit_answer(place, cached);
            }
        }
    }

    /// A flight may have ended since this call's look at L1.
    ///
    /// The entry may be one that a write is just removing, which has not revoked this call's newer
    /// ticket. So it is not for those who join later, and they look for themselves.
    pub(super) fn take_what_came_meanwhile(&mut self) {
        for place in self.places(|stage| matches!(stage, Stage::Open | Stage::Load(_))) {
            let lacks = self.wanted[place].spare.is_none();
            if let Some((row, ())) = lacks.then(|| self.alive_in_l1(place, |_, _| ())).flatten() {
                self.state.counters.coalesced.bump();
                self.trace.answered_by(Tier::Shared);
                self.answer_alone(place, row);
            }
        }
    }

    /// Answers a key for this call only, and lets its flight and lease go.
    pub(super) fn answer_alone(&mut self, place: usize, row: SharedRow) {
        self.wanted[place].stage = Stage::Answered(row);
        self.node.end_flights(self.wanted[place].flight.as_slice(), &Outcome::Abandoned);
    }
}
