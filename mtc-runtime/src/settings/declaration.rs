//! What the `static` of a region or of a kind of tag says.

use parking_lot::Mutex;
use std::{
    panic::Location,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};
use xxhash_rust::xxh3::xxh3_64;

use super::Overrides;
use crate::protocol::{Id, Origin};

/// The part of a region's declaration that does not depend on its types.
pub(crate) struct RegionSpec {
    pub name: &'static str,
    pub name_hash: u32,
    pub role: Role,
    pub overrides: Overrides,
    pub weighed: bool,
    pub revision: u32,
    pub location: &'static Location<'static>,
    /// The names of its types, which tell apart what one generic function declares.
    types: fn() -> &'static str,
    /// This declaration's place in every cache's table; 0 until its first use.
    index: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Its values go to L2.
    Shared,
    /// Only its invalidations do.
    LocalOnly,
    /// It has no values: its keys are tags on other regions' entries.
    Tag,
}

impl RegionSpec {
    #[track_caller]
    pub const fn new<K, V>(name: &'static str, role: Role) -> Self {
        Self {
            name,
            name_hash: hash_name(name),
            role,
            overrides: Overrides::NONE,
            weighed: false,
            revision: 0,
            location: Location::caller(),
            types: std::any::type_name::<(K, V)>,
            index: AtomicU32::new(0),
        }
    }

    pub fn id(&self, app: &str) -> Id {
        if self.role == Role::Tag {
            Id::tag_kind(app, self.name)
        } else {
            Id::region(app, self.name)
        }
    }

    pub fn origin(&self, build: u64) -> Origin {
        let hash = xxh3_64(format!("{} {}", self.location, (self.types)()).as_bytes());
        let declaration = u32::try_from(hash >> 32).unwrap_or_default();
        Origin { build, declaration, revision: self.revision }
    }

    #[inline]
    pub fn index(&self) -> u32 {
        self.index.load(Relaxed)
    }

    /// What is wrong with the region, given its `own` settings.
    pub fn problem(&self, own: &Overrides) -> Option<&'static str> {
        let local = self.role == Role::LocalOnly;
        if self.name.trim().is_empty() {
            Some("its name is empty")
        } else if local && own.l2_only == Some(true) {
            Some("`l2_only` leaves a `local_only` region no tier")
        } else if local && own.l1_max_bytes.flatten().is_some() && !self.weighed {
            Some("`l1_max_bytes` needs a `weigher` in a `local_only` region, which encodes nothing")
        } else if local && own.audit > Some(0.0) && self.overrides.audit.is_none() {
            Some("`audit` needs `.audit(0.0)` on a `local_only` region, to compare its values")
        } else {
            None
        }
    }

    pub fn assigned_index(&self) -> u32 {
        static NEXT: Mutex<u32> = Mutex::new(1);
        let mut next = NEXT.lock();
        if self.index.load(Relaxed) == 0 {
            self.index.store(*next, Relaxed);
            *next += 1;
        }
        self.index.load(Relaxed)
    }
}

/// Stands for a kind of tag in an entry.
#[must_use]
pub const fn hash_name(name: &str) -> u32 {
    xxhash_rust::const_xxh32::xxh32(name.as_bytes(), 0)
}
