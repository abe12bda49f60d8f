//! One region's L1, with the claims that keep it right.

use parking_lot::{Mutex, MutexGuard};
use std::{
    hash::{BuildHasher, Hasher},
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

use crate::{
    AsKey,
    clock::Moment,
    l1::{Claim, Held, L1Entry, L1Store, L1Usage, Tickets},
    protocol::{Id, State, Target},
};

const STRIPES: u64 = 1024;

pub(crate) struct Local {
    store: Option<Box<dyn L1Store>>,
    hashing: foldhash::quality::RandomState,
    tickets: Tickets,
    era: AtomicU64,
    /// Without an L2: until when a write of any key of each stripe may overtake an older one.
    unsettled_until: Mutex<Vec<Moment>>,
}

impl Local {
    pub fn new(store: Option<Box<dyn L1Store>>) -> Self {
        let (hashing, tickets, era, unsettled_until) = Default::default();
        Self { store, hashing, tickets, era, unsettled_until }
    }

    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    #[inline]
    pub fn slot<K, Via>(&self, key: &(impl AsKey<K, Via> + ?Sized)) -> u64 {
        let mut hasher = self.hashing.build_hasher();
        key.hash_key(&mut hasher);
        hasher.finish()
    }

    /// For a caller's read.
    #[inline]
    pub fn read(&self, slot: u64, mut visit: impl FnMut(&Held)) {
        if let Some(store) = &self.store {
            store.read(slot, &mut |entry| visit(&entry.0));
        }
    }

    pub fn get(&self, slot: u64) -> Option<Held> {
        Some(self.store.as_ref()?.get(slot)?.0)
    }

    #[inline]
    pub fn era(&self) -> u64 {
        self.era.load(Acquire)
    }

    pub fn claim(&self, id: Id, began: Moment, tag_writes: u64) -> Claim {
        Claim { tag_writes, era: self.era(), ticket: self.tickets.take(id), began }
    }

    #[inline]
    pub fn stands(&self, claim: &Claim) -> bool {
        claim.ticket.stands() && claim.era == self.era()
    }

    /// Tells whether the entry went in. One that a write overtakes on its way in is never served.
    pub fn fill(&self, slot: u64, held: &Held) -> bool {
        let Some(store) = self.store.as_ref().filter(|_| self.stands(&held.claim)) else {
            return false;
        };
        held.claim.ticket.slot.store(slot, Release);
        store.insert(slot, L1Entry(held.clone()));
        true
    }

    /// Voids everything that depends on the key, and puts a writer's own answer in its place,
    /// unless another write of the key has been heard of since the writer's claim.
    pub fn replace(&self, id: Id, slot: u64, mut held: Held) -> bool {
        let Some(ticket) = self.tickets.succeed(id, &held.claim.ticket) else {
            self.revoke(id);
            return false;
        };
        held.claim.ticket = ticket;
        self.fill(slot, &held)
    }

    /// Tells whether anything depended on the key.
    pub fn revoke(&self, id: Id) -> bool {
        let Some(ticket) = self.tickets.revoke(id) else { return false };
        if let (Some(store), slot @ 1..) = (&self.store, ticket.slot.load(Acquire)) {
            store.remove(slot);
        }
        true
    }

    pub fn end_era(&self) {
        self.era.fetch_add(1, Release);
    }

    /// Frees the entries of past eras.
    pub fn sweep(&self) {
        if let Some(store) = &self.store {
            store.clear();
        }
    }

    pub fn usage(&self) -> L1Usage {
        self.store.as_ref().map(|store| store.usage()).unwrap_or_default()
    }

    /// Without an L2, L1 decides between competing writes, one at a time.
    pub fn arbiter(&self) -> Arbiter<'_> {
        let mut unsettled_until = self.unsettled_until.lock();
        if unsettled_until.is_empty() {
            unsettled_until.extend((0..STRIPES).map(|_| Moment::default()));
        }
        Arbiter { local: self, unsettled_until }
    }
}

pub(crate) struct Arbiter<'a> {
    local: &'a Local,
    unsettled_until: MutexGuard<'a, Vec<Moment>>,
}

impl Arbiter<'_> {
    /// Whether a writer's own answer may go into L1: never if another write came while it ran. And L1
    /// may have dropped the entry that an older write should lose to, so a vacant key takes one only
    /// if no other write came lately.
    pub fn accepts(&self, id: Id, slot: u64, own: &Held, now: Moment, settle: Duration) -> bool {
        let same_key = |held: &Held| Arc::ptr_eq(&held.claim.ticket, &own.claim.ticket);
        let held =
            self.local.get(slot).filter(|held| same_key(held) && self.local.stands(&held.claim));
        let unsettled_until = self.unsettled_until[stripe(id)];
        match held.map(|held| (held.state, held.version)) {
            _ if unsettled_until > own.claim.began + settle => false,
            None | Some((State::Missing, _)) => unsettled_until <= now,
            Some((State::Value, held @ Some(_))) if own.state == State::Value => own.version > held,
            Some((State::Value, held @ Some(_))) => own.version >= held,
            Some(_) => false,
        }
    }

    pub fn written(&mut self, target: Target, unsettled_until: Moment) {
        match target {
            Target::Key { key, .. } => self.unsettled_until[stripe(key)] = unsettled_until,
            Target::Region { .. } => self.unsettled_until.fill(unsettled_until),
            Target::Tag { .. } => {}
        }
    }
}

fn stripe(id: Id) -> usize {
    usize::try_from(id.short() % STRIPES).unwrap_or_default()
}
