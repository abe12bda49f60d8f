//! What passes between the cache and an L2 store.

use bytes::Bytes;
use std::{fmt, sync::Arc};

use super::topology::Notice;
use crate::protocol::{self, IntentSet, Moment, Op, Record, Step, Target, Token};

/// One atomic step on one key of an [`L2Store`](super::L2Store).
#[derive(Clone)]
pub struct Command {
    pub(crate) key: String,
    pub(crate) op: Op,
    pub(crate) message: Option<(Arc<str>, Vec<u8>)>,
    /// What it writes, if it is announced.
    pub(crate) target: Option<Target>,
    pub(crate) partition: usize,
    /// Whether the server that is giving the partition up has sent it here.
    pub(crate) asking: bool,
    pub(crate) plain_lookup: Option<PlainLookup>,
    /// Whether it has to run after all earlier commands of its call.
    pub(crate) keeps_order: bool,
}

/// A way to run a lookup that is cheaper if it finds what is expected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PlainLookup {
    /// The key is expected to stay as it is.
    Get,
    /// Or else to be absent.
    GetOrLease,
    /// `Get` if other lookups share the round trip, and `GetOrLease` otherwise.
    GetIfBatched,
}

/// What a [`Command`] is for, should a store want to measure or route by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CommandKind {
    /// Looks an entry up, and takes its lease on a miss.
    Read,
    /// Looks at a key that an entry was built from.
    Check,
    /// Renews or releases a lease.
    Lease,
    /// Puts an entry's expiry off.
    Extend,
    /// Stores what a load found.
    Fill,
    /// Looks at an entry before a write's body runs.
    Begin,
    /// Records or withdraws what writes that are under way may touch.
    Intent,
    /// Looks for the intents of writers that have died. Each node does so twice a second.
    Takeover,
    /// Publishes a message, whichever server has the key.
    Announce,
    /// Reports a change in the database.
    Write,
    /// Looks up the generation that tells valid entries from cleared ones.
    Generation,
    /// Shows that the store takes writes and delivers messages.
    Heartbeat,
}

/// What a [`Command`] does to its key.
#[derive(Clone, PartialEq, Eq)]
pub enum Change {
    /// The key stays as it is.
    Keep,
    /// The key gets new content.
    Set {
        /// The content.
        bytes: Bytes,
        /// When the store should drop it, on the clock given to [`Command::apply`].
        expires_at_ms: u64,
    },
    /// The key goes.
    Remove,
}

/// The answer to a [`Command`].
#[derive(Clone)]
pub struct Reply {
    pub(crate) granted: bool,
    pub(crate) now: u64,
    /// Blank unless the operation asks for it.
    pub(crate) record: Record,
    pub(crate) notice: Option<Box<Notice>>,
    /// The latest moment at which its server is known to have been the primary.
    pub(crate) as_of: Moment,
}

impl Reply {
    pub(crate) fn new(granted: bool, now: u64, record: Record) -> Self {
        Self { granted, now, record, notice: None, as_of: Moment::NEVER }
    }

    /// A set's name is in the place of a record's serial, and the claimed intents are in that of its body.
    pub(crate) fn of_intents(is_new: bool, now: u64, name: Token, claimed: Bytes) -> Self {
        Self::new(is_new, now, Record { serial: name, body: claimed, ..Record::default() })
    }

    pub(crate) fn with_notice(notice: Notice) -> Self {
        Self { notice: Some(Box::new(notice)), ..Self::new(false, 0, Record::default()) }
    }

    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    #[must_use]
    pub fn notice(notice: Notice, now: u64) -> Self {
        Self { now, ..Self::with_notice(notice) }
    }
}

impl Command {
    pub(crate) fn new(key: String, op: Op) -> Self {
        Self {
            key,
            keeps_order: matches!(op, Op::Rotate { .. } | Op::Intents(_)),
            op,
            message: None,
            target: None,
            partition: 0,
            asking: false,
            plain_lookup: None,
        }
    }

    pub(crate) fn is_lookup(&self) -> bool {
        matches!(self.op, Op::Read { .. } | Op::Generation { .. } | Op::Begin { .. })
    }

    /// The epochs whose generations a heartbeat's server is to honour.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    #[must_use]
    pub fn inherits(&self) -> &[u64] {
        self.op.inherits()
    }

    /// Whether it follows a [`Notice::Migrating`].
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    #[must_use]
    pub fn is_asking(&self) -> bool {
        self.asking
    }

    /// The key to read and change.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The channel and the payload to publish, whatever becomes of the key.
    #[must_use]
    pub fn message(&self) -> Option<(&str, &[u8])> {
        self.message.as_ref().map(|(channel, payload)| (&**channel, &**payload))
    }

    /// What the command is for.
    #[must_use]
    pub fn kind(&self) -> CommandKind {
        match self.op {
            Op::Read { .. } => CommandKind::Read,
            Op::Renew { .. } => CommandKind::Lease,
            Op::Extend { .. } => CommandKind::Extend,
            Op::Fill { .. } => CommandKind::Fill,
            Op::Begin { keep_for: 0, .. } => CommandKind::Check,
            Op::Begin { .. } => CommandKind::Begin,
            Op::Intents(ref changes) if changes.claim.is_some() => CommandKind::Takeover,
            Op::Intents(_) => CommandKind::Intent,
            Op::Announce => CommandKind::Announce,
            Op::Write { .. } | Op::Rotate { .. } | Op::Suspend { .. } | Op::Resume { .. } => {
                CommandKind::Write
            }
            Op::Generation { .. } => CommandKind::Generation,
            Op::Ping { .. } => CommandKind::Heartbeat,
        }
    }

    /// Computes the step from the key's content and the store's own clock, which counts
    /// milliseconds from any start and stays below 2<sup>47</sup>.
    #[must_use]
    pub fn apply(&self, stored: Option<Bytes>, now_ms: u64) -> (Change, Reply) {
        if let Op::Intents(changes) = &self.op {
            let mut set = stored.and_then(IntentSet::decode).unwrap_or_default();
            let (is_new, claimed) = set.apply(changes, now_ms);
            let name = changes.claim.map_or(Token::NONE, |_| set.name);
            let change =
                Change::Set { bytes: set.encode(), expires_at_ms: now_ms + IntentSet::LIFE };
            return (change, Reply::of_intents(is_new, now_ms, name, claimed));
        }
        let vacant = stored.is_none();
        let Step { record, changed, granted } = protocol::step(stored, &self.op, now_ms);
        let change = match record.kept_until() {
            _ if !changed => Change::Keep,
            until if until <= now_ms && vacant => Change::Keep,
            until if until <= now_ms => Change::Remove,
            expires_at_ms => Change::Set { bytes: record.encode(), expires_at_ms },
        };
        let record = match self.op {
            Op::Begin { .. } => Record { body: Bytes::new(), ..record },
            Op::Fill { .. } if granted => Record { body: Bytes::new(), ..record },
            Op::Read { .. } | Op::Generation { .. } | Op::Fill { .. } => record,
            _ => Record::default(),
        };
        (change, Reply::new(granted, now_ms, record))
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Command").field("kind", &self.kind()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Keep => "Keep",
            Self::Set { .. } => "Set { .. }",
            Self::Remove => "Remove",
        })
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("granted", &self.granted).finish_non_exhaustive()
    }
}
