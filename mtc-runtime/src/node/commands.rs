//! The commands that a node sends, and a caller's way to send them.

use std::{sync::Arc, time::Duration};

use super::{Link, Node, RegionState};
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

    /// Every write is announced, also one that will lose: a load may have stored its version first,
    /// while a peer's L1 is older still.
    pub fn write_command(&self, link: &Link, target: Target, change: Change) -> Command {
        let region = self.regions.by_id(target.region());
        let settings = region.map_or(self.settings.regions, |region| region.settings);
        let settle = millis(self.settings.settle);
        let (command, generation) = match target {
            Target::Key { key, .. } => {
                let fence_for = millis(settings.tombstone_ttl);
                (link.on_entry(key, Op::Write { change, fence_for, settle }), Token::NONE)
            }
            Target::Region(id) => {
                let (fresh, keep_for) =
                    (self.token(), millis(settings.ttl.max(LEAST_GENERATION_LIFE)));
                (link.on_generation(id, Op::Rotate { fresh, keep_for, settle }), fresh)
            }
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
        self.link.as_ref().filter(|link| link.admits())?;
        let (node, limit) = (Arc::clone(self), *budget);
        let exchange = self.executor.spawn(async move {
            let began = node.now();
            let replies = node.link.as_ref()?.exchange(&commands, limit).await;
            Some((replies, node.now().since(began)))
        });
        let (replies, took) = exchange.await.ok()???;
        *budget = limit.saturating_sub(took);
        replies
    }

    /// Extends leases, or with a zero span releases them. Nobody waits: a lease lapses by itself.
    pub fn renew(self: &Arc<Self>, leases: impl IntoIterator<Item = (Id, Token)>, span: Duration) {
        let Some(link) = self.link.as_ref().filter(|link| link.admits()) else { return };
        let renewal = |(id, lease)| link.on_entry(id, Op::Renew { lease, lease_for: millis(span) });
        let commands: Vec<_> = leases.into_iter().map(renewal).collect();
        if !commands.is_empty() {
            let node = Arc::clone(self);
            self.executor.spawn(async move {
                node.link.as_ref()?.exchange(&commands, node.settings.l2_timeout).await
            });
        }
    }
}
