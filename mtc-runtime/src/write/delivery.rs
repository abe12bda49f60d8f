//! A write's way from the end of its body to L2, the outbox and this node's L1.

use futures_util::future::BoxFuture;
use std::{ops::Range, sync::Arc};
use tokio::sync::oneshot;

use super::{OpenIntent, Report, WriteQueue, intents::Changes, pending::Hold, report::OwnAnswer};
use crate::{
    local::Entry,
    outbox,
    protocol::{Change, Etag, Op, State, Target, Token},
    runtime::Place,
    shared::{Call, Fence, Lane, Replies, SharedCache, WriteRecovery},
    store::Command,
};

/// Completes when a delivery has ended, in any way.
type Delivered = oneshot::Receiver<Replies>;

/// Writes that a task on the caller's runtime is to deliver. Should that runtime end first, the
/// cache's own takes them over.
struct WriteTask {
    queue: Arc<WriteQueue>,
    reports: Vec<Report>,
}

impl WriteTask {
    async fn deliver(mut self) -> Option<()> {
        self.queue.send_writes(self.queue.shared.as_ref()?, &mut self.reports).await;
        if self.reports.is_empty() {
            return Some(());
        }
        // An outbox's connections belong to the cache's runtime.
        let (queue, unreached) = (Arc::clone(&self.queue), std::mem::take(&mut self.reports));
        self.queue.runtime.spawn(async move { queue.defer(unreached).await }).await.ok()?
    }
}

impl Drop for WriteTask {
    fn drop(&mut self) {
        if !self.reports.is_empty() {
            self.reports.iter_mut().for_each(Report::only_fence);
            self.queue.submit_unawaited(std::mem::take(&mut self.reports));
        }
    }
}

impl WriteQueue {
    /// Starts the delivery at once, so that it goes on whatever becomes of the caller.
    pub(super) fn submit(
        self: &Arc<Self>,
        reports: Vec<Report>,
        has_timed_out: bool,
    ) -> Option<Delivered> {
        match (self.runtime.place_for_caller(), &self.shared) {
            // A call waits out one timeout at most, also without a breaker.
            _ if has_timed_out && self.would_try(&reports) => self.submit_unawaited(reports),
            (_, Some(_)) if self.runtime.is_closed() => {
                return self.submit_holding(self.split(reports), Vec::new());
            }
            (None, _) => self.submit_unawaited(reports),
            (Some(Place::Caller), Some(_)) => {
                let task = WriteTask { queue: Arc::clone(self), reports: self.split(reports) };
                let (running, ended) = oneshot::channel();
                self.runtime.spawn_at(Place::Caller, false, async move {
                    task.deliver().await;
                    drop(running);
                });
                return Some(ended);
            }
            _ => return self.submit_holding(self.split(reports), Vec::new()),
        }
        None
    }

    /// Whether the server of any of them would be tried now.
    fn would_try(&self, reports: &[Report]) -> bool {
        let mut partitions = reports.iter().map(|it| self.local.partitions().of(it.target.id()));
        self.shared.as_ref().is_some_and(|shared| partitions.any(|at| shared.router().admits(at)))
    }

    fn split(&self, reports: Vec<Report>) -> Vec<Report> {
        if self.local.partitions().count() == 1 {
            return reports;
        }
        reports.into_iter().flat_map(|report| report.split(self.local.partitions())).collect()
    }

    fn submit_holding(
        self: &Arc<Self>,
        mut reports: Vec<Report>,
        holds: Vec<Hold>,
    ) -> Option<Delivered> {
        let Some(shared) = &self.shared else {
            for report in reports {
                self.apply_without_l2(report);
            }
            return None;
        };
        if self.runtime.is_closed() {
            reports.iter_mut().for_each(Report::only_fence);
            let delivered = shared.ask_after_shutdown(self.commands(shared, &reports).0);
            reports.into_iter().flat_map(|report| report.intents).for_each(OpenIntent::abandon);
            return Some(delivered);
        }
        let (queue, (running, ended)) = (Arc::clone(self), oneshot::channel());
        self.runtime.spawn(async move {
            if let Some(shared) = &queue.shared {
                queue.deliver(shared, reports).await;
            }
            drop((holds, running));
        });
        Some(ended)
    }

    /// For a caller that cannot wait. This node's reads see the writes from now on all the same.
    pub(super) fn submit_unawaited(self: &Arc<Self>, reports: Vec<Report>) {
        let reports = self.split(reports);
        let holds = if self.shared.is_some() { self.withhold(&reports) } else { Vec::new() };
        self.submit_holding(reports, holds);
    }

