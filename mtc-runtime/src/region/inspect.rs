//! A look at one key, for whoever has to find out why it answers as it does.

use serde::Serialize;
use std::time::Duration;

use crate::{AsKey, Key, Region, call::Fetch, protocol::State};

/// What each tier holds for one key. From [`Region::inspect`]. It has neither the key nor its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// On this node.
    pub l1: TierEntry,
    /// In Redis.
    pub l2: TierEntry,
    /// The name under which Redis has the entry. `None` without an L2.
    pub redis_key: Option<String>,
}

/// What one tier holds for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TierEntry {
    /// What a read makes of it.
    pub state: EntryState,
    /// The row's version; for a fence, the lowest that a load may store.
    pub version: Option<i64>,
    /// How long it stays in this state, unless it is written.
    pub remaining: Option<Duration>,
}

/// The state of a [`TierEntry`]. Only the first three answer a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryState {
    /// The row.
    Value,
    /// The row is gone.
    Tombstone,
    /// A load found no row.
    Missing,
    /// A write has left it in doubt, until a load fills it.
    Fence,
    /// A value that only `stale_if_error` would serve.
    Stale,
    /// An answer of no use: expired, cleared, of another shape, or one that the node cannot vouch for.
    Void,
    /// There is nothing, or no such tier.
    Absent,
    /// Redis did not answer.
    Unknown,
}

impl TierEntry {
    pub(crate) fn bare(state: EntryState) -> Self {
        Self { state, version: None, remaining: None }
    }
}

impl EntryState {
    pub(crate) fn of(state: State) -> Self {
        match state {
            State::Value => Self::Value,
            State::Tombstone => Self::Tombstone,
            State::Missing => Self::Missing,
            State::Fence => Self::Fence,
            State::Absent | State::Generation => Self::Absent,
        }
    }
}

impl Inspection {
    pub(super) fn has_answer(&self) -> bool {
        use EntryState::{Missing, Tombstone, Value};
        [self.l1, self.l2].iter().any(|tier| matches!(tier.state, Value | Tombstone | Missing))
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Region<K, V> {
    /// Shows what each tier holds for a key, and changes neither.
    ///
    /// `None` if there is no cache, or the key is one that is never cached.
    pub async fn inspect<Via>(&'static self, key: impl AsKey<K, Via>) -> Option<Inspection> {
        let (node, state) = self.on_node()?;
        let mut fetch = Fetch::new(&node, &state, self);
        fetch.want(key.to_key(), false).then_some(())?;
        Some(fetch.inspect().await)
    }
}
