//! What L1 knows of an entry besides its key and value.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Dependencies, Entry, Provenance, Traits};
use crate::protocol::{Etag, Moment, Stamp, State, TagKinds};

const VERSIONED: u8 = 1;
const TIMED: u8 = 2;

/// Every entry pays for each byte here.
pub(crate) struct EntryMeta {
    /// From then on a read leaves the hit path: the entry has expired, or is due for a refresh.
    hits_until: AtomicU64,
    began: Moment,
    rare: Option<Box<Rare>>,
    epoch: u32,
    partition: u8,
    state: State,
    flags: u8,
    /// Whether a hit was reported since the search for an entry to evict last came by.
    pub(super) used: AtomicBool,
    version: i64,
    pub short_id: u64,
    pub etag: Etag,
    pub ends: Moment,
}

/// Whatever only some regions use, so that the others pay one test for all of it.
struct Rare {
    watched: bool,
    dependencies: Option<Arc<Dependencies>>,
    tag_kinds: TagKinds,
    hits: AtomicU32,
    /// `NEVER` without an idle TTL.
    idle_at: AtomicU64,
    expires: Moment,
    grace: Duration,
}

/// What an entry's region wants to know of its hits.
#[derive(Clone, Copy)]
pub(crate) struct Watching {
    pub hits_until: Moment,
    pub idle_at: Moment,
    pub observed: bool,
}

impl EntryMeta {
    pub(super) fn of(entry: &Entry, Watching { hits_until, idle_at, observed }: Watching) -> Self {
        let Entry { ref claim, ref dependencies, expires, grace, etag, ends, .. } = *entry;
        let is_rare = observed
            || dependencies.is_some()
            || !entry.tag_kinds.is_empty()
            || idle_at != Moment::NEVER
            || hits_until != expires
            || !grace.is_zero();
        let rare = || Rare {
            watched: observed || idle_at != Moment::NEVER,
            dependencies: dependencies.clone(),
            tag_kinds: entry.tag_kinds.clone(),
            hits: AtomicU32::new(0),
            idle_at: idle_at.0.into(),
            expires,
            grace,
        };
        Self {
            hits_until: hits_until.0.into(),
            began: claim.began,
            rare: is_rare.then(|| Box::new(rare())),
            epoch: claim.epoch,
            partition: claim.partition,
            state: entry.state,
            flags: entry.version.map_or(0, |_| VERSIONED) | if entry.timed { TIMED } else { 0 },
            used: AtomicBool::new(false),
            version: entry.version.unwrap_or(0),
            short_id: claim.ticket.short_id,
            etag,
            ends,
        }
    }

    /// Whether a hit has more to do than to answer.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.watched)
    }

    #[inline]
    pub fn hits_until(&self) -> Moment {
        Moment(self.hits_until.load(Relaxed))
    }

    /// True for one of the reads that find a refresh due. The others are hits until the `next` one.
    pub fn take_refresh(&self, now: Moment, next: Moment) -> bool {
        self.hits_until
            .fetch_update(Relaxed, Relaxed, |due| (due <= now.0).then_some(next.0))
            .is_ok()
    }

    pub fn expires(&self) -> Moment {
        self.rare.as_ref().map_or(self.hits_until(), |rare| rare.expires)
    }

    pub fn grace(&self) -> Duration {
        self.rare.as_ref().map_or(Duration::ZERO, |rare| rare.grace)
    }

    /// Until when `stale_if_error` may serve it, on a node that vouches for it until `trusted`.
    pub fn stale_until(&self, trusted: Moment) -> Option<Moment> {
        (!self.grace().is_zero()).then(|| self.expires().min(trusted) + self.grace())
    }

    #[inline]
    pub fn stamp(&self) -> Stamp<'_> {
        let dependencies = self.dependencies();
        Stamp {
            partition: self.partition,
            epoch: self.epoch,
            began: self.began,
            other_partitions: dependencies.map(|it| it.partitions()),
            is_followed: dependencies.is_some_and(|it| it.are_followed()),
            is_outdated: dependencies.is_some_and(|it| !it.stand()),
        }
    }

    #[inline]
    pub fn dependencies(&self) -> Option<&Arc<Dependencies>> {
        self.rare.as_ref()?.dependencies.as_ref()
    }

    pub fn provenance(&self) -> Provenance {
        let Self { etag, began, ends, .. } = *self;
        Provenance { etag, began, ends, dependencies: self.dependencies().cloned() }
    }

    #[inline]
    pub fn version(&self) -> Option<i64> {
        (self.flags & VERSIONED != 0).then_some(self.version)
    }

    #[inline]
    pub fn traits(&self) -> Traits {
        Traits { state: self.state, timed: self.flags & TIMED != 0 }
    }

    #[inline]
    pub fn tag_kinds(&self) -> &[u32] {
        self.rare.as_ref().map_or(&[], |rare| &rare.tag_kinds)
    }

    pub fn idle_at(&self) -> Moment {
        self.rare.as_ref().map_or(Moment::NEVER, |rare| Moment(rare.idle_at.load(Relaxed)))
    }

    pub fn put_off_idling(&self, until: Moment) {
        if let Some(rare) = &self.rare {
            rare.idle_at.fetch_max(until.0, Relaxed);
        }
    }

    /// Threads may lose a few counts to each other.
    pub fn count_hit(&self) {
        if let Some(Rare { hits, .. }) = self.rare.as_deref() {
            hits.store(hits.load(Relaxed).saturating_add(1), Relaxed);
        }
    }

    /// Counted hits for each second of its life. A young entry's few say little, so it counts as older.
    pub fn heat(&self, now: Moment) -> f64 {
        let hits = self.rare.as_ref().map_or(0, |rare| rare.hits.load(Relaxed));
        f64::from(hits) / (now.since(self.began).as_secs_f64() + 1.0)
    }
}

#[test]
fn it_stays_small() {
    assert_eq!(size_of::<EntryMeta>(), 64);
}
