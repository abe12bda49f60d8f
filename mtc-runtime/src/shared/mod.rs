//! A node's way to L2: round trips, and the tasks that keep up each server's connection, subscription
//! and breaker.

mod after_shutdown;
mod commands;
mod exchange;
mod failover;
mod feed;
mod handover;
mod heartbeat;
mod journal;
mod locator;
mod progress;
mod queue;
mod recovery;
mod router;
mod server;
mod server_clock;
mod subscriber;
mod tasks;
mod trip;

use futures_util::future::BoxFuture;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, broadcast, oneshot},
    task::JoinHandle,
};

pub(crate) use commands::{Commands, Names};
pub(crate) use exchange::{Call, Replies};
pub(crate) use queue::Lane;
pub(crate) use router::Router;
pub(crate) use tasks::Connections;

use self::{after_shutdown::AfterShutdown, router::Routes, server::Server};
use crate::{
    local::{Generation, LocalCache, RegionState},
    protocol::{FeedMessage, Id, Moment, Op, Target, Token, millis},
    runtime::Runtime,
    settings::Settings,
    store::Command,
    telemetry::NodeCounters,
};

/// How many reads may load at once because a queue is full.
const MOST_OVERFLOW_LOADS: usize = 16;
/// How many invalidations one round trip has, where they do not pass through a queue.
const MOST_UNQUEUED: usize = 2_500;
/// Any more leases that a server could not be told to end are left to lapse.
const MOST_UNRELEASED: usize = 2_500;

/// A follower that misses older news waits a moment longer for the next.
const UNREAD_FEED_NEWS: usize = 1_024;

/// An invalidation, with the lowest version that a load may store after it.
pub(crate) type Fence = (Target, Option<i64>);

/// What L2's ups and downs ask of the part that delivers writes.
pub(crate) trait WriteRecovery: Send + Sync {
    /// These writes may have been lost. They are pending from this call on, and the future sends them.
    fn resend(self: Arc<Self>, writes: Vec<Fence>) -> BoxFuture<'static, ()>;

    /// A server has come back.
    fn replay_now(&self);
}

pub(crate) struct SharedCache {
    runtime: Arc<Runtime>,
    local: Arc<LocalCache>,
    counters: Arc<NodeCounters>,
    settings: Settings,
    router: Router,
    commands: Commands,
    after_shutdown: AfterShutdown,
    overflow_loads: Arc<Semaphore>,
    /// What the followers of a feed say, if there is one.
    pub feed_news: Option<broadcast::Sender<FeedMessage>>,
}

impl SharedCache {
    pub fn new(
        runtime: &Arc<Runtime>,
        local: &Arc<LocalCache>,
        counters: &Arc<NodeCounters>,
        settings: &Settings,
        (router, names): (Router, Names),
    ) -> Self {
        let (runtime, local, counters) =
            (Arc::clone(runtime), Arc::clone(local), Arc::clone(counters));
        let feed_news =
            names.feed_channel.as_ref().map(|_| broadcast::Sender::new(UNREAD_FEED_NEWS));
        let commands = Commands::new(&runtime, &local, settings, names);
        let (settings, after_shutdown) = (settings.clone(), AfterShutdown::default());
        let overflow_loads = Arc::new(Semaphore::new(MOST_OVERFLOW_LOADS));
        Self {
            runtime,
            local,
            counters,
            settings,
            router,
            commands,
            after_shutdown,
            overflow_loads,
            feed_news,
        }
    }

    pub fn commands(&self) -> &Commands {
        &self.commands
    }

    pub fn app(&self) -> &str {
        self.local.app()
    }

    pub fn now(&self) -> Moment {
        self.runtime.now()
    }

    pub fn router(&self) -> &Router {
        &self.router
    }

    /// By partition: where its server keeps its intents, unless a call would not try that server. No breaker is
    /// kept up after shutdown.
    pub fn homes(&self) -> impl Fn(usize) -> Option<usize> + use<> {
        let (routes, is_closed) = (self.router.routes.load_full(), self.runtime.is_closed());
        move |partition| {
            routes.home(routes.owner(partition).filter(|server| is_closed || server.admits())?)
        }
    }

