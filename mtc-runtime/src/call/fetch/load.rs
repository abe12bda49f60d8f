//! Running the body: within the region's limit, in sight of its waiters, and until its deadline.

use futures_util::FutureExt;
use pin_project_lite::pin_project;
use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use super::{Fetch, Stage};
use crate::{call::body, clock::nanos, node::Pulse, telemetry::Tier};

pin_project! {
    struct Loading<'a, K: 'static, V: 'static, F> {
        fetch: Option<&'a mut Fetch<K, V>>,
        #[pin]
        body: F,
    }
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, F: Future> Future
    for Loading<'_, K, V, F>
{
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(fetch) = this.fetch else { return this.body.poll(context).map(Some) };
        let pulse = fetch.lead.as_ref().map(|lead| &*lead.crew.pulse);
        let poll = fetch.trace.span.in_scope(|| pin!(Pulse::watch(pulse, this.body)).poll(context));
        if poll.is_pending() && fetch.is_overdue(context) {
            Poll::Ready(None)
        } else {
            poll.map(Some)
        }
    }
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    /// `None` if the deadline has passed, and every key is answered without the body.
    pub fn load<F: Future>(
        mut fetch: Option<&mut Self>,
        loader: F,
    ) -> impl Future<Output = Option<F::Output>> {
        if let Some(fetch) = &mut fetch {
            fetch.timer = fetch.deadline_timer();
        }
        Loading { fetch, body: body(loader) }
    }

    fn is_overdue(&mut self, context: &mut Context<'_>) -> bool {
        self.timer.take_if(|timer| timer.poll_unpin(context).is_ready()).is_some()
            && self.gives_up()
    }

    fn needs_body(&mut self) -> bool {
        for wanted in self.wanted.iter_mut().filter(|_| !self.can_say_none) {
            if matches!(&wanted.stage, Stage::Answered(row) if !Self::has_value(row)) {
                (wanted.stage, wanted.spare) = (Stage::Aside, None);
            }
        }
        !self.unanswered().is_empty()
    }

    /// Waits until the body may run, or is no longer needed.
    ///
    /// Cached reads inside a body bypass the cache, and so never come here. One in a task that the body
    /// has spawned does, and may be what every running load waits for.
    pub(super) async fn wait_for_room(&mut self) {
        if self.state.limit.is_none() || !self.needs_body() {
            return;
        }
        let (node, state) = (Arc::clone(&self.node), Arc::clone(&self.state));
        let Some(limit) = &state.limit else { return };
        self.permit = limit.try_enter();
        if self.permit.is_some() {
            return limit.note_start(node.now());
        }
        if !self.is_reconciling() {
            for place in self.unanswered() {
                self.take_spare(place);
            }
        }
        if !self.needs_body() {
            return;
        }
        state.counters.loads_queued.bump();
        let pulse = self.lead.as_ref().map(|lead| Arc::clone(&lead.crew.pulse));
        let (mut entering, since, patience) =
            (pin!(limit.enter()), node.now(), state.settings.load_wait);
        // The loads that it would wait for cannot go on while it blocks their thread.
        let in_the_way = self.blocking
            && node
                .flights
                .crews()
                .iter()
                .any(|crew| crew.region == state.id && crew.pulse.parked_on_this_thread());
        if in_the_way {
            return state.counters.loads_over_limit.bump();
        }
        loop {
            let now = node.now();
            let until = self.overdue_after(now).min(limit.stuck_at(since, patience));
            let waiting = node.executor.within(until.since(now), &mut entering);
            self.permit = Pulse::watch(pulse.as_deref(), waiting).await.flatten();
            self.take_what_came_meanwhile();
            if self.permit.is_some() && !self.is_patient() {
                Pulse::watch(pulse.as_deref(), self.look_up_again()).await;
            }
            if self.gives_up() || !self.needs_body() {
                self.permit = None;
                return;
            }
            let now = node.now();
            if self.permit.is_some() {
                return limit.note_start(now);
            }
            let stuck = since + patience <= now && limit.take_exception(now, patience);
            if stuck || node.is_closed() || !node.executor.can_be_awaited() {
                return state.counters.loads_over_limit.bump();
            }
        }
    }

    /// After a failure, the keys are answered if they all have something to fall back on.
    pub fn load_ended(&mut self, failed: bool) {
        (self.load_ended, self.permit, self.timer) = (self.node.now(), None, None);
        let took = self.load_ended.since(self.load_began);
        self.state.load_nanos.add(nanos(took));
        self.state.histograms.load(took);
        if failed {
            self.state.counters.loads_error.bump();
            if !self.fall_back() {
                self.trace.answered_by(Tier::Load);
                self.give_up();
            }
        }
    }
}
