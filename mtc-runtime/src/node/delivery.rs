//! A write's way from the end of its body to L2, the outbox and this node's L1.

use std::{sync::Arc, time::Duration};
use tokio::sync::oneshot;

use super::{Intent, Link, Node, RegionState, Server, pending::Hold, regions::Generation};
use crate::{
    clock::Moment,
    executor::Place,
    l1::Held,
    l2::Command,
    outbox,
    protocol::{Change, Id, Op, Target, Token},
};

/// A generation that has not been confirmed for this long is asked for along with a write.
const GENERATION_CHECK: Duration = Duration::from_secs(1);

/// Completes when a delivery has ended, in any way.
type Ended = oneshot::Receiver<()>;

/// Writes that a task on the caller's runtime is to deliver. Should that runtime end first, the
/// cache's own takes them over.
struct Parcel {
    node: Arc<Node>,
    intents: Vec<Intent>,
}

impl Parcel {
    async fn deliver(mut self, budget: Duration) -> Option<()> {
        self.node.send_writes(self.node.link.as_ref()?, &mut self.intents, budget).await;
        if self.intents.is_empty() {
            return Some(());
        }
        // An outbox's connections belong to the cache's runtime.
        let (node, unreached) = (Arc::clone(&self.node), std::mem::take(&mut self.intents));
        self.node.executor.spawn(async move { node.defer(unreached).await }).await.ok()?
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if !self.intents.is_empty() {
            self.intents.iter_mut().for_each(Intent::only_fence);
            self.node.submit_unawaited(std::mem::take(&mut self.intents));
        }
    }
}

impl Node {
    /// Starts the delivery at once, so that it goes on whatever becomes of the caller.
    pub fn submit(self: &Arc<Self>, intents: Vec<Intent>, budget: Duration) -> Option<Ended> {
        match (self.executor.place_for_caller(), &self.link) {
            (None, _) => self.submit_unawaited(intents),
            (Some(Place::Near), Some(_)) => {
                let parcel = Parcel { node: Arc::clone(self), intents: self.split(intents) };
                let (running, ended) = oneshot::channel();
                self.executor.spawn_at(Place::Near, false, async move {
                    parcel.deliver(budget).await;
                    drop(running);
                });
                return Some(ended);
            }
            _ => return self.submit_holding(self.split(intents), budget, Vec::new()),
        }
        None
    }

    fn split(&self, intents: Vec<Intent>) -> Vec<Intent> {
        if self.partitions.count() == 1 {
            return intents;
        }
        intents.into_iter().flat_map(|intent| intent.split(self.partitions)).collect()
    }

    fn submit_holding(
        self: &Arc<Self>,
        intents: Vec<Intent>,
        budget: Duration,
        holds: Vec<Hold>,
    ) -> Option<Ended> {
        if self.link.is_none() {
            for intent in intents {
                self.apply_without_l2(intent);
            }
            return None;
        }
        let (node, (running, ended)) = (Arc::clone(self), oneshot::channel());
        self.executor.spawn(async move {
            if let Some(link) = &node.link {
                node.deliver(link, intents, budget).await;
            }
            drop((holds, running));
        });
        Some(ended)
    }

    /// For a caller that cannot wait. This node's reads see the writes from now on all the same.
    pub fn submit_unawaited(self: &Arc<Self>, intents: Vec<Intent>) {
        let intents = self.split(intents);
        let holds = if self.link.is_some() { self.withhold(&intents) } else { Vec::new() };
        self.submit_holding(intents, self.settings.l2_timeout, holds);
    }

    /// Each target is pending before it is forgotten, so no read refills L1 from L2 in between.
    pub(super) fn withhold(&self, intents: &[Intent]) -> Vec<Hold> {
        let holds = intents.iter().map(|intent| self.pending.hold(intent.target)).collect();
        for intent in intents {
            self.forget(intent.target);
        }
        holds
    }

    /// The write may not have committed, or may yet: it invalidates, and does so again once it can
    /// no longer commit.
    pub fn doubt(&self, intent: &mut Intent) {
        intent.only_invalidate();
        self.doubts.add(intent.target, self.now() + self.settings.settle, self.writes.token());
    }

    /// Sends the second invalidations that are due by `moment`.
    pub async fn resolve_doubts(self: &Arc<Self>, moment: Moment) {
        let mut due = self.doubts.take_due(moment).into_iter().filter_map(|(target, open)| {
            Some(Intent::invalidation(self.regions.by_id(target.region())?, target, open))
        });
        loop {
            let batch: Vec<_> = due.by_ref().take(self.settings.replay_batch).collect();
            if batch.is_empty() {
                return;
            }
            if let Some(delivery) = self.submit(batch, self.settings.l2_timeout) {
                let _ = delivery.await;
            }
        }
    }