    /// Each target is pending before it is forgotten, so no read refills L1 from L2 in between.
    fn withhold(&self, reports: &[Report]) -> Vec<Hold> {
        let holds = reports.iter().map(|report| self.pending.hold(report.target)).collect();
        for report in reports {
            self.local.forget(report.target);
        }
        holds
    }

    async fn deliver(&self, shared: &Arc<SharedCache>, mut reports: Vec<Report>) {
        self.send_writes(shared, &mut reports).await;
        self.defer(reports).await;
    }

    /// The writes and then the withdrawals of their intents, with the places of the commands for the reports.
    fn commands(&self, shared: &SharedCache, reports: &[Report]) -> (Vec<Command>, Range<usize>) {
        let writes = reports.iter().map(|report| (report.target, report.change.clone()));
        let (mut commands, mut changes) =
            (shared.commands().writes(writes.collect()), Changes::default());
        let places = commands.len() - reports.len()..commands.len();
        for intent in reports.iter().flat_map(|report| &report.intents) {
            self.intents.withdraw(intent, &mut changes);
        }
        commands.extend(changes.into_commands(shared));
        (commands, places)
    }

    /// Leaves those in `reports` that have not reached L2, with all the intents.
    async fn send_writes(&self, shared: &Arc<SharedCache>, reports: &mut Vec<Report>) {
        let (now, (commands, places)) = (self.runtime.now(), self.commands(shared, reports));
        let stored: Vec<_> = commands[places.clone()].iter().map(Stored::by).collect();
        let (replies, timing) = shared.ask_timed(Call::refusable(now), commands).await;
        reports.first().zip(timing.took).inspect(|(first, took)| first.region.histograms.l2(*took));
        let intents: Vec<_> =
            reports.iter_mut().flat_map(|report| std::mem::take(&mut report.intents)).collect();
        if replies.iter().all(Option::is_some) {
            for intent in &intents {
                self.intents.withdrawn(intent);
            }
        }
        for ((mut report, reply), stored) in
            std::mem::take(reports).into_iter().zip(&replies[places]).zip(stored)
        {
            let Some(reply) = reply else {
                reports.push(report);
                continue;
            };
            // Another server may have taken over since the write began, and lost what it should lose to.
            // The generation makes that harmless in L2, but says nothing of L1. And audits count on an own
            // answer's being no more than `settle` younger than its claim.
            let id = report.target.id();
            report.own.take_if(|OwnAnswer { entry, .. }| {
                !shared.router().connected_before(id, entry.claim.began)
                    || entry.claim.began + self.settings.settle <= now
            });
            self.conclude(shared, report, stored, reply.granted);
        }
        if let Some(first) = reports.first_mut() {
            first.intents = intents;
        }
    }

    /// L2 has had the write. This node's L1 keeps what L2 accepted, and otherwise drops its copy.
    fn conclude(&self, shared: &SharedCache, report: Report, stored: Stored, granted: bool) {
        let Report { region, target, own, .. } = report;
        let counters = &region.counters;
        if granted { &counters.l2_writes_accepted } else { &counters.l2_writes_rejected }.bump();
        let own = own.filter(|_| {
            granted
                && ![target.id(), self.local.partitions().around(target).id()]
                    .iter()
                    .any(|id| self.pending.covers(*id))
        });
        match (target, own, stored) {
            (
                Target::Key { key, .. },
                Some(OwnAnswer { slot, entry, .. }),
                Stored::Answer(etag),
            ) => {
                self.local.replace(&region, key, slot, Entry { etag, ..entry }, self.runtime.now());
            }
            (Target::Region { part, .. }, _, Stored::Generation(fresh)) => {
                shared.cleared(&region, part, fresh);
            }
            _ => self.local.forget(target),
        }
    }

    async fn defer(&self, mut reports: Vec<Report>) {
        let _holds = self.withhold(&reports);
        let mut intents: Vec<_> =
            reports.iter_mut().flat_map(|report| std::mem::take(&mut report.intents)).collect();
        intents.retain(|intent| self.intents.was_sent(intent));
        self.pending.keep_intents(reports.iter().map(|report| report.target).collect(), intents);
        let deadline = outbox::deadline();
        for Report { region, target, change, .. } in &reports {
            region.counters.l2_writes_failed.bump();
            let subject = target.to_subject();
            let saved = outbox::bounded(deadline, self.outbox.save(&subject, change.floor())).await;
            if self.pending.owe(*target, saved.is_ok()) {
                region.counters.outbox_saves_ok.bump();
            } else if region.counters.outbox_saves_failed.add(1) == 0 {
                let cause =
                    saved.err().map_or("too many keys wait".into(), |error| error.to_string());
                tracing::warn!(
                    region = region.name,
                    "a write could not be saved for replay, so the region will be cleared: {cause}"
                );
            }
        }
        // The server may have come back while these were saved.
        if self.would_try(&reports) {
            self.replay_now.notify_one();
        }
    }

