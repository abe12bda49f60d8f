//! What L1 holds.

use std::{any::Any, fmt, sync::Arc};

use super::Ticket;
use crate::{clock::Moment, protocol::State};

/// A cached answer, as an [`L1Store`](super::L1Store) sees it. Clones are cheap.
#[derive(Clone)]
pub struct L1Entry(pub(crate) Held);

#[derive(Clone)]
pub(crate) struct Held {
    pub claim: Claim,
    pub expires: Moment,
    pub state: State,
    pub version: Option<i64>,
    pub row: SharedRow,
    /// Where the node notes writes of its tags. `None` if whoever stored it gave it no `tags`.
    pub tags: Option<Arc<[u16]>>,
    /// Whether whoever stored it gave it a `ttl`.
    pub timed: bool,
    /// What its value weighs. Zero unless its region has a bound in bytes.
    pub bytes: u32,
}

/// A key with its value, or with the news that it has none.
pub(crate) struct Row<K, V> {
    pub key: K,
    pub value: Option<V>,
}

/// A [`Row`] of its region's types.
pub(crate) type SharedRow = Arc<dyn Any + Send + Sync>;

/// Taken before L2 or the database is asked, and kept with the answer. The answer is good only
/// while its claim stands, so there is no moment between checking for a write and filling L1.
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

impl L1Entry {
    /// What its value counts for against [`L1Limits::max_bytes`](super::L1Limits::max_bytes).
    #[must_use]
    pub fn bytes(&self) -> u32 {
        self.0.bytes
    }
}

impl fmt::Debug for L1Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("L1Entry").finish_non_exhaustive()
    }
}
