//! The answers that a call can give in place of its load: one that it is refreshing or auditing, or an
//! expired one.

use std::{sync::Arc, time::Duration};

use super::{Fetch, Stage, Wanted};
use crate::{
    clock::Moment,
    context,
    executor::Timer,
    l1::{Held, Row, SharedRow},
    node::Turn,
    telemetry::Tier,
};

/// A load that nobody waits for may take this long, or as long as its value has left.
const LEAST_BACKGROUND_TIME: Duration = Duration::from_secs(10);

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

    /// Readies the call for a task of its own. False if it is one audit too many.
    pub fn detach(&mut self) -> bool {
        self.detached = true;
        self.lead.iter().for_each(|lead| lead.crew.pulse.park());
        self.wanted.iter_mut().filter_map(|wanted| wanted.audit.as_mut()).all(|audit| {
            audit.room = self.state.background_audits.try_enter();
            audit.room.is_some()
        })
    }

    /// The key's expired value, unless a write of it has been heard of by now.
    pub(super) fn stale(&self, place: usize) -> Option<SharedRow> {
        let now = self.node.now();
        let stands = |held: &&Held| {
            now < held.expires + held.grace
                && self.state.local.stands(&held.claim)
                && self.node.tags.untouched(held.tags.as_ref(), held.claim.tag_writes)
        };
        let in_l1 = || {
            self.in_l1(place, |facts, row, ends| {
                (Some(now) < facts.stale_until(ends)).then(|| Arc::new(row.clone()) as SharedRow)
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

    /// The time spent on L2 has a limit of its own, and must not leave a sound database none.
    fn overdue_at(&self) -> Moment {
        let settings = &self.state.settings;
        match settings.load_deadline {
            _ if self.detached => self.began + LEAST_BACKGROUND_TIME.max(settings.refresh_ahead),
            Duration::ZERO => Moment::NEVER,
            deadline => {
                self.began + deadline + self.node.settings.l2_timeout.saturating_sub(self.budget)
            }
        }
    }

    /// When a wait has to stop for the deadline: never, if that has passed with nothing to fall back on.
    pub(super) fn overdue_after(&self, now: Moment) -> Moment {
        Some(self.overdue_at()).filter(|at| now < *at).unwrap_or(Moment::NEVER)
    }

    /// Ends at the deadline, if the call could fall back then.
    pub(super) fn deadline_timer(&self) -> Option<Timer> {
        let at = Some(self.overdue_at()).filter(|at| *at != Moment::NEVER)?;
        self.fallbacks().map(|_| self.node.executor.timer(at.since(self.node.now())))
    }

    /// Whether the deadline has passed, and the call has fallen back for that.
    pub(super) fn gives_up(&mut self) -> bool {
        let gives_up = self.overdue_at() <= self.node.now() && self.fall_back();
        self.state.counters.loads_overdue.add(gives_up.into());
        gives_up
    }

    /// The keys that are left with an answer for each, if there are any and each has one.
    fn fallbacks(&self) -> Option<Vec<(usize, SharedRow)>> {
        let fallback = |place: usize| {
            let Wanted { spare, flight, stage, .. } = &self.wanted[place];
            let replaced = matches!(stage, Stage::Load(_))
                && flight.as_ref().is_some_and(|flight| !flight.claim.ticket.stands());
            // The cache has answered such a key, so any older value has been replaced.
            let stale = || self.stale(place).filter(|_| !matches!(stage, Stage::Aside));
            let sayable =
                |row: &SharedRow| !replaced && (self.can_say_none || Self::has_value(row));
            Some((place, spare.clone().or_else(stale).filter(sayable)?))
        };
        let rows: Option<Vec<_>> = self.unanswered().into_iter().map(fallback).collect();
        rows.filter(|rows| !rows.is_empty() && !self.has_strangers)
    }

    /// Answers every key that is left without its load, if it can.
    pub fn fall_back(&mut self) -> bool {
        let Some(rows) = self.fallbacks() else { return false };
        // First, so that the waiters find it when they wake.
        self.back_off();
        for (place, row) in rows {
            if !self.take_spare(place) {
                self.serve_stale(place, row);
            }
        }
        true
    }

    fn back_off(&self) {
        for place in self.places(|stage| !matches!(stage, Stage::Answered(_) | Stage::Aside)) {
            self.state.backoff.failed(self.wanted[place].id, self.node.now());
        }
    }
}
