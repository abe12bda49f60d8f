//! One region's L1, with the claims that keep it right.

use parking_lot::{Mutex, MutexGuard};
use std::{
    hash::{BuildHasher, Hasher},
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicU32, AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

use super::{
    Budget, Claim, Entry, EntryMeta, EntryStore, Ticket, WriteNumber, arbiter::Arbiter,
    meta::Watching, tickets::Tickets,
};
use crate::{
    key::AsKey,
    protocol::{Id, Moment, Partitions, State},
    settings::RegionSettings,
};

/// A refresh that starts later than this would not be done in time.
const LEAST_LEAD: Duration = Duration::from_millis(5);
/// Looking through this many entries holds no thread up for long.
const FEW_ENTRIES: usize = 1_000;

/// Hears of a region's writes, once L1 has had them.
pub(crate) trait WriteWatcher: Send + Sync {
    fn written(&self, key: Id);

    /// Any key may have been written.
    fn lost_track(&self);
}

pub(crate) struct RegionCache {
    entries: Option<EntryStore>,
    budget: Arc<Budget>,
    watcher: OnceLock<Arc<dyn WriteWatcher>>,
    idle_ttl: Option<Duration>,
    refresh_ahead: Duration,
    observes_hits: bool,
    hashing: foldhash::quality::RandomState,
    tickets: Tickets,
    /// Revoked only once L1 has had the write, so whoever takes one and then finds an entry from before
    /// the write will hear of it.
    observers: Tickets,
    partitions: Partitions,
    /// By partition. Entries of past epochs are swept long before a number comes round again.
    epochs: [AtomicU32; 256],
    sweep_every: Duration,
    next_sweep: AtomicU64,
    arbiter: Mutex<Arbiter>,
}

impl RegionCache {
    pub(super) fn new(
        entries: Option<EntryStore>,
        budget: Arc<Budget>,
        settings: &RegionSettings,
        partitions: Partitions,
    ) -> Self {
        let idle_ttl = settings.l1_idle_ttl;
        Self {
            entries,
            budget,
            watcher: OnceLock::new(),
            idle_ttl,
            refresh_ahead: settings.refresh_ahead,
            observes_hits: settings.observes_hits(),
            hashing: foldhash::quality::RandomState::default(),
            tickets: Tickets::default(),
            observers: Tickets::default(),
            partitions,
            epochs: [const { AtomicU32::new(0) }; 256],
            sweep_every: settings.l1_ttl.min(idle_ttl.unwrap_or(Duration::MAX)) / 4,
            next_sweep: AtomicU64::new(0),
            arbiter: Mutex::default(),
        }
    }

    /// `None` if the region has no L1.
    #[inline]
    pub fn entries(&self) -> Option<&EntryStore> {
        self.entries.as_ref()
    }

    /// See [`EntryStore::prepare`].
    pub fn prepare<K: Clone + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static>(&self) {
        self.entries.iter().for_each(EntryStore::prepare::<K, V>);
    }

    #[inline]
    pub fn slot<K, Via>(&self, key: &(impl AsKey<K, Via> + ?Sized)) -> u64 {
        let mut hasher = self.hashing.build_hasher();
        key.hash_key(&mut hasher);
        hasher.finish()
    }

    /// Whether the entry has been read recently enough. If so, it is being read now.
    pub fn keep_from_idling(&self, meta: &EntryMeta, now: impl FnOnce() -> Moment) -> bool {
        self.idle_ttl.is_none_or(|idle_ttl| {
            let now = now();
            (now < meta.idle_at()).then(|| meta.put_off_idling(now + idle_ttl)).is_some()
        })
    }

    /// When the next read of a value that `ends` then is to refresh it. Each try halves the time left.
    pub fn next_refresh(&self, now: Moment, ends: Moment) -> Moment {
        // A little into the window, so that L2 agrees that the value is due.
        let lead = (self.refresh_ahead * 15 / 16).min(ends.since(now) / 2);
        if lead < LEAST_LEAD { ends } else { ends - lead }
    }

    #[inline]
    pub fn epoch(&self, partition: u8) -> u32 {
        self.epochs[usize::from(partition)].load(Acquire)
    }

    pub fn partitions(&self) -> Partitions {
        self.partitions
    }

    pub fn claim(&self, id: Id, began: Moment) -> Claim {
        let partition = self.partitions.byte_of(id);
        Claim {
            since: WriteNumber::latest(),
            partition,
            epoch: self.epoch(partition),
            ticket: self.tickets.take(id),
            began,
        }
    }

    pub fn observer_ticket(&self, id: Id) -> Arc<Ticket> {
        self.observers.take(id)
    }

    #[inline]
    pub fn stands(&self, claim: &Claim) -> bool {
        claim.ticket.stands() && claim.epoch == self.epoch(claim.partition)
    }

    /// Tells whether the entry went in. A write revokes the ticket and then removes the entry, so it
    /// either keeps this one out or finds it.
    pub fn fill(&self, slot: u64, entry: &Entry, now: Moment) -> bool {
        let refreshed = entry.state == State::Value;
        let watching = Watching {
            hits_until: if refreshed {
                self.next_refresh(now, entry.expires)
            } else {
                entry.expires
            },
            idle_at: self.idle_ttl.map_or(Moment::NEVER, |idle_ttl| now + idle_ttl),
            observed: self.observes_hits,
        };
        let Some(entries) = &self.entries else { return false };
        if !self.budget.could_hold(entry.size) {
            // The entry that it was to replace is out of date.
            entries.remove(entry.claim.ticket.short_id);
            return false;
        }
        let filled = entries.insert(slot, entry, watching, &|| self.stands(&entry.claim));
        self.budget.enforce();
        filled
    }

    /// Voids everything that depends on the key, and puts a writer's own answer in its place,
    /// unless another write of the key has been heard of since the writer's claim.
    pub(super) fn replace(&self, id: Id, slot: u64, mut entry: Entry, now: Moment) -> bool {
        let filled = self.tickets.succeed(id, &entry.claim.ticket).is_some_and(|ticket| {
            entry.claim.ticket = ticket;
            self.fill(slot, &entry, now)
        });
        if filled {
            self.note_write(id);
        } else {
            self.revoke(id);
        }
        filled
    }

    /// Tells whether anything depended on the key.
    pub(super) fn revoke(&self, id: Id) -> bool {
        let in_flight = self.tickets.revoke(id);
        let removed = self.entries.as_ref().is_some_and(|entries| entries.remove(id.short()));
        self.note_write(id);
        removed || in_flight
    }

    fn note_write(&self, id: Id) {
        self.observers.revoke(id);
        self.watcher.get().inspect(|watcher| watcher.written(id));
    }

    pub(super) fn lose_track(&self) {
        self.watcher.get().inspect(|watcher| watcher.lost_track());
    }

    /// A region has one watcher, for good.
    #[cfg(feature = "bloom")]
    pub fn watch(&self, watcher: Arc<dyn WriteWatcher>) {
        self.watcher.get_or_init(|| watcher);
    }

    pub fn end_epoch(&self, partitions: &[usize]) {
        for partition in partitions {
            self.epochs[*partition].fetch_add(1, Release);
        }
        self.lose_track();
    }

    pub fn is_large(&self) -> bool {
        self.entries.as_ref().is_some_and(|entries| entries.len() > FEW_ENTRIES)
    }

    /// Frees the entries of past epochs, or leaves that to the next sweep if they are many.
    pub fn clean_up_epoch(&self) {
        if self.is_large() {
            self.next_sweep.store(0, Release);
        } else {
            self.sweep(Moment::default());
        }
    }

    /// True a few times in an entry's life.
    pub fn take_sweep_if_due(&self, now: Moment) -> bool {
        let next = |due| (due <= now.0).then_some((now + self.sweep_every).0);
        self.next_sweep.fetch_update(Release, Acquire, next).is_ok()
    }

    /// Frees the entries that are of no more use.
    pub fn sweep(&self, now: Moment) {
        if let Some(entries) = &self.entries {
            entries.remove_all(&|meta| {
                !self.is_of_this_epoch(meta)
                    || (meta.expires() + meta.grace()).min(meta.idle_at()) <= now
            });
        }
    }

    /// Without an L2, L1 decides between competing writes, one at a time.
    pub fn arbiter(&self) -> MutexGuard<'_, Arbiter> {
        self.arbiter.lock()
    }

    /// The state and the version of the key's entry, unless that is of a past epoch.
    pub fn held(&self, id: Id, slot: u64) -> Option<(State, Option<i64>)> {
        self.entries.as_ref()?.inspect(slot, |meta| {
            (meta.short_id == id.short() && self.is_of_this_epoch(meta))
                .then(|| (meta.traits().state, meta.version()))
        })
    }

    fn is_of_this_epoch(&self, meta: &EntryMeta) -> bool {
        meta.stamp().epoch == self.epoch(meta.stamp().partition)
    }
}
