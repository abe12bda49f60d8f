//! The write path, and all that a node still owes L2.
//!
//! An [`OpenWrite`] [begins](begin) before the body, by telling L2 what it may touch, and ends in reports. A
//! transaction's [`Scope`] may hold those for a while. The [`WriteQueue`] then delivers them. What cannot reach
//! L2 is pending, and is replayed from the outbox. A write that may yet commit is invalidated again later. If
//! the node dies first, the [upkeep] of another node takes its intents over.

mod begin;
mod delayed;
mod delivery;
mod intents;
mod open;
pub(crate) mod outgoing;
mod pending;
mod replay;
mod report;
mod scope;
mod suspensions;
mod upkeep;

use foldhash::HashMap;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use begin::begin;
pub(crate) use open::{Answered, Ended, OpenWrite, Reach};
pub(crate) use report::OwnAnswer;
pub(crate) use scope::{CURRENT as TRANSACTION, OpenScope, Scope};

use self::{
    delayed::{DelayedInvalidations, Schedule},
    intents::{Intents, LAPSE, OpenIntent, Term},
    pending::Pending,
    report::Report,
};
use crate::{
    local::{LocalCache, RegionState},
    outbox::{self, Outbox},
    protocol::{Id, Target},
    runtime::Runtime,
    settings::Settings,
    shared::SharedCache,
    telemetry::NodeCounters,
};

pub(crate) struct WriteQueue {
    runtime: Arc<Runtime>,
    local: Arc<LocalCache>,
    shared: Option<Arc<SharedCache>>,
    settings: Settings,
    outbox: Box<dyn Outbox>,
    pending: Pending,
    delayed: DelayedInvalidations,
    intents: Intents,
    /// Holds a token for each write, from before its body until it is in L2 or pending.
    open: TaskTracker,
    replay_now: Notify,
    upkeep_now: Notify,
    /// Cancelled after the first round of upkeep.
    looked_for_intents: CancellationToken,
}

impl WriteQueue {
    pub fn new(
        runtime: &Arc<Runtime>,
        local: &Arc<LocalCache>,
        shared: Option<&Arc<SharedCache>>,
        settings: &Settings,
        outbox: Box<dyn Outbox>,
    ) -> Self {
        Self {
            runtime: Arc::clone(runtime),
            local: Arc::clone(local),
            shared: shared.cloned(),
            settings: settings.clone(),
            outbox,
            pending: Pending::new(settings.outbox_capacity, local.partitions()),
            delayed: DelayedInvalidations::new(settings.outbox_capacity),
            open: TaskTracker::new(),
            intents: Intents::new(local.partitions(), settings.max_commit_delay),
            replay_now: Notify::new(),
            upkeep_now: Notify::new(),
            looked_for_intents: CancellationToken::new(),
        }
    }

    /// Whether L2 may not have seen a write of this key, tag or part of a region.
    pub fn is_pending(&self, id: Id) -> bool {
        self.pending.covers(id)
    }

