//! Builds the parts of one node, and starts and stops their tasks.

mod bindings;
mod lifecycle;

use std::sync::Arc;
use tokio::runtime::Handle;

pub(crate) use bindings::{Binding, Bindings, Configured};

use crate::{
    codec::AnyCodec,
    local::{CacheRef, L1Factory, LocalCache},
    outbox::Outbox,
    policy::PendingAudits,
    protocol::{Moment, Partitions},
    read::{Flights, Reader},
    runtime::Runtime,
    settings::{BuildError, Role, Settings},
    shared::{Names, Router, SharedCache},
    telemetry::{FeedHealth, FeedRole, Health, NodeCounters, RegionStats, Stats},
    write::WriteQueue,
};

/// What a node is built from.
pub(crate) struct Blueprint {
    pub app: String,
    pub settings: Settings,
    pub configured: Configured,
    pub l1_store: L1Factory,
    pub l2: Option<(Router, Names)>,
    pub outbox: Box<dyn Outbox>,
    pub codec: AnyCodec,
    pub runtime: Option<Handle>,
    pub share_runtime: bool,
    #[cfg(feature = "follow-postgres")]
    pub feed: Option<crate::follow::Feed>,
}

/// One node. Users' handles hold it, and its tasks hold only their parts, so dropping it stops it.
pub(crate) struct Engine {
    pub reader: Arc<Reader>,
    pub bindings: Arc<Bindings>,
    counters: Arc<NodeCounters>,
    audits: Arc<PendingAudits>,
    #[cfg(feature = "follow-postgres")]
    follower: Option<Arc<crate::follow::Follower>>,
}

impl Engine {
    /// The node lasts until it is stopped, or until the guard is dropped before [`start`](Self::start).
    pub fn new(blueprint: Blueprint) -> Result<(Self, lifecycle::Running), BuildError> {
        let Blueprint {
            app,
            settings,
            configured,
            l1_store,
            l2,
            outbox,
            codec,
            runtime,
            share_runtime,
            #[cfg(feature = "follow-postgres")]
            feed,
        } = blueprint;
        let uses_callers = share_runtime && runtime.is_none() && l2.is_some();
        let (runtime, running) = Runtime::start(runtime, settings.seed)?;
        if uses_callers {
            runtime.share_current_runtime();
        }
        let partitions = l2.as_ref().map_or(Partitions::ONE, |(router, _)| router.partitions());
        let (local, counters) =
            (Arc::new(LocalCache::new(&app, partitions, &settings, l1_store)), Arc::default());
        let shared =
            l2.map(|l2| Arc::new(SharedCache::new(&runtime, &local, &counters, &settings, l2)));
        if shared.is_none() {
            // There is no other node to hear from.
            local.extend_trust(|_| Some(Moment::NEVER));
        }
        let writes =
            Arc::new(WriteQueue::new(&runtime, &local, shared.as_ref(), &settings, outbox));
        let flights = Arc::new(Flights::new(&local, shared.as_ref()));
        let (has_l2, defaults, codec) = (shared.is_some(), settings.regions, Arc::new(codec));
        let cache = CacheRef { local: Arc::downgrade(&local), runtime: Arc::clone(&runtime) };
        let reader =
            Arc::new(Reader { runtime, local, cache, shared, writes, flights, codec, settings });
        let audits = Arc::new(PendingAudits::new(&reader));
        let bindings =
            Arc::new(Bindings::new(&reader.local, &audits, &defaults, configured, has_l2));
        #[cfg(feature = "follow-postgres")]
        let follower =
            feed.map(|feed| Arc::new(crate::follow::Follower::new(&reader, &counters, feed)));
        Ok((
            Self {
                reader,
                bindings,
                counters,
                audits,
                #[cfg(feature = "follow-postgres")]
                follower,
            },
            running,
        ))
    }

    pub fn stats(&self) -> Stats {
        stats(&self.reader, &self.counters)
    }

    pub fn health(&self) -> Health {
        let health = health(&self.reader);
        #[cfg(feature = "follow-postgres")]
        if let Some((feed, follower)) = health.feed.zip(self.follower.as_ref()) {
            return Health { feed: Some(FeedHealth { role: follower.role(), ..feed }), ..health };
        }
        health
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.reader.runtime.stopping().cancel();
    }
}

fn stats(Reader { runtime, local, shared, writes, .. }: &Reader, counters: &NodeCounters) -> Stats {
    let l2_queue_depth = shared.as_ref().map_or(0, |shared| shared.router().queue_depth()) as u64;
    let mut stats =
        Stats { task_restarts: runtime.restarts(), l2_queue_depth, ..counters.snapshot() };
    let pending = writes.pending_by_region();
    for region in local.regions() {
        let outbox_depth = pending.get(&region.id).copied().unwrap_or(0);
        let list = if region.role == Role::Tag { &mut stats.tags } else { &mut stats.regions };
        list.insert(region.name, RegionStats { outbox_depth, ..region.stats() });
    }
    stats
}

fn health(Reader { runtime, local, shared, writes, settings, .. }: &Reader) -> Health {
    let (trust, now) = (local.trust(), runtime.now());
    let (running, l1_trusted) = (!runtime.stopping().is_cancelled(), trust.holds_at(now, false));
    let feed = (!settings.followed.is_empty()).then(|| FeedHealth {
        lag: now.since(trust.feed_until - settings.max_staleness),
        behind: trust.feed_until <= now,
        role: FeedRole::Listener,
    });
    let l2_up = shared.as_ref().map(|shared| shared.router().is_up());
    Health {
        running,
        degraded: !running
            || l2_up == Some(false)
            || !l1_trusted
            || feed.is_some_and(|feed| feed.behind),
        l2_up: l2_up == Some(true) && !runtime.is_closed(),
        l2_refused: shared.as_ref().is_some_and(|shared| shared.router().refusal().is_some()),
        l1_trusted,
        pending_writes: writes.pending(),
        feed,
    }
}