    pub(super) async fn deliver(&self, link: &Link, mut intents: Vec<Intent>, budget: Duration) {
        self.send_writes(link, &mut intents, budget).await;
        self.defer(intents).await;
    }

    /// Leaves those in `intents` that have not reached L2.
    async fn send_writes(&self, link: &Link, intents: &mut Vec<Intent>, budget: Duration) {
        // Floors have lapsed by now, so the row may have been deleted and begun again at a lower version.
        let now = self.now();
        let overdue = |(_, own): &(u64, Held)| own.claim.began + self.settings.settle <= now;
        intents
            .iter_mut()
            .filter(|intent| intent.own.as_ref().is_some_and(overdue))
            .for_each(Intent::only_fence);
        let writes = intents.iter().map(|intent| (intent.target, intent.change.clone()));
        let mut commands = self.write_commands(link, writes.collect());
        let first = commands.len() - intents.len();
        let check = self.generation_to_check(intents);
        commands.extend(
            check
                .iter()
                .map(|(region, partition, _)| self.generation_command(link, region, *partition)),
        );
        let replies = self.exchange(link, &commands, now, budget).await;
        let took = self.now().since(now);
        // With the breaker open, there was no round trip.
        if let Some(first) =
            intents.first().filter(|_| took >= budget || replies.iter().any(Option::is_some))
        {
            first.region.histograms.l2(took);
        }
        if let (Some((region, partition, era)), Some(Some(reply))) = (check, replies.last()) {
            region.learn(partition, reply, era, self.now());
        }
        for (mut intent, (command, reply)) in
            std::mem::take(intents).into_iter().zip(commands.iter().zip(replies).skip(first))
        {
            let Some(reply) = reply else {
                intents.push(intent);
                continue;
            };
            // Another server may have taken over since the write began, and lost what it should lose to.
            // The generation makes that harmless in L2, but says nothing of L1.
            intent.own.take_if(|(_, own)| {
                let settled =
                    |server: &Server| server.health.borrow().connected_at <= own.claim.began;
                !link.owner_of(intent.target.id(), settled)
            });
            self.conclude(intent, command, reply.granted);
        }
    }

    /// Redis may have lost a generation, and a node that only writes would never find out. Gives its
    /// region and partition, and the present era.
    fn generation_to_check(&self, intents: &[Intent]) -> Option<(Arc<RegionState>, usize, u64)> {
        let old = |known: Generation| known.heard_at + GENERATION_CHECK < self.now();
        let storing =
            intents.iter().filter(|intent| !matches!(intent.change, Change::Invalidate { .. }));
        let (region, partition) = storing
            .map(|intent| (&intent.region, self.partitions.of(intent.target.id())))
            .find(|(region, partition)| region.generation(*partition).is_some_and(old))?;
        Some((Arc::clone(region), partition, region.local.era()))
    }

    /// L2 has had the write. This node's L1 keeps what L2 accepted, and otherwise drops its copy.
    fn conclude(&self, intent: Intent, command: &Command, granted: bool) {
        let Intent { region, target, own, .. } = intent;
        let counters = &region.counters;
        if granted { &counters.l2_writes_accepted } else { &counters.l2_writes_rejected }.bump();
        let own = own.filter(|_| {
            granted
                && ![target.id(), self.partitions.around(target).id()]
                    .iter()
                    .any(|id| self.pending.covers(*id))
        });
        match (target, own, &command.op) {
            (Target::Key { key, .. }, Some((slot, held)), _) => {
                region.count_fill(region.local.replace(key, slot, held, self.now()));
            }
            (Target::Region { part, .. }, _, Op::Rotate { fresh, .. }) => {
                self.cleared(&region, part, *fresh);
            }
            _ => self.forget(target),
        }
    }

    /// Hears of a clear that has just reached L2.
    pub fn cleared(&self, region: &RegionState, part: Id, token: Token) {
        let now = self.now();
        let generation =
            Generation { token, heard_at: now, settles_at: now + self.settings.settle };
        region.begin_era(Some((self.partitions.of(part), generation)));
    }

    async fn defer(&self, intents: Vec<Intent>) {
        let _holds = self.withhold(&intents);
        let deadline = outbox::deadline();
        for Intent { region, target, change, .. } in &intents {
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
    }

    fn apply_without_l2(&self, intent: Intent) {
        let Intent { region, target, own, .. } = intent;
        let (now, settle) = (self.now(), self.settings.settle);
        let mut arbiter = region.local.arbiter();
        match (target, own) {
            (Target::Key { key, .. }, Some((slot, own)))
                if arbiter.accepts(key, slot, &own, now, settle) =>
            {
                region.count_fill(region.local.replace(key, slot, own, now));
            }
            _ => self.forget(target),
        }
        arbiter.written(target, now + settle);
    }
}