    /// How many writes this node has finished sending that have not reached L2.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn pending_by_region(&self) -> HashMap<Id, u64> {
        self.pending.depths()
    }

    /// Invalidates entries that the cache itself has found to be wrong. Nobody waits for it.
    pub fn invalidate(self: &Arc<Self>, keys: impl IntoIterator<Item = (Arc<RegionState>, Id)>) {
        let report =
            |(region, key): (Arc<RegionState>, Id)| self.invalidation(&region, region.target(key));
        self.submit_unawaited(keys.into_iter().map(report).collect());
    }

    /// Keeps shutdown waiting, for `shutdown_timeout` at most.
    #[cfg(feature = "follow-postgres")]
    pub fn open_token(&self) -> tokio_util::task::task_tracker::TaskTrackerToken {
        self.open.token()
    }

    fn invalidation(&self, region: &Arc<RegionState>, target: Target) -> Report {
        Report::invalidation(Arc::clone(region), target, self.open.token())
    }

    /// For a write that has just failed.
    fn invalidate_again(&self, target: Target) {
        let Settings { settle, max_commit_delay, .. } = self.settings;
        self.schedule(target, Schedule::new(self.runtime.steady(), settle, max_commit_delay));
    }

    fn schedule(&self, target: Target, schedule: Schedule) {
        let intent = |target, schedule: Schedule| {
            let next = self.runtime.now() + schedule.next.since(self.runtime.steady());
            let due = next + self.settings.replay_interval.min(LAPSE) + LAPSE;
            let term = Term::Failed { due, until: next + schedule.last.since(schedule.next) };
            self.shared
                .as_ref()
                .map(|_| self.intents.open(self.runtime.random().token(), [target].into(), term))
        };
        self.delayed.add(target, schedule, intent);
    }

    /// Sends the invalidations of failed writes that are due.
    pub async fn send_delayed(self: &Arc<Self>) {
        let now = self.runtime.steady();
        let mut due = self.delayed.take_due(now).into_iter().filter_map(|(target, delayed)| {
            let mut report = self.invalidation(&self.local.region(target.region())?, target);
            match delayed.schedule.after(now) {
                Some(rest) => self.schedule(target, rest),
                None => report.intents.extend(delayed.intent),
            }
            Some(report)
        });
        loop {
            let batch: Vec<_> = due.by_ref().take(self.settings.replay_batch).collect();
            if batch.is_empty() {
                return;
            }
            if let Some(delivery) = self.submit(batch, false) {
                let _ = delivery.await;
            }
        }
    }

    /// Replays the outbox for good.
    pub async fn run_replay(&self, counters: &NodeCounters) {
        replay::run(self, counters).await;
    }

    /// Looks after intents for good.
    pub async fn run_upkeep(&self, counters: &NodeCounters) {
        upkeep::run(self, counters).await;
    }

    /// Waits until the node has taken over what a predecessor has left, as far as L2 can be reached.
    pub async fn first_upkeep(&self) {
        self.looked_for_intents.cancelled().await;
    }

    /// Waits until every write has reached a server that was the primary, or for `shutdown_timeout`. Then
    /// closes the runtime, so that later writes connect for themselves. Failed writes are left to other nodes.
    pub async fn drain(self: &Arc<Self>) {
        let Some(shared) = &self.shared else { return };
        let (router, pause) = (shared.router(), Duration::from_millis(10));
        let drained = async {
            // A write is pending before it gives up its token, so this order misses none.
            let idle = || self.open.is_empty() && self.pending() == 0;
            // Learning of a new primary makes recent writes pending again.
            while !idle() || router.has_unconfirmed_writes() || !idle() {
                router.locate_soon();
                sleep(pause).await;
            }
            self.runtime.close();
            // One may have begun just before that.
            let _ = timeout(self.settings.l2_timeout, async {
                while !self.open.is_empty() {
                    sleep(pause).await;
                }
            })
            .await;
        };
        self.replay_now.notify_one();
        if timeout(self.settings.shutdown_timeout, drained).await.is_err() && self.pending() > 0 {
            tracing::error!(
                writes = self.pending(),
                "shutting down with writes that have not reached L2; other nodes may serve what they \
                 replaced until its TTL"
            );
        }
        self.runtime.close();
        upkeep::renew(self, shared).await;
    }

    pub async fn close_outbox(&self) {
        let closing = async {
            self.outbox.close().await;
            Ok(())
        };
        let _ = outbox::bounded(outbox::deadline(), closing).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{outbox::MemoryOutbox, shared, store::MemoryStore};

    #[tokio::test(start_paused = true)]
    async fn a_write_is_pending_until_its_replay_has_reached_l2() {
        let (runtime, _running) =
            Runtime::start(Some(tokio::runtime::Handle::current()), 1).unwrap();
        let (local, region) = crate::local::tests::cache();
        let shared = shared::tests::on(&MemoryStore::new(), &runtime, &local);
        let outbox = Box::new(MemoryOutbox::new(10));
        let queue = Arc::new(WriteQueue::new(
            &runtime,
            &local,
            Some(&shared),
            &Settings::default(),
            outbox,
        ));
        let (key, counters) = (Id::key("test", "number", b"1"), NodeCounters::default());
        let replay = async || timeout(Duration::from_secs(3), queue.run_replay(&counters)).await;

        queue.invalidate([(region, key)]);
        assert!(replay().await.is_err() && queue.is_pending(key));
        shared::tests::connect(&shared).await;
        assert!(replay().await.is_err() && !queue.is_pending(key));
        assert_eq!(counters.replay_applied.get(), 1);
    }
}
