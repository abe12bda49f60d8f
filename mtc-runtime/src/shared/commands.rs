//! The commands that a node sends.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    local::{LocalCache, RegionState},
    protocol::{Change, Id, IntentChanges, Message, Op, Partitions, Target, Token, millis},
    runtime::Runtime,
    settings::Settings,
    store::{Command, PlainLookup},
};

/// A generation that lapses empties its region, so it far outlasts the entries.
const LEAST_GENERATION_LIFE: Duration = Duration::from_secs(24 * 3_600);

/// A message of the node's own that comes back after this many others is taken for a peer's, which costs a miss.
const REMEMBERED_SENDERS: u64 = 1 << 12;

/// How keys and channels are named.
pub(crate) struct Names {
    pub prefix: String,
    pub channel: Arc<str>,
    pub feed_channel: Option<Arc<str>>,
    /// By partition.
    pub key_suffixes: Vec<String>,
}

pub(crate) struct Commands {
    runtime: Arc<Runtime>,
    local: Arc<LocalCache>,
    settings: Settings,
    names: Names,
    partitions: Partitions,
    application: Id,
    heartbeat_channel: String,
    /// Each round trip of writes has a sender of its own, as processes that are restored from one snapshot
    /// would share a lasting one. A sender's low bits are its place here.
    senders: Box<[AtomicU64]>,
    sent: AtomicU64,
}

impl Commands {
    pub(super) fn new(
        runtime: &Arc<Runtime>,
        local: &Arc<LocalCache>,
        settings: &Settings,
        names: Names,
    ) -> Self {
        let (partitions, application) = (local.partitions(), Id::application(local.app()));
        let (runtime, local) = (Arc::clone(runtime), Arc::clone(local));
        let heartbeat_channel = format!("{}:{:016x}", names.channel, runtime.random().token().0);
        let (senders, sent) = ((0..REMEMBERED_SENDERS).map(|_| 0.into()).collect(), 0.into());
        let settings = settings.clone();
        Self {
            runtime,
            local,
            settings,
            names,
            partitions,
            application,
            heartbeat_channel,
            senders,
            sent,
        }
    }

    pub fn on_entry(&self, id: Id, op: Op) -> Command {
        self.command("data", id, op)
    }

    pub fn entry_key(&self, id: Id) -> String {
        self.key("data", id)
    }

    fn command(&self, kind: &str, id: Id, op: Op) -> Command {
        Command { partition: self.partitions.of(id), ..Command::new(self.key(kind, id), op) }
    }

    fn key(&self, kind: &str, id: Id) -> String {
        let mut key = String::with_capacity(self.names.prefix.len() + 64);
        key.extend([&self.names.prefix, ":", kind, ":"]);
        id.append_to(&mut key);
        key.push_str(&self.names.key_suffixes[self.partitions.of(id)]);
        key
    }

    /// The channel for writes, the one for this node's heartbeats, and that of its feed.
    pub(super) fn channels(&self) -> Vec<String> {
        let all = [&*self.names.channel, &self.heartbeat_channel].into_iter();
        all.chain(self.names.feed_channel.as_deref()).map(str::to_owned).collect()
    }

    #[cfg(feature = "follow-postgres")]
    pub fn feed_message(&self, message: crate::protocol::FeedMessage) -> Command {
        let id = self.partitions.nth_part(self.application, message.partition.into());
        let message = self.names.feed_channel.clone().map(|channel| (channel, message.encode()));
        Command { message, ..self.command("heartbeat", id, Op::Announce) }
    }

    fn sender_slot(&self, sender: u64) -> &AtomicU64 {
        &self.senders[usize::try_from(sender % REMEMBERED_SENDERS).unwrap_or_default()]
    }

    fn new_sender(&self) -> Token {
        let place = self.sent.fetch_add(1, Relaxed) % REMEMBERED_SENDERS;
        let sender =
            self.runtime.random().token().0 / REMEMBERED_SENDERS * REMEMBERED_SENDERS + place;
        self.sender_slot(sender).store(sender, Relaxed);
        Token(sender)
    }

    pub(super) fn is_own(&self, sender: Token) -> bool {
        sender != Token::NONE && self.sender_slot(sender.0).load(Relaxed) == sender.0
    }

    /// Looks at a key before a write of it.
    pub fn begin(&self, id: Id) -> Command {
        let (fresh, keep_for) = (self.runtime.random().token(), millis(self.settings.settle));
        let command = self.on_entry(id, Op::Begin { fresh, keep_for });
        Command { plain_lookup: Some(PlainLookup::GetOrLease), ..command }
    }

    /// Looks at a key that an entry depends on. Only the script can leave the key's value out of the reply.
    pub fn check(&self, id: Id, is_large: bool) -> Command {
        let command = self.on_entry(id, Op::Begin { fresh: Token::NONE, keep_for: 0 });
        Command { plain_lookup: (!is_large).then_some(PlainLookup::Get), ..command }
    }

    /// Leaves `note` for `life` where [`tag`](Self::tag) finds it, as a generation that has not settled.
    pub fn note(&self, id: Id, note: Token, life: Duration) -> Command {
        let life = millis(life);
        self.command("gen", id, Op::Rotate { fresh: note, keep_for: life, settle: life })
    }

