//! A node's background tasks, from start-up to shutdown.

mod heartbeat;
mod keeper;
mod listener;
mod replayer;

use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::DropGuard;

use crate::{
    clock::Moment,
    l2::L2Error,
    node::{Link, Node, bounded},
    outbox,
};

/// Starts the tasks and waits for L2's first answer. Fails only if L2 refuses the settings.
pub(crate) async fn start(node: &Arc<Node>, running: DropGuard) -> Result<(), String> {
    node.executor.spawn_main(run(Open(Arc::clone(node)), running));
    node.executor.spawn(keeper::run(Arc::clone(node)));
    node.executor.spawn(replayer::run(Arc::clone(node)));
    let Some(link) = &node.link else { return Ok(()) };
    node.executor.spawn(listener::run(Arc::clone(node)));
    node.executor.spawn(heartbeat::run(Arc::clone(node)));
    match node.executor.within(node.settings.connect_timeout, first_answer(link)).await.flatten() {
        Some(L2Error::Refused(refusal)) => Err(refusal),
        _ => Ok(()),
    }
}

async fn first_answer(link: &Link) -> Option<L2Error> {
    let mut health = link.health.subscribe();
    let health = health.wait_for(|health| (health.up && health.heard) || health.failure.is_some());
    health.await.ok()?.failure.clone()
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
    if node.link.is_some() {
        drain(&node).await;
    }
    drop(open);
    node.executor.close().await;
    if let Some(link) = &node.link {
        let disconnect = async {
            link.store.disconnect().await;
            Ok(())
        };
        let _ = bounded(node.settings.l2_timeout, disconnect).await;
    }
    let closing = async {
        node.outbox.close().await;
        Ok(())
    };
    let _ = outbox::bounded(outbox::deadline(), closing).await;
    for region in node.regions.all() {
        region.begin_era(None);
    }
}

/// Waits until every write has reached L2, or the deadline.
async fn drain(node: &Arc<Node>) {
    let (limit, began) = (node.settings.shutdown_timeout, Instant::now());
    // A second invalidation that is not due in time is better sent early than never.
    let last_call = began + limit.saturating_sub(2 * node.settings.l2_timeout).max(limit / 2);
    let drained = async {
        // A write is pending before it gives up its token, so this order misses none.
        while !(node.writes.is_empty() && node.pending.len() == 0) {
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