    fn apply_without_l2(&self, report: Report) {
        let Report { region, target, own, .. } = report;
        let (now, settle) = (self.runtime.now(), self.settings.settle);
        let mut arbiter = region.l1.arbiter();
        let own = own.filter(|OwnAnswer { slot, entry, start }| {
            arbiter.accepts(target.id(), *start, entry, region.l1.held(target.id(), *slot), now)
        });
        arbiter.note(
            target,
            own.as_ref().is_some_and(|own| own.entry.state == State::Value),
            now,
            settle,
        );
        match own {
            Some(OwnAnswer { slot, entry, .. }) => {
                self.local.replace(&region, target.id(), slot, entry, now);
            }
            None => self.local.forget(target),
        }
    }

    /// Invalidates for any node, also in regions that this one does not know. Tells of each whether it got there.
    pub(super) async fn send_fences(
        &self,
        shared: &Arc<SharedCache>,
        lane: Lane,
        writes: &[Fence],
    ) -> Vec<bool> {
        if writes.is_empty() {
            return Vec::new();
        }
        let fences = writes.iter().map(|&(target, floor)| (target, Change::Invalidate { floor }));
        self.send_invalidations(shared, lane, shared.commands().writes(fences.collect())).await
    }

    /// Invalidates for a feed, which keeps what has not reached L2 itself. Tells whether all of it has.
    #[cfg(feature = "follow-postgres")]
    pub async fn invalidate_now(&self, targets: impl Iterator<Item = Target>) -> bool {
        let Some(shared) = &self.shared else {
            for (region, target) in
                targets.filter_map(|it| Some((self.local.region(it.region())?, it)))
            {
                self.apply_without_l2(self.invalidation(&region, target));
            }
            return true;
        };
        let parts = targets.flat_map(|target| self.local.partitions().split(target));
        let fences = parts.map(|part| (part, Change::Invalidate { floor: None }));
        let mut commands = shared.commands().writes(fences.collect());
        for command in &mut commands {
            // Most rows that change were never cached, so their fences last only for `settle`.
            if let Op::Write { fence_for, .. } = &mut command.op {
                *fence_for = 0;
            }
        }
        !self.send_invalidations(shared, Lane::Writes, commands).await.contains(&false)
    }

    /// Tells of each command that has a target whether it got there.
    pub(super) async fn send_invalidations(
        &self,
        shared: &Arc<SharedCache>,
        lane: Lane,
        commands: Vec<Command>,
    ) -> Vec<bool> {
        let targets: Vec<_> = commands.iter().map(|command| command.target).collect();
        let outcomes = targets.into_iter().zip(shared.ask_now(lane, commands).await);
        // The node ignores its own messages.
        let note = |(target, reply): (Option<Target>, Option<_>)| {
            target.map(|target| reply.map(|_| self.local.forget(target)).is_some())
        };
        outcomes.filter_map(note).collect()
    }
}

/// What L2 holds after a write that it has granted.
#[derive(Clone, Copy)]
enum Stored {
    Answer(Etag),
    Generation(Token),
    Fence,
}

impl Stored {
    fn by(command: &Command) -> Self {
        match &command.op {
            Op::Write {
                id, change: Change::Put(answer, _) | Change::Delete(answer, _), ..
            } => Self::Answer(Etag::new(*id, answer.generation).with_body_len(answer.body.len())),
            Op::Rotate { fresh, .. } => Self::Generation(*fresh),
            _ => Self::Fence,
        }
    }
}

impl WriteRecovery for WriteQueue {
    fn resend(self: Arc<Self>, writes: Vec<Fence>) -> BoxFuture<'static, ()> {
        self.intents.renew_all();
        let reports = writes.into_iter().filter_map(|(target, floor)| {
            let report = self.invalidation(&self.local.region(target.region())?, target);
            Some(Report { change: Change::Invalidate { floor }, ..report })
        });
        let reports: Vec<_> = reports.collect();
        let holds = self.withhold(&reports);
        Box::pin(async move {
            if let Some(shared) = &self.shared {
                self.deliver(shared, reports).await;
            }
            drop(holds);
        })
    }

    fn replay_now(&self) {
        self.replay_now.notify_one();
        self.upkeep_now.notify_one();
    }
}