    /// For the set of intents in that partition.
    pub fn intents(&self, home: usize, changes: IntentChanges) -> Command {
        self.command(
            "intents",
            self.partitions.nth_part(self.application, home),
            Op::Intents(changes),
        )
    }

    /// Removes the generation of a region's part, which voids its entries.
    pub fn void(&self, region: &RegionState, partition: usize, announces: bool) -> Command {
        let part = self.partitions.nth_part(region.id, partition);
        let (command, generation) = self.rotate(part, Duration::ZERO, 0);
        let target = Target::Region { region: region.id, part };
        let copy = announces
            .then(|| self.announced(command.clone(), self.new_sender(), target, generation));
        // Without a target, it is not sent again after a failover.
        Command { message: copy.and_then(|copy| copy.message), ..command }
    }

    /// For the server of `partition`, which is to honour the generations of the epochs in `inherits`.
    pub(super) fn heartbeat(
        &self,
        partition: usize,
        message: Message,
        inherits: Vec<u64>,
    ) -> Command {
        let id = self.partitions.nth_part(self.application, partition);
        let message = Some((self.heartbeat_channel.as_str().into(), message.encode()));
        Command { message, ..self.command("heartbeat", id, Op::Ping { inherits }) }
    }

    /// Asks for the generation of a region's part.
    pub fn generation(&self, region: &RegionState, partition: usize) -> Command {
        let part = self.partitions.nth_part(region.id, partition);
        self.tag(part, region.settings.ttl.max(LEAST_GENERATION_LIFE))
    }

    /// Asks for the generation of a tag, which is to outlast an entry that has `ttl` to live.
    pub fn tag(&self, tag: Id, ttl: Duration) -> Command {
        let (fresh, keep_for) = (self.runtime.random().token(), millis(ttl).max(1));
        self.command("gen", tag, Op::Generation { fresh, keep_for })
    }

    /// Names the generation that is replaced along with that of any tag in the partition.
    pub fn any_tag_id(&self, partition: usize) -> Id {
        self.partitions.nth_part(self.application, partition)
    }

    pub fn any_tag(&self, partition: usize) -> Command {
        let command = self.tag(self.any_tag_id(partition), LEAST_GENERATION_LIFE);
        Command { keeps_order: true, ..command }
    }

    /// Ends with one command for each write, whose target is within one partition.
    ///
    /// A load learns some tags only from its value. The generation that a partition's tags share is
    /// replaced ahead of theirs, so that a load which finds it unchanged knows that it has missed no write.
    pub fn writes(&self, writes: Vec<(Target, Change)>) -> Vec<Command> {
        let tags = writes.iter().filter(|(target, _)| matches!(target, Target::Tag { .. }));
        let tagged: BTreeSet<_> = tags.map(|(tag, _)| self.partitions.of(tag.id())).collect();
        let any_tag = tagged
            .into_iter()
            .map(|at| self.rotate(self.any_tag_id(at), LEAST_GENERATION_LIFE, 0).0);
        let sender = self.new_sender();
        any_tag
            .chain(writes.into_iter().map(|(target, change)| self.write(sender, target, change)))
            .collect()
    }

    /// Like [`writes`](Self::writes) for parts of regions and of kinds of tag, but they can be undone. Also gives
    /// the command that undoes each.
    pub fn suspensions(&self, parts: &[Target]) -> (Vec<Command>, Vec<Command>) {
        let clears = parts.iter().map(|part| (*part, Change::Invalidate { floor: None }));
        let (mut commands, mut resumptions) = (self.writes(clears.collect()), Vec::new());
        for command in &mut commands {
            if let (Some(part), Op::Rotate { fresh, keep_for, settle }) =
                (command.target, &command.op)
            {
                resumptions.push(self.command("gen", part.id(), Op::Resume { holder: *fresh }));
                command.op = Op::Suspend { fresh: *fresh, keep_for: *keep_for, settle: *settle };
            }
        }
        (commands, resumptions)
    }

    fn rotate(&self, id: Id, life: Duration, settle: u64) -> (Command, Token) {
        let (fresh, keep_for) = (self.runtime.random().token(), millis(life));
        (self.command("gen", id, Op::Rotate { fresh, keep_for, settle }), fresh)
    }

    /// Every write is announced, also one that will lose: a load may have stored its version first,
    /// while a peer's L1 is older still.
    fn write(&self, sender: Token, target: Target, change: Change) -> Command {
        let region = self.local.region(target.region());
        let settings = region.map_or(self.settings.regions, |region| region.settings);
        let settle = millis(self.settings.settle);
        let (command, generation) = match target {
            Target::Key { key, .. } => {
                let (id, fence_for) =
                    (self.runtime.random().token(), millis(settings.tombstone_ttl));
                (self.on_entry(key, Op::Write { id, change, fence_for, settle }), Token::NONE)
            }
            Target::Region { part, .. } => {
                self.rotate(part, settings.ttl.max(LEAST_GENERATION_LIFE), settle)
            }
            Target::Tag { tag, .. } => self.rotate(tag, settings.ttl, settle),
        };
        self.announced(command, sender, target, generation)
    }

    fn announced(
        &self,
        command: Command,
        sender: Token,
        target: Target,
        generation: Token,
    ) -> Command {
        let message = Message::Written { sender, target, generation };
        let message = Some((Arc::clone(&self.names.channel), message.encode()));
        Command { message, target: Some(target), ..command }
    }
}
