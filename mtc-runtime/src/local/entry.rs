//! An answer on its way to callers and into L1.

use std::{any::Any, sync::Arc, time::Duration};

use super::{Dependencies, Ticket, WriteNumber};
use crate::protocol::{Etag, Moment, Stamp, State, TagKinds};

#[derive(Clone)]
pub(crate) struct Entry {
    pub claim: Claim,
    pub expires: Moment,
    /// When it ends in every tier, and so when any entry that is built from it does.
    pub ends: Moment,
    pub etag: Etag,
    /// How much longer `stale_if_error` may serve it.
    pub grace: Duration,
    pub state: State,
    pub version: Option<i64>,
    pub row: SharedRow,
    pub dependencies: Option<Arc<Dependencies>>,
    /// Those that the read which stored it names.
    pub tag_kinds: TagKinds,
    /// Whether whoever stored it gave it a `ttl`.
    pub timed: bool,
    pub size: Size,
}

/// Estimates of an entry's memory, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub value: u32,
    /// Its key, its dependencies, and its place in the index and in the store.
    pub rest: u32,
}

impl Size {
    /// What the index and the default store take for each entry.
    const BOOKKEEPING: usize = 336;

    pub fn new(key: usize, value: usize, dependencies: Option<&Dependencies>) -> Self {
        let rest =
            key.saturating_add(Self::BOOKKEEPING + dependencies.map_or(0, Dependencies::bytes));
        let [value, rest] = [value, rest].map(|bytes| bytes.try_into().unwrap_or(u32::MAX));
        Self { value, rest }
    }

    pub fn total(self) -> u64 {
        u64::from(self.value) + u64::from(self.rest)
    }
}

/// What an entry that is built from an answer takes over.
#[derive(Clone)]
pub(crate) struct Provenance {
    pub etag: Etag,
    pub began: Moment,
    pub ends: Moment,
    pub dependencies: Option<Arc<Dependencies>>,
}

/// What tells whether an answer will do for a read with certain options.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub state: State,
    pub timed: bool,
}

impl Entry {
    pub fn stamp(&self) -> Stamp<'_> {
        self.claim.stamp(self.dependencies.as_deref())
    }

    pub fn provenance(&self) -> Provenance {
        let Self { etag, ends, .. } = *self;
        Provenance { etag, began: self.claim.began, ends, dependencies: self.dependencies.clone() }
    }

    pub fn traits(&self) -> Traits {
        Traits { state: self.state, timed: self.timed }
    }
}

/// A key with its value, or with the news that it has none.
#[derive(Clone)]
pub(crate) struct Row<K, V> {
    pub key: K,
    pub value: Option<V>,
}

/// A [`Row`] of its region's types.
pub(crate) type SharedRow = Arc<dyn AnyRow>;

pub(crate) trait AnyRow: Any + Send + Sync {
    fn has_value(&self) -> bool;
}

impl<K: Send + Sync + 'static, V: Send + Sync + 'static> AnyRow for Row<K, V> {
    fn has_value(&self) -> bool {
        self.value.is_some()
    }
}

impl dyn AnyRow {
    pub fn typed<K: 'static, V: 'static>(&self) -> Option<&Row<K, V>> {
        (self as &dyn Any).downcast_ref()
    }
}

/// Taken before L2 or the database is asked. The answer may enter L1 only while its claim stands.
#[derive(Clone)]
pub(crate) struct Claim {
    /// Revoked by a write of the key.
    pub ticket: Arc<Ticket>,
    pub partition: u8,
    /// Ended by a clear or a resync of that partition.
    pub epoch: u32,
    /// A later write of one of the answer's dependencies ends it.
    pub since: WriteNumber,
    /// The answer reflects every write that had reached L2 by then.
    pub began: Moment,
}

impl Claim {
    pub fn stamp<'a>(&self, dependencies: Option<&'a Dependencies>) -> Stamp<'a> {
        Stamp {
            partition: self.partition,
            epoch: self.epoch,
            began: self.began,
            other_partitions: dependencies.map(Dependencies::partitions),
            is_followed: dependencies.is_some_and(Dependencies::are_followed),
            is_outdated: dependencies.is_some_and(|it| !it.stand()),
        }
    }
}
