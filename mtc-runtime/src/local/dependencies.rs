//! One answer's dependencies, as a node holds them.

use std::sync::{
    Arc, Weak,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::{
    LocalCache, WriteNumber,
    dependents::{Dependents, Slot},
};
use crate::{
    protocol::{Dependency, PartitionSet, Target},
    runtime::Runtime,
};

const STANDING: u64 = u64::MAX;

/// What a hit reads comes first, so that it is close together.
#[repr(C)]
pub(crate) struct Dependencies {
    /// No later than the first write that has voided the answer.
    outdated_by: AtomicU64,
    /// Those in other caches. Each is registered there.
    foreign: Box<[(CacheRef, Arc<Dependencies>)]>,
    is_followed: bool,
    partitions: PartitionSet,
    /// The slot of that write.
    cause: AtomicU64,
    /// Sorted.
    list: Box<[Dependency]>,
    dependents: Arc<Dependents>,
}

/// A cache that an answer was read from. It does not keep that cache's entries alive.
#[derive(Clone)]
pub(crate) struct CacheRef {
    pub local: Weak<LocalCache>,
    pub runtime: Arc<Runtime>,
}

impl PartialEq for CacheRef {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.runtime, &other.runtime)
    }
}

impl CacheRef {
    /// Whether the cache is sure to have heard of the writes of these.
    fn vouches_for(&self, Dependencies { partitions, is_followed, .. }: &Dependencies) -> bool {
        let until =
            self.local.upgrade().map(|local| local.trust().until_for_all(partitions, *is_followed));
        !self.runtime.is_closed() && until.is_some_and(|until| self.runtime.is_before(until))
    }
}

impl Dependencies {
    pub(super) fn new(
        dependents: &Arc<Dependents>,
        list: Vec<Dependency>,
        foreign: Vec<(CacheRef, Arc<Self>)>,
        since: WriteNumber,
    ) -> Arc<Self> {
        let all = dependents.partitions();
        let parts = list.iter().flat_map(|dependency| all.split(dependency.target));
        let answer = Arc::new(Self {
            outdated_by: STANDING.into(),
            foreign: foreign.into(),
            partitions: parts.map(|part| all.of(part.id())).collect(),
            is_followed: list.iter().any(|dependency| dependents.is_followed(dependency.target)),
            cause: 0.into(),
            list: list.into(),
            dependents: Arc::clone(dependents),
        });
        dependents.register(&answer, since);
        answer
    }

    pub fn list(&self) -> &[Dependency] {
        &self.list
    }

    pub fn foreign(&self) -> &[(CacheRef, Arc<Self>)] {
        &self.foreign
    }

    #[inline]
    pub fn partitions(&self) -> &PartitionSet {
        &self.partitions
    }

    /// Whether a feed invalidates any of them.
    #[inline]
    pub fn are_followed(&self) -> bool {
        self.is_followed
    }

    /// Whether no write of any of them has been heard of.
    #[inline]
    pub fn stand(&self) -> bool {
        self.stood_at(WriteNumber(STANDING - 1))
    }

    /// Leaves out the writes after that one.
    #[inline]
    pub fn stood_at(&self, write: WriteNumber) -> bool {
        self.outdated_by.load(Acquire) > write.0
            && (self.foreign.is_empty() || self.foreign_stood_at(write))
    }

    #[cold]
    fn foreign_stood_at(&self, write: WriteNumber) -> bool {
        self.foreign.iter().all(|(cache, it)| cache.vouches_for(it) && it.stood_at(write))
    }

    /// The dependency in this cache whose write has voided the answer, if that is known.
    pub fn cause(&self) -> Option<Target> {
        (self.outdated_by.load(Acquire) != STANDING).then_some(())?;
        let mut targets = self.list.iter().map(|dependency| dependency.target);
        targets.find(|target| self.dependents.slots(*target).contains(&self.cause.load(Relaxed)))
    }

    pub(super) fn outdate(&self, write: WriteNumber, cause: Option<Slot>) {
        let _ = self.cause.compare_exchange(0, cause.unwrap_or(0), Relaxed, Relaxed);
        self.outdated_by.fetch_min(write.0, Release);
    }

    /// An estimate of their memory, with their places among the dependents.
    pub fn bytes(&self) -> usize {
        const PLACE: usize = 48;
        let foreign: usize = self.foreign.iter().map(|(_, foreign)| foreign.bytes()).sum();
        size_of::<Self>() + PLACE + self.list.len() * (size_of::<Dependency>() + PLACE) + foreign
    }
}

impl Drop for Dependencies {
    fn drop(&mut self) {
        self.dependents.unregister(self);
    }
}