    /// Waits while the queue for one of these keys is full. Gives leave to load without L2, if that comes first.
    pub async fn wait_for_room(&self, lane: Lane, ids: &[Id]) -> Option<OwnedSemaphorePermit> {
        while self.router.is_full(lane, ids) && self.runtime.can_be_awaited() {
            let leave = Arc::clone(&self.overflow_loads).acquire_owned();
            let leave = Box::pin(self.runtime.within(self.settings.l2_timeout, leave)).await;
            if leave.is_some() || self.runtime.is_closed() {
                return leave?.ok();
            }
        }
        None
    }

    /// Starts at once, on a connection of its own.
    pub fn ask_after_shutdown(
        self: &Arc<Self>,
        commands: Vec<Command>,
    ) -> oneshot::Receiver<Replies> {
        after_shutdown::send(self, commands)
    }

    /// For commands that nobody waits for, and that may be lost.
    pub fn send_unawaited(self: &Arc<Self>, commands: Vec<Command>) {
        if !commands.is_empty() {
            let this = Arc::clone(self);
            let call = Call::refusable(self.runtime.now());
            self.runtime.spawn(async move { this.ask(call, commands).await });
        }
    }

    /// Extends leases, or with a zero span releases them. It starts at once, if there are any.
    pub fn renew(
        self: &Arc<Self>,
        leases: Vec<(Id, Token)>,
        span: Duration,
    ) -> Option<JoinHandle<Option<()>>> {
        let this = (!leases.is_empty()).then(|| Arc::clone(self))?;
        Some(self.runtime.spawn(async move {
            let renewal = |&(id, lease)| {
                this.commands.on_entry(id, Op::Renew { lease, lease_for: millis(span) })
            };
            let replies = this
                .ask(Call::refusable(this.runtime.now()), leases.iter().map(renewal).collect())
                .await;
            for (lease, reply) in leases.into_iter().zip(replies) {
                if let (None, Duration::ZERO, Some(server)) =
                    (reply, span, this.router.owner_of(lease.0))
                {
                    let mut unreleased = server.unreleased.lock();
                    if unreleased.len() < MOST_UNRELEASED {
                        unreleased.push(lease);
                    }
                }
            }
        }))
    }

    /// Hears of a clear that has just reached L2.
    pub fn cleared(&self, region: &RegionState, part: Id, token: Token) {
        let now = self.runtime.now();
        let generation =
            Generation { token, heard_at: now, settles_at: now + self.settings.settle };
        self.local.clear(region, part, generation);
    }

    fn renew_trust(&self) {
        let (heard, now) = (self.router.heard_as_of(), self.runtime.now());
        self.local.extend_trust(|partition| Some((*heard.get(partition)?)?.min(now)));
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::store::MemoryStore;

    /// Stands in for the write queue.
    struct NoWrites;

    impl WriteRecovery for NoWrites {
        fn resend(self: Arc<Self>, _: Vec<Fence>) -> BoxFuture<'static, ()> {
            Box::pin(async {})
        }

        fn replay_now(&self) {}
    }

    /// One that has not connected yet, on the test's runtime.
    pub(crate) fn on(
        store: &MemoryStore,
        runtime: &Arc<Runtime>,
        local: &Arc<LocalCache>,
    ) -> Arc<SharedCache> {
        let settings = Settings::default();
        let names = Names {
            prefix: "mtc".into(),
            channel: "events".into(),
            feed_channel: None,
            key_suffixes: vec![String::new()],
        };
        let router = Router::to_server(Box::new(store.clone()), &settings);
        Arc::new(SharedCache::new(runtime, local, &Arc::default(), &settings, (router, names)))
    }

    pub(crate) async fn connect(shared: &Arc<SharedCache>) {
        Connections::new(shared, Arc::new(NoWrites)).start().await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn it_sends_nothing_and_trusts_nothing_until_a_heartbeat_is_back() {
        let (runtime, _running) =
            Runtime::start(Some(tokio::runtime::Handle::current()), 1).unwrap();
        let (local, region) = crate::local::tests::cache();
        let shared = on(&MemoryStore::new(), &runtime, &local);
        let works = async || {
            let commands = vec![shared.commands().generation(&region, 0)];
            let replies = shared.ask_now(Lane::Lookups, commands).await;
            (replies[0].is_some(), local.trust().holds_at(runtime.now(), false))
        };
        assert_eq!(works().await, (false, false));
        connect(&shared).await;
        assert_eq!(works().await, (true, true));
    }
}
