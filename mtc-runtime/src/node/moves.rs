//! What a node does when partitions get another server, or their server another term.

use std::{collections::BTreeMap, sync::Arc};
use tokio::time::timeout;

use super::{Intent, Link, Node, Routes, Server};
use crate::{
    clock::Moment,
    protocol::{Change, Target},
};

impl Node {
    /// How far back a server's journals have to reach, given when it was last known as a primary.
    /// Other nodes may have been told of its successor somewhat before that.
    pub fn journals_begin(&self, primary_as_of: Moment) -> Moment {
        primary_as_of - self.settings.settle.max(2 * self.settings.max_staleness)
    }

    /// Voids what depends on the `lost` partitions, and takes the new `routes`, if there are any.
    ///
    /// A deposed primary may have gone on taking this node's writes while other nodes filled its
    /// successor, so those writes are sent again, as invalidations. They are pending before any call
    /// can use the new routes.
    pub fn reroute(self: &Arc<Self>, link: &Link, routes: Option<Arc<Routes>>, lost: &[Loss<'_>]) {
        let partitions: Vec<_> = lost.iter().flat_map(|loss| loss.partitions.clone()).collect();
        link.note_move(&partitions, Moment::NEVER);
        let intents: Vec<_> = lost.iter().flat_map(|loss| self.at_risk(loss)).collect();
        let holds = self.withhold(&intents);
        if let Some(routes) = routes {
            link.routes.store(routes);
        }
        link.note_move(&partitions, self.now().next());
        // What the old servers announced last may never arrive.
        self.resync();
        self.counters.resyncs.bump();

        let (node, routes) = (Arc::clone(self), link.routes.load_full());
        self.executor.spawn(async move {
            let successors_up = async {
                for server in partitions.iter().filter_map(|partition| routes.owner(*partition)) {
                    let _ = server.health.subscribe().wait_for(|health| health.up).await;
                }
            };
            let _ = timeout(node.settings.connect_timeout, successors_up).await;
            node.deliver(node.link.as_ref()?, intents, node.settings.l2_timeout).await;
            drop(holds);
            node.replay_now.notify_one();
            Some(())
        });
    }

    fn at_risk(&self, loss: &Loss<'_>) -> Vec<Intent> {
        let mut writes = BTreeMap::<Target, Option<i64>>::new();
        let journal = loss.server.taken.lock();
        let taken = journal.since(self.journals_begin(loss.as_of));
        let all_known = taken.map(|taken| writes.extend(taken.copied())).is_some();
        // A partition may come back to a server whose generations it still has, by way of one that
        // lost writes. It is cold after resharding in any case.
        if !all_known || loss.resharded {
            let wholes = self.regions.all().into_iter().map(|region| region.whole());
            writes.extend(
                wholes.flat_map(|whole| self.partitions.split(whole)).map(|part| (part, None)),
            );
        }
        writes.retain(|target, _| loss.partitions.contains(&self.partitions.of(target.id())));
        let intents = writes.into_iter().filter_map(|(target, floor)| {
            let region = self.regions.by_id(target.region())?;
            let intent = Intent::invalidation(region, target, self.writes.token());
            Some(Intent { change: Change::Invalidate { floor }, ..intent })
        });
        intents.collect()
    }
}

/// Partitions that a server no longer has, or has in another term.
pub(crate) struct Loss<'a> {
    pub server: &'a Server,
    pub partitions: Vec<usize>,
    /// The last moment at which it is known to have had them.
    pub as_of: Moment,
    /// Whether they went to a server that was a primary already.
    pub resharded: bool,
}
