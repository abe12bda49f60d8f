//! The commands that a node sends, and a caller's way to send them.

use std::{sync::Arc, time::Duration};

use super::{
    Link, Node, RegionState,
    link::{ROUND_TRIP_COMMANDS, round_trips},
};
use crate::{
    clock::millis,
    l2::{Command, Reply},
    protocol::{Change, Id, Message, Op, Target, Token},
};

/// A generation that lapses empties its region, so it far outlasts the entries.
const LEAST_GENERATION_LIFE: Duration = Duration::from_hours(24);

impl Link {
    pub fn on_entry(&self, id: Id, op: Op) -> Command {
        Command { key: format!("{}:data:{id}", self.prefix), op, message: None }
    }

    fn on_generation(&self, id: Id, op: Op) -> Command {
        Command { key: format!("{}:gen:{id}", self.prefix), op, message: None }
    }

    pub fn heartbeat_channel(&self, node: Token) -> String {
        format!("{}:{:016x}", self.channel, node.0)
    }

    pub fn heartbeat(&self, node: Token, message: Message) -> Command {
        let message = Some((self.heartbeat_channel(node).into(), message.encode()));
        Command { key: format!("{}:heartbeat", self.prefix), op: Op::Ping, message }
    }
}

impl Node {
    pub fn generation_command(&self, link: &Link, region: &RegionState) -> Command {
        let keep_for = millis(region.settings.ttl.max(LEAST_GENERATION_LIFE));
        link.on_generation(region.id, Op::Generation { fresh: self.token(), keep_for })
    }

    /// Asks for the generation of a tag, which is to outlast an entry that has `ttl` to live.
    pub fn tag_command(&self, link: &Link, tag: Id, ttl: Duration) -> Command {
        link.on_generation(
            tag,
            Op::Generation { fresh: self.token(), keep_for: millis(ttl).max(1) },
        )
    }

    pub fn any_tag_command(&self, link: &Link) -> Command {
        self.tag_command(link, Id::any_tag(&self.app), LEAST_GENERATION_LIFE)
    }

    /// Ends with one command for each write.
    ///
    /// A load learns some tags only from its value. The generation that all tags share is replaced
    /// ahead of theirs, so that a load which finds it unchanged knows that it has missed no write.
    pub fn write_commands(&self, link: &Link, writes: Vec<(Target, Change)>) -> Vec<Command> {
        let any_tag = writes.iter().any(|(target, _)| matches!(target, Target::Tag { .. }));
        let any_tag = any_tag.then(|| {
            let (fresh, keep_for) = (self.token(), millis(LEAST_GENERATION_LIFE));
            link.on_generation(Id::any_tag(&self.app), Op::Rotate { fresh, keep_for, settle: 0 })
        });
        let writes =
            writes.into_iter().map(|(target, change)| self.write_command(link, target, change));
        any_tag.into_iter().chain(writes).collect()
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
            Target::Region(_) => rotate(settings.ttl.max(LEAST_GENERATION_LIFE)),
            Target::Tag { .. } => rotate(settings.ttl),
        };
        let message = Message::Written { sender: self.id, target, generation };
        Command { message: Some((Arc::clone(&link.channel), message.encode())), ..command }
    }

    /// One round trip for a caller on any thread, taken from the time that its call has left.
    pub async fn ask(
        self: &Arc<Self>,
        commands: Vec<Command>,
        budget: &mut Duration,
    ) -> Option<Vec<Reply>> {
        self.link.as_ref().filter(|link| link.admits() && self.executor.can_be_awaited())?;
        let (node, limit) = (Arc::clone(self), *budget);
        let round_trips = u32::try_from(round_trips(&commands).count()).ok()?.max(1);
        let exchange = self.executor.spawn(async move {
            let began = node.now();
            let replies = node.link.as_ref()?.exchange(&commands, limit).await;
            Some((replies, node.now().since(began)))
        });
        let (replies, took) = exchange.await.ok()???;
        *budget = limit.saturating_sub(took / round_trips);
        replies
    }

    /// Extends leases, or with a zero span releases them. Nobody waits for it.
    pub fn renew(self: &Arc<Self>, leases: impl IntoIterator<Item = (Id, Token)>, span: Duration) {
        let (leases, node): (Vec<_>, _) = (leases.into_iter().collect(), Arc::clone(self));
        if leases.is_empty() {
            return;
        }
        self.executor.spawn(async move {
            let link = node.link.as_ref()?;
            let renewal =
                |&(id, lease)| link.on_entry(id, Op::Renew { lease, lease_for: millis(span) });
            let commands: Vec<_> = leases.iter().map(renewal).collect();
            if link.exchange(&commands, node.settings.l2_timeout).await.is_none() && span.is_zero()
            {
                let mut unreleased = link.unreleased.lock();
                let room = ROUND_TRIP_COMMANDS.saturating_sub(unreleased.len());
                unreleased.extend(leases.into_iter().take(room));
            }
            Some(())
        });
    }
}
