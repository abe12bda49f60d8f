//! An answer on its way to callers and into L1.

use std::{any::Any, sync::Arc, time::Duration};

use super::Ticket;
use crate::{clock::Moment, protocol::State};

#[derive(Clone)]
pub(crate) struct Held {
    pub claim: Claim,
    pub expires: Moment,
    /// How much longer `stale_if_error` may serve it.
    pub grace: Duration,
    pub state: State,
    pub version: Option<i64>,
    pub row: SharedRow,
    /// `None` if whoever stored it gave it no `tags`.
    pub tags: Option<Stripes>,
    /// Whether whoever stored it gave it a `ttl`.
    pub timed: bool,
    /// What its value weighs. Zero unless its region has a bound in bytes.
    pub bytes: u32,
}

/// Where the node notes writes of an entry's tags.
pub(crate) type Stripes = Arc<[u16]>;

/// What tells whether an answer will do for a read with certain options.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub state: State,
    pub tagged: bool,
    pub timed: bool,
}

impl Held {
    pub fn traits(&self) -> Traits {
        Traits { state: self.state, tagged: self.tags.is_some(), timed: self.timed }
    }
}

/// A key with its value, or with the news that it has none.
#[derive(Clone)]
pub(crate) struct Row<K, V> {
    pub key: K,
    pub value: Option<V>,
}

/// A [`Row`] of its region's types.
pub(crate) type SharedRow = Arc<dyn Any + Send + Sync>;

/// Taken before L2 or the database is asked. The answer may enter L1 only while its claim stands.
#[derive(Clone)]
pub(crate) struct Claim {
    /// Revoked by a write of the key.
    pub ticket: Arc<Ticket>,
    /// Ended by a clear or a resync.
    pub era: u64,
    /// How many writes of tags the node had heard of. A later one of its own tags ends it.
    pub tag_writes: u64,
    /// The answer reflects every write that had reached L2 by then.
    pub began: Moment,
}
