//! Drains the outbox, and does the other work that falls due with time.

use std::sync::Arc;

use crate::{
    node::{Link, Node},
    outbox::{self, OutboxError},
    protocol::{Change, Target},
};

pub(super) async fn run(node: Arc<Node>) {
    let mut failing = false;
    loop {
        let _ =
            tokio::time::timeout(node.settings.replay_interval, node.replay_now.notified()).await;
        if let Some(link) = node.link.as_ref().filter(|link| link.is_up()) {
            let outcome = Run { node: &node, link, counted: false }.drain().await;
            if let (Err(Stop::Outbox(error)), false) = (&outcome, failing) {
                tracing::warn!("cannot read the outbox, so writes stay pending: {error}");
            }
            failing = matches!(outcome, Err(Stop::Outbox(_)));
        }
        node.resolve_doubts(node.now()).await;
        // A store that tidies up as it is used would keep expired entries while it is idle.
        for region in node.regions.all() {
            region.local.usage();
        }
    }
}

enum Stop {
    L2,
    Outbox(OutboxError),
}

struct Run<'a> {
    node: &'a Node,
    link: &'a Link,
    counted: bool,
}

impl Run<'_> {
    async fn drain(mut self) -> Result<(), Stop> {
        let Node { outbox, pending, settings, counters, .. } = self.node;
        // Marks are made after their saves, so the outbox now has every one up to this number.
        let (up_to, overflowed) = pending.owed();
        self.replay(overflowed.into_iter().map(|whole| (whole, None)).collect()).await?;
        pending.settle_overflowed(up_to);
        let mut after = 0;
        loop {
            let fetch = outbox.fetch(after, settings.replay_batch);
            let rows = outbox::bounded(outbox::deadline(), fetch).await.map_err(Stop::Outbox)?;
            let Some(last) = rows.last().filter(|last| last.sequence > after) else { break };
            after = last.sequence;
            let (sequences, writes): (Vec<_>, Vec<_>) = rows
                .iter()
                .filter_map(|row| {
                    Some((row.sequence, (Target::from_subject(&row.subject)?, row.floor)))
                })
                .unzip();
            counters.replay_skipped.add((rows.len() - writes.len()) as u64);
            self.replay(writes).await?;
            let acknowledge = outbox.acknowledge(&sequences);
            outbox::bounded(outbox::deadline(), acknowledge).await.map_err(Stop::Outbox)?;
        }
        pending.settle_saved(up_to);
        Ok(())
    }

    /// A replay leaves a fence and never a value: L2 may have forgotten something newer meanwhile.
    async fn replay(&mut self, writes: Vec<(Target, Option<i64>)>) -> Result<(), Stop> {
        let (node, count) = (self.node, writes.len() as u64);
        if writes.is_empty() {
            return Ok(());
        }
        node.counters.replay_runs.add((!std::mem::replace(&mut self.counted, true)).into());
        node.counters.replay_fetched.add(count);
        let fences = writes.iter().map(|&(target, floor)| (target, Change::Invalidate { floor }));
        let commands = node.write_commands(self.link, fences.collect());
        if self.link.exchange(&commands, node.settings.l2_timeout).await.is_none() {
            node.counters.replay_failed.add(count);
            return Err(Stop::L2);
        }
        // The node ignores its own messages, and a shared outbox holds other nodes' writes too.
        for (target, _) in writes {
            node.forget(target);
        }
        node.counters.replay_applied.add(count);
        Ok(())
    }
}
