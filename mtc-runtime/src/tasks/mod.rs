//! A node's background tasks, from start-up to shutdown.

mod handover;
mod heartbeat;
mod keeper;
mod listener;
mod locator;
mod replayer;

use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::DropGuard;

use crate::{
    clock::Moment,
    l2::L2Error,
    node::{Link, Node, Server, bounded},
    outbox,
};

/// Starts the tasks and waits for L2's first answer. Fails only if L2 refuses the settings.
pub(crate) async fn start(node: &Arc<Node>, running: DropGuard) -> Result<(), String> {
    node.executor.spawn_main(run(Open(Arc::clone(node)), running));
    node.executor.spawn(keeper::run(Arc::clone(node)));
    node.executor.spawn(replayer::run(Arc::clone(node)));
    #[cfg(feature = "metrics")]
    node.executor.spawn(crate::telemetry::export(Arc::clone(node)));
    let Some(link) = &node.link else { return Ok(()) };
    for server in &link.routes.load().servers {
        serve(node, server, None);
    }
    node.executor.spawn(locator::run(Arc::clone(node)));
    node.executor.within(node.settings.connect_timeout, first_answers(link)).await;
    let failures = link
        .routes
        .load()
        .servers
        .iter()
        .flat_map(|server| server.health.borrow().failures())
        .collect::<Vec<_>>();
    for failure in failures.into_iter().chain(link.located.borrow().failure.clone()) {
        if let L2Error::Refused(refusal) = failure {
            return Err(refusal);
        }
    }
    Ok(())
}

async fn first_answers(link: &Link) {
    let mut located = link.located.subscribe();
    let _ = located.wait_for(|located| located.at.is_some() || located.failure.is_some()).await;
    for server in &link.routes.load_full().servers {
        let mut health = server.health.subscribe();
        let _ = health
            .wait_for(|health| {
                (health.up && health.heard_at.is_some()) || !health.failures().is_empty()
            })
            .await;
    }
}

/// Keeps up the connections to one server, until a little after it has retired.
fn serve(node: &Arc<Node>, server: &Arc<Server>, predecessor: Option<Arc<Server>>) {
    let (owner, server) = (Arc::clone(node), Arc::clone(server));
    node.executor.spawn(async move {
        let (node, link) = (&owner, owner.link.as_ref()?);
        let heartbeats = async {
            let beating = heartbeat::run(node, link, &server, predecessor);
            server.retired.run_until_cancelled(beating).await;
            // Time for its successor to connect and to take over.
            sleep(node.settings.connect_timeout + 2 * node.settings.l2_timeout).await;
        };
        tokio::select! {
            biased;
            () = listener::run(node, link, &server) => {}
            () = heartbeats => {}
        }
        disconnect(node, &server).await;
        Some(())
    });
}

async fn disconnect(node: &Node, server: &Server) {
    let disconnect = async {
        server.store.disconnect().await;
        Ok(())
    };
    let _ = bounded(node.settings.l2_timeout, disconnect).await;
}

/// Closes the node when the main task ends, also if a borrowed runtime drops it.
struct Open(Arc<Node>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

async fn run(open: Open, _running: DropGuard) {
    let node = Arc::clone(&open.0);
    node.stopping.cancelled().await;
    if let Some(link) = &node.link {
        drain(&node, link).await;
    }
    drop(open);
    node.executor.close().await;
    if let Some(link) = &node.link {
        join_all(link.routes.load_full().servers.iter().map(|server| disconnect(&node, server)))
            .await;
        if let Some(topology) = &link.topology {
            topology.disconnect().await;
        }
    }
    let closing = async {
        node.outbox.close().await;
        Ok(())
    };
    let _ = outbox::bounded(outbox::deadline(), closing).await;
    for region in node.regions.all() {
        region.local.end_era();
        region.local.sweep(Moment::NEVER);
    }
}

/// Waits until every write has reached a server that was the primary, or the deadline.
async fn drain(node: &Arc<Node>, link: &Link) {
    let (limit, began) = (node.settings.shutdown_timeout, Instant::now());
    // A second invalidation that is not due in time is better sent early than never.
    let last_call = began + limit.saturating_sub(2 * node.settings.l2_timeout).max(limit / 2);
    let drained = async {
        // A write is pending before it gives up its token, so this order misses none.
        let idle = || node.writes.is_empty() && node.pending.len() == 0;
        // Learning of a new primary makes recent writes pending again.
        while !idle() || link.has_unconfirmed_writes() || !idle() {
            link.locate_now.notify_one();
            let early = Instant::now() >= last_call;
            node.resolve_doubts(if early { Moment::NEVER } else { node.now() }).await;
            sleep(Duration::from_millis(10)).await;
        }
    };
    node.replay_now.notify_one();
    if timeout_at(began + limit, drained).await.is_err() {
        tracing::error!(
            writes = node.writes.len() + node.pending.len(),
            "shutting down with writes that have not reached L2; other nodes may serve what they \
             replaced until its TTL"
        );
    }
}
