//! The answers that a call can give in place of its load: one that it is refreshing or auditing, or an
//! expired one.

use std::sync::Arc;

use super::{Fetch, Stage};
use crate::{
    clock::Moment,
    context,
    l1::{Held, Row, SharedRow},
    node::Turn,
    telemetry::Tier,
};

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    /// Tells whether the key had a spare answer, which is now its answer.
    pub(super) fn take_spare(&mut self, place: usize) -> bool {
        let spare = self.wanted[place].spare.take();
        spare.map(|row| self.answer_alone(place, row)).is_some()
    }

    /// The answer to a call for one key that need not wait for its load.
    #[expect(clippy::option_option, reason = "no answer is not the answer that there is no row")]
    pub fn spare_answer(&self) -> Option<Option<V>> {
        let wanted = self.wanted.first().filter(|_| !self.is_reconciling())?;
        Some(wanted.spare.as_ref()?.downcast_ref::<Row<K, V>>()?.value.clone())
    }

    /// The key's expired value, unless a write of it has been heard of by now.
    fn stale(&self, place: usize) -> Option<SharedRow> {
        let now = self.node.now();
        let stands = |held: &&Held| {
            now < held.expires + held.grace
                && self.state.local.stands(&held.claim)
                && self.node.tags.untouched(held.tags.as_ref(), held.claim.tag_writes)
        };
        let in_l1 = || {
            self.in_l1(place, |facts, row, ends| {
                (!facts.grace().is_zero() && now < ends + facts.grace())
                    .then(|| Arc::new(row.clone()) as SharedRow)
            })
        };
        let from_l2 = self.wanted[place].stale.as_deref().filter(stands);
        in_l1().or_else(|| from_l2.map(|held| Arc::clone(&held.row)))
    }

    fn serve_stale(&mut self, place: usize, row: SharedRow) {
        self.state.counters.stale_answers.bump();
        self.trace.answered_by(Tier::Stale);
        context::note_stale();
        self.answer_alone(place, row);
    }

    /// Whether the key's load may run now, as far as its earlier failures go.
    pub(super) fn has_turn(&mut self, place: usize) -> bool {
        let wanted = &mut self.wanted[place];
        let turn = if wanted.retrying {
            Turn::Retry
        } else {
            self.state.backoff.turn(wanted.id, self.node.now())
        };
        wanted.retrying = turn == Turn::Retry;
        turn != Turn::Wait
    }

    /// Answers stale the keys whose loads are backing off, and past the deadline, all if it can.
    pub(super) fn spare_the_database(&mut self) {
        if self.state.settings.stale_if_error.is_zero() {
            return;
        }
        for place in self.unanswered() {
            if self.wanted[place].spare.is_none()
                && let Some(row) = self.stale(place)
                && !self.has_turn(place)
            {
                self.serve_stale(place, row);
            }
        }
        self.gives_up();
    }

    pub(super) fn overdue_at(&self) -> Option<Moment> {
        let deadline = self.state.settings.load_deadline;
        (!deadline.is_zero()).then(|| self.began + deadline)
    }

    /// Whether the deadline has passed, and the call has fallen back for that.
    pub(super) fn gives_up(&mut self) -> bool {
        let overdue = self.overdue_at().is_some_and(|at| at <= self.node.now());
        // A method that cannot say "no row" has only its body to say it.
        let is_absence = |spare: &SharedRow| {
            spare.downcast_ref::<Row<K, V>>().is_none_or(|row| row.value.is_none())
        };
        let gives_up = overdue
            && !self.wanted.iter().filter_map(|wanted| wanted.spare.as_ref()).any(is_absence)
            && self.fall_back();
        self.state.counters.loads_overdue.add(gives_up.into());
        gives_up
    }

    /// Answers every key that is left without its load, if there are any and each has an answer.
    pub fn fall_back(&mut self) -> bool {
        let places = self.unanswered();
        let fallback =
            |place: &usize| self.wanted[*place].spare.clone().or_else(|| self.stale(*place));
        let rows: Option<Vec<_>> = places.iter().map(fallback).collect();
        let Some(rows) = rows.filter(|rows| !rows.is_empty() && !self.has_strangers) else {
            return false;
        };
        // First, so that the waiters find it when they wake.
        self.back_off();
        for (place, row) in places.into_iter().zip(rows) {
            if !self.take_spare(place) {
                self.serve_stale(place, row);
            }
        }
        true
    }

    fn back_off(&self) {
        for place in self.places(|stage| !matches!(stage, Stage::Answered(_) | Stage::Audit)) {
            self.state.backoff.failed(self.wanted[place].id, self.node.now());
        }
    }
}
