//! The commands that a node sends.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{Link, Node, RegionState, exchange::ROUND_TRIP_COMMANDS};
use crate::{
    clock::millis,
    l2::Command,
    protocol::{Change, Id, Message, Op, Target, Token},
};

/// A generation that lapses empties its region, so it far outlasts the entries.
const LEAST_GENERATION_LIFE: Duration = Duration::from_hours(24);

impl Link {
    pub fn on_entry(&self, id: Id, op: Op) -> Command {
        self.command("data", id, op)
    }

    pub fn entry_key(&self, id: Id) -> String {
        self.key("data", id)
    }

    fn on_generation(&self, id: Id, op: Op) -> Command {
        self.command("gen", id, op)
    }

    fn command(&self, kind: &str, id: Id, op: Op) -> Command {
        Command { partition: self.partitions.of(id), ..Command::new(self.key(kind, id), op) }
    }

    fn key(&self, kind: &str, id: Id) -> String {
        let mut key = String::with_capacity(self.prefix.len() + 64);
        key.extend([&self.prefix, ":", kind, ":"]);
        id.append_to(&mut key);
        key.push_str(&self.key_suffixes[self.partitions.of(id)]);
        key
    }

    pub fn heartbeat_channel(&self, node: Token) -> String {
        format!("{}:{:016x}", self.channel, node.0)
    }
}

impl Node {
    /// For the server of `partition`, which is to honour the generations of the terms in `inherits`.
    pub fn heartbeat(
        &self,
        link: &Link,
        partition: usize,
        message: Message,
        inherits: Vec<u64>,
    ) -> Command {
        let id = link.partitions.nth_part(Id::application(&self.app), partition);
        let message = Some((link.heartbeat_channel(self.id).into(), message.encode()));
        Command { message, ..link.command("heartbeat", id, Op::Ping { inherits }) }
    }

    pub fn generation_command(
        &self,
        link: &Link,
        region: &RegionState,
        partition: usize,
    ) -> Command {
        let keep_for = millis(region.settings.ttl.max(LEAST_GENERATION_LIFE));
        let part = link.partitions.nth_part(region.id, partition);
        link.on_generation(part, Op::Generation { fresh: self.token(), keep_for })
    }

    /// Asks for the generation of a tag, which is to outlast an entry that has `ttl` to live.
    pub fn tag_command(&self, link: &Link, tag: Id, ttl: Duration) -> Command {
        link.on_generation(
            tag,
            Op::Generation { fresh: self.token(), keep_for: millis(ttl).max(1) },
        )
    }

    /// Names the generation that is replaced along with that of any tag in the partition.
    pub fn any_tag(&self, partition: usize) -> Id {
        self.partitions.nth_part(Id::application(&self.app), partition)
    }

    pub fn any_tag_command(&self, link: &Link, partition: usize) -> Command {
        self.tag_command(link, self.any_tag(partition), LEAST_GENERATION_LIFE)
    }

    /// Ends with one command for each write, whose target is within one partition.
    ///
    /// A load learns some tags only from its value. The generation that a partition's tags share is
    /// replaced ahead of theirs, so that a load which finds it unchanged knows that it has missed no write.
    pub fn write_commands(&self, link: &Link, writes: Vec<(Target, Change)>) -> Vec<Command> {
        let tags = writes.iter().filter(|(target, _)| matches!(target, Target::Tag { .. }));
        let tagged: BTreeSet<_> = tags.map(|(tag, _)| link.partitions.of(tag.id())).collect();
        let any_tag = tagged.into_iter().map(|partition| {
            let (fresh, keep_for) = (self.token(), millis(LEAST_GENERATION_LIFE));
            link.on_generation(self.any_tag(partition), Op::Rotate { fresh, keep_for, settle: 0 })
        });
        let writes =
            writes.into_iter().map(|(target, change)| self.write_command(link, target, change));
        any_tag.chain(writes).collect()
    }

    /// Every write is announced, also one that will lose: a load may have stored its version first,
    /// while a peer's L1 is older still.
    fn write_command(&self, link: &Link, target: Target, change: Change) -> Command {
        let region = self.regions.by_id(target.region());
        let settings = region.map_or(self.settings.regions, |region| region.settings);
        let settle = millis(self.settings.settle);
        let rotate = |life| {
            let (fresh, keep_for) = (self.token(), millis(life));
            (link.on_generation(target.id(), Op::Rotate { fresh, keep_for, settle }), fresh)
        };
        let (command, generation) = match target {
            Target::Key { key, .. } => {
                let fence_for = millis(settings.tombstone_ttl);
                (link.on_entry(key, Op::Write { change, fence_for, settle }), Token::NONE)
            }
            Target::Region { .. } => rotate(settings.ttl.max(LEAST_GENERATION_LIFE)),
            Target::Tag { .. } => rotate(settings.ttl),
        };
        let message = Message::Written { sender: self.id, target, generation };
        let message = Some((Arc::clone(&link.channel), message.encode()));
        Command { message, target: Some(target), ..command }
    }

    /// For commands that nobody waits for, and that may be lost.
    pub fn send_unawaited(self: &Arc<Self>, commands: Vec<Command>) {
        if commands.is_empty() {
            return;
        }
        let node = Arc::clone(self);
        self.executor.spawn(async move {
            let (link, limit) = (node.link.as_ref()?, node.settings.l2_timeout);
            Some(node.exchange(link, &commands, node.now(), limit).await)
        });
    }

    /// Extends leases, or with a zero span releases them. Nobody waits for it.
    pub fn renew(self: &Arc<Self>, leases: impl IntoIterator<Item = (Id, Token)>, span: Duration) {
        let leases: Vec<_> = leases.into_iter().collect();
        if leases.is_empty() {
            return;
        }
        let node = Arc::clone(self);
        self.executor.spawn(async move {
            let link = node.link.as_ref()?;
            let renewal =
                |&(id, lease)| link.on_entry(id, Op::Renew { lease, lease_for: millis(span) });
            let commands: Vec<_> = leases.iter().map(renewal).collect();
            let replies =
                node.exchange(link, &commands, node.now(), node.settings.l2_timeout).await;
            let routes = link.routes.load();
            for (lease, reply) in leases.into_iter().zip(replies) {
                if let (None, Duration::ZERO, Some(server)) =
                    (reply, span, routes.owner(link.partitions.of(lease.0)))
                {
                    let mut unreleased = server.unreleased.lock();
                    if unreleased.len() < ROUND_TRIP_COMMANDS {
                        unreleased.push(lease);
                    }
                }
            }
            Some(())
        });
    }
}
