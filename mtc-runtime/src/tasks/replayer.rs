//! Drains the outbox, and does the other work that falls due with time.

use std::sync::Arc;

use crate::{
    node::{Link, Node},
    outbox::{self, OutboxError, OutboxRow},
    protocol::{Change, Id, Target},
};

pub(super) async fn run(node: Arc<Node>) {
    let mut failing = false;
    loop {
        let _ =
            tokio::time::timeout(node.settings.replay_interval, node.replay_now.notified()).await;
        let any_up = |link: &&Link| link.routes.load().servers.iter().any(|server| server.is_up());
        if let Some(link) = node.link.as_ref().filter(any_up) {
            let outcome = Run::new(&node, link).drain().await;
            if let (Err(error), false) = (&outcome, failing) {
                tracing::warn!("cannot read the outbox, so writes stay pending: {error}");
            }
            failing = outcome.is_err();
        }
        node.resolve_doubts(node.now()).await;
        // A store that tidies up as it is used would keep expired entries while it is idle.
        for region in node.regions.all() {
            region.local.usage();
        }
    }
}

/// A write, with its floor.
type Fence = (Target, Option<i64>);

struct Run<'a> {
    node: &'a Node,
    link: &'a Link,
    /// By partition: whether every write so far has got there. One that has not waits for the next run.
    reached: Vec<bool>,
    counted: bool,
}

impl<'a> Run<'a> {
    fn new(node: &'a Node, link: &'a Link) -> Self {
        let routes = link.routes.load();
        let up = |partition| routes.owner(partition).is_some_and(|server| server.is_up());
        Self { node, link, reached: (0..link.partitions.count()).map(up).collect(), counted: false }
    }

    fn reaches(&self, id: Id) -> bool {
        self.reached[self.link.partitions.of(id)]
    }

    async fn drain(mut self) -> Result<(), OutboxError> {
        let Node { outbox, pending, settings, counters, .. } = self.node;
        // Marks are made after their saves, so the outbox now has every one up to this number.
        let (up_to, overflowed) = pending.owed();
        self.replay(overflowed.into_iter().map(|part| (part, None)).collect()).await;
        pending.settle_overflowed(up_to, |id| self.reaches(id));
        let mut after = 0;
        while self.reached.contains(&true) {
            let fetch = outbox.fetch(after, settings.replay_batch);
            let rows = outbox::bounded(outbox::deadline(), fetch).await?;
            let Some(last) = rows.last().filter(|last| last.sequence > after) else { break };
            after = last.sequence;
            let read = |row: &OutboxRow| {
                Some((row.sequence, (Target::from_subject(&row.subject)?, row.floor)))
            };
            let writes: Vec<_> = rows.iter().filter_map(read).collect();
            counters.replay_skipped.add((rows.len() - writes.len()) as u64);
            self.replay_rows(writes).await?;
        }
        pending.settle_saved(up_to, |id| self.reaches(id));
        Ok(())
    }

    async fn replay_rows(&mut self, rows: Vec<(u64, Fence)>) -> Result<(), OutboxError> {
        let Node { outbox, partitions, .. } = self.node;
        let parts = |&(_, (target, floor)): &(u64, Fence)| {
            partitions.split(target).map(move |part| (part, floor))
        };
        self.replay(rows.iter().flat_map(parts).collect()).await;
        let mut done = Vec::new();
        for row in &rows {
            let (reached, left): (Vec<_>, Vec<_>) =
                parts(row).partition(|(part, _)| self.reaches(part.id()));
            if reached.is_empty() {
                continue;
            }
            // A clear that waits for one server must not empty the others again at each run.
            for (part, floor) in left {
                outbox::bounded(outbox::deadline(), outbox.save(&part.to_subject(), floor)).await?;
            }
            done.push(row.0);
        }
        if done.is_empty() {
            return Ok(());
        }
        outbox::bounded(outbox::deadline(), outbox.acknowledge(&done)).await
    }

    /// A replay leaves a fence and never a value: L2 may have forgotten something newer meanwhile.
    async fn replay(&mut self, mut writes: Vec<Fence>) {
        writes.retain(|(target, _)| self.reaches(target.id()));
        if writes.is_empty() {
            return;
        }
        let node = self.node;
        node.counters.replay_runs.add((!std::mem::replace(&mut self.counted, true)).into());
        node.counters.replay_fetched.add(writes.len() as u64);
        let fences = writes.iter().map(|&(target, floor)| (target, Change::Invalidate { floor }));
        let commands = node.write_commands(self.link, fences.collect());
        let replies =
            node.exchange(self.link, &commands, node.now(), node.settings.l2_timeout).await;
        for ((target, _), reply) in writes.iter().zip(&replies[commands.len() - writes.len()..]) {
            if reply.is_some() {
                // The node ignores its own messages, and a shared outbox holds other nodes' writes too.
                node.forget(*target);
                node.counters.replay_applied.bump();
            } else {
                self.reached[node.partitions.of(target.id())] = false;
                node.counters.replay_failed.bump();
            }
        }
    }
}
