//! What a node can ask of one key in L2. Spans of time are in milliseconds.

use bytes::Bytes;

use super::{IntentChanges, Since, Token};

#[derive(Clone)]
#[cfg_attr(feature = "contract", derive(Debug))]
pub(crate) enum Op {
    /// Returns the record, and takes its lease if that is free and the caller will have to load.
    Read {
        lease: Token,
        lease_for: u64,
        /// The generation that the caller expects; an answer of another is no use to it.
        generation: Token,
        /// The serial of an answer that the caller has seen and cannot use.
        unusable: Token,
    },
    /// Extends a lease that still stands. An extension of zero releases it.
    Renew { lease: Token, lease_for: u64 },
    /// Gives the value with this serial `ttl` to live from now, if that is more than it has.
    Extend { serial: Token, ttl: u64 },
    /// Stores what a load found, if its lease still stands.
    Fill { lease: Token, found: bool, answer: Answer, settle: u64 },
    /// Returns the record's marks, before a write's body. A key without a record gets a placeholder, so that
    /// the write notices if the store loses the key. With a `keep_for` of zero it only looks, as the check of
    /// a dependency does.
    Begin { fresh: Token, keep_for: u64 },
    /// Reports a change in the database. `id` becomes its mark.
    Write { id: Token, change: Change, fence_for: u64, settle: u64 },
    /// Its key is that of a set of intents, and not of a record.
    Intents(IntentChanges),
    /// Does nothing but carry a message.
    Announce,
    /// Returns a generation that lasts for `keep_for` at least; `fresh` if there was none.
    Generation { fresh: Token, keep_for: u64 },
    /// Replaces a generation, which voids every answer stamped with it.
    Rotate { fresh: Token, keep_for: u64, settle: u64 },
    /// [`Rotate`](Self::Rotate), which can be undone. `fresh` also names the suspension.
    Suspend { fresh: Token, keep_for: u64, settle: u64 },
    /// Ends a suspension. The last to end brings back the generation from before the first.
    Resume { holder: Token },
    /// Changes no record, but fails wherever a write would for want of rights or of a primary. From
    /// then on the server honours the generations of the epochs that it `inherits`.
    Ping { inherits: Vec<u64> },
}

#[derive(Clone)]
#[cfg_attr(feature = "contract", derive(Debug))]
pub(crate) enum Change {
    Put(Answer, Since),
    Delete(Answer, Since),
    Invalidate { floor: Option<i64> },
}

/// A value or an absence, ready to be stored.
#[derive(Clone)]
#[cfg_attr(feature = "contract", derive(Debug))]
pub(crate) struct Answer {
    pub version: Option<i64>,
    pub ttl: u64,
    pub serial: Token,
    /// The region's generation from before the database was asked.
    pub generation: Token,
    pub body: Bytes,
}

impl Op {
    pub fn inherits(&self) -> &[u64] {
        if let Self::Ping { inherits } = self { inherits } else { &[] }
    }

    /// What the marks of a record that it starts are named.
    pub(super) fn token(&self) -> Token {
        match *self {
            Self::Read { lease: token, .. }
            | Self::Renew { lease: token, .. }
            | Self::Fill { lease: token, .. }
            | Self::Extend { serial: token, .. }
            | Self::Begin { fresh: token, .. }
            | Self::Write { id: token, .. } => token,
            _ => Token::NONE,
        }
    }

    pub fn body_len(&self) -> usize {
        match self {
            Self::Fill { answer, .. } | Self::Write { change: Change::Put(answer, _), .. } => {
                answer.body.len()
            }
            _ => 0,
        }
    }
}

impl Change {
    /// The lowest version that a load can find once it has seen this change.
    pub fn floor(&self) -> Option<i64> {
        match self {
            Self::Put(answer, _) => answer.version,
            Self::Delete(answer, _) => answer.version.map(|version| version.saturating_add(1)),
            Self::Invalidate { floor } => *floor,
        }
    }
}
