//! The in-process tier: each region's entries, and all that this node has heard of writes.
//!
//! Locks are short, and never held across an await. Where they nest, the order is: a region's arbiter,
//! the table of regions, a region's generations or tickets, the dependents.

mod arbiter;
mod budget;
mod dependencies;
mod dependents;
mod entry;
mod entry_store;
mod eviction;
mod hints;
mod identity;
mod index;
mod meta;
mod moka;
mod origins;
#[cfg(feature = "quick_cache")]
mod quick;
mod region;
mod region_cache;
mod tickets;
mod trust;

use foldhash::HashMap;
use parking_lot::RwLock;
use std::sync::{Arc, OnceLock};

pub use self::moka::MokaStore;
pub(crate) use arbiter::WriteStart;
pub(crate) use dependencies::{CacheRef, Dependencies};
pub(crate) use dependents::WriteNumber;
pub(crate) use entry::{AnyRow, Claim, Entry, Provenance, Row, SharedRow, Size, Traits};
pub(crate) use entry_store::EntryStore;
pub(crate) use eviction::L1Factory;
pub use eviction::{L1Room, L1Store};
pub(crate) use identity::{Identity, Uncacheable};
pub(crate) use index::CopyRow;
pub(crate) use meta::EntryMeta;
pub(crate) use origins::Standing;
#[cfg(feature = "quick_cache")]
pub use quick::QuickCacheStore;
pub(crate) use region::{Generation, Generations, RegionState};
#[cfg(feature = "bloom")]
pub(crate) use region_cache::WriteWatcher;
pub(crate) use tickets::Ticket;

use self::{
    budget::Budget, dependents::Dependents, entry_store::Bounds, region_cache::RegionCache,
    trust::TrustTable,
};
use crate::{
    protocol::{Dependency, Id, Moment, Partitions, Target, Trust},
    settings::{RegionSettings, RegionSpec, Role, Settings},
};

pub(crate) struct LocalCache {
    app: String,
    partitions: Partitions,
    settings: Settings,
    make_store: L1Factory,
    budget: Arc<Budget>,
    regions: RwLock<HashMap<Id, Arc<RegionState>>>,
    /// The kind of tag that [equal keys](identity) share.
    equal_keys: OnceLock<Arc<RegionState>>,
    dependents: Arc<Dependents>,
    trust: TrustTable,
}

impl LocalCache {
    /// It trusts nothing older than `max_staleness` until [`extend_trust`](Self::extend_trust).
    pub fn new(
        app: &str,
        partitions: Partitions,
        settings: &Settings,
        make_store: L1Factory,
    ) -> Self {
        let (regions, equal_keys) = Default::default();
        let dependents = Arc::new(Dependents::new(partitions, settings.followed.clone()));
        let trust = TrustTable::new(partitions, settings.max_staleness);
        let (app, settings) = (app.to_owned(), settings.clone());
        let budget = Arc::new(Budget::new(settings.l1_total_bytes));
        Self {
            app,
            partitions,
            settings,
            make_store,
            budget,
            regions,
            equal_keys,
            dependents,
            trust,
        }
    }

    pub fn app(&self) -> &str {
        &self.app
    }

    pub fn partitions(&self) -> Partitions {
        self.partitions
    }

    /// Gives the new region, or as the error the one that has its name already.
    pub fn add_region(
        &self,
        spec: &RegionSpec,
        settings: &RegionSettings,
    ) -> Result<Arc<RegionState>, Arc<RegionState>> {
        let id = spec.id(&self.app);
        let mut regions = self.regions.write();
        if let Some(known) = regions.get(&id) {
            return Err(Arc::clone(known));
        }
        let bounds = Bounds { entries: settings.l1_capacity, bytes: settings.l1_max_bytes };
        let entries = (!settings.l2_only && spec.role != Role::Tag)
            .then(|| EntryStore::new(bounds, &self.make_store, &self.budget));
        let l1 = RegionCache::new(entries, Arc::clone(&self.budget), settings, self.partitions);
        let region = RegionState::new(&self.app, spec, settings, &self.settings, l1);
        Ok(Arc::clone(regions.entry(id).or_insert(Arc::new(region))))
    }

    pub fn region(&self, id: Id) -> Option<Arc<RegionState>> {
        self.regions.read().get(&id).cloned()
    }

    pub fn regions(&self) -> Vec<Arc<RegionState>> {
        self.regions.read().values().cloned().collect()
    }

    /// Taken before an answer is looked at: the messages that it vouches for have then voided theirs.
    #[inline]
    pub fn trust(&self) -> Trust {
        self.trust.get()
    }

    /// Every write that had reached a partition by the moment that `heard_as_of` gives has been heard of.
    pub fn extend_trust(&self, heard_as_of: impl Fn(usize) -> Option<Moment>) {
        self.trust.extend(heard_as_of);
    }

    /// Every commit before `moment` has been invalidated in L2, and the node has heard of that.
    pub fn extend_feed_trust(&self, moment: Moment) {
        self.trust.extend_feed(moment);
    }

    /// Registers an answer that reflects every write of its dependencies up to `since`. `None` if it has none.
    pub fn depend(
        &self,
        list: Vec<Dependency>,
        foreign: Vec<(CacheRef, Arc<Dependencies>)>,
        since: WriteNumber,
    ) -> Option<Arc<Dependencies>> {
        (!(list.is_empty() && foreign.is_empty()))
            .then(|| Dependencies::new(&self.dependents, list, foreign, since))
    }

    pub fn written_since(&self, targets: &[Target], since: WriteNumber) -> bool {
        !targets.is_empty() && self.dependents.written_since(targets, since)
    }

    /// Voids what this node holds of `target`, in L1 and in flight, and all that was built from it.
    pub fn forget(&self, target: Target) {
        if !matches!(target, Target::Tag { .. })
            && let Some(region) = self.region(target.region())
        {
            region.forget(target);
        }
        self.dependents.note_write(target);
    }

    /// [`forget`](Self::forget) for a key, which puts the writer's own answer in its place if it can.
    pub fn replace(&self, region: &RegionState, key: Id, slot: u64, entry: Entry, now: Moment) {
        region.count_fill(region.l1.replace(key, slot, entry, now));
        self.dependents.note_write(region.target(key));
    }

    /// [`forget`](Self::forget) for a part of a region, whose new generation is known.
    pub fn clear(&self, region: &RegionState, part: Id, generation: Generation) {
        region.begin_epoch(&[self.partitions.of(part)], Some(generation));
        self.dependents.note_write(Target::Region { region: region.id, part });
    }

    /// L2 no longer has the state that `dependency` names, and may have lost it without a message. Whatever
    /// were built from this node's copies of that state would be void in L2 from the start.
    pub fn drop_copies_of(&self, dependency: Dependency) {
        let Dependency { target, etag } = dependency;
        if let Some(region) = self.region(target.region())
            && let Some(entries) = region.l1.entries()
        {
            entries.remove_if(target.id().short(), &|meta| meta.etag == etag);
        }
        for answer in self.dependents.of(target) {
            if answer.list().binary_search(&dependency).is_ok() {
                answer.outdate(WriteNumber::EARLIEST, Some(self.dependents.slots(target)[0]));
            }
        }
    }

    /// Messages of these partitions may have been lost. All that depends on them is void, in L1 and in flight.
    pub fn resync(&self, partitions: &[usize]) {
        if partitions.is_empty() {
            return;
        }
        for region in self.regions() {
            region.begin_epoch(partitions, None);
        }
        self.dependents.note_gap(partitions);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::protocol::{Etag, State, TagKinds};
    use std::time::Duration;

    /// A cache with one region of numbers.
    pub(crate) fn cache() -> (Arc<LocalCache>, Arc<RegionState>) {
        let settings = Settings::default();
        let make_store = Box::new(|room| Box::new(MokaStore::new(room)) as Box<dyn L1Store>);
        let cache = LocalCache::new("test", Partitions::ONE, &settings, make_store);
        let spec = RegionSpec::new::<u8, u8>("number", Role::Shared);
        let region = cache.add_region(&spec, &settings.regions).ok().unwrap();
        region.l1.prepare::<u8, u8>();
        (Arc::new(cache), region)
    }

    fn entry(cache: &LocalCache, region: &RegionState, key: Id, tag: Target) -> Entry {
        let claim = region.l1.claim(key, Moment(0));
        Entry {
            dependencies: cache.depend(vec![Dependency::unshared(tag)], Vec::new(), claim.since),
            claim,
            expires: Moment::NEVER,
            ends: Moment::NEVER,
            etag: Etag::NONE,
            grace: Duration::ZERO,
            state: State::Value,
            version: None,
            row: Arc::new(Row { key: 1_u8, value: Some(1_u8) }),
            tag_kinds: TagKinds::new(),
            timed: false,
            size: Size::default(),
        }
    }

    #[test]
    fn each_kind_of_write_voids_an_entry_and_keeps_out_one_that_is_on_its_way() {
        let (cache, region) = cache();
        let (key, tag) = (Id::key("test", "number", b"1"), Id::tag("test", "kind", b"1"));
        let tag = Target::Tag { kind: Id::tag_kind("test", "kind"), tag };
        let is_served = || {
            let read = |meta: &EntryMeta, _: &Row<u8, u8>| Some(region.is_current(meta.stamp()));
            region.l1.entries().unwrap().peek(1, read) == Some(true)
        };
        for write in [region.target(key), region.whole(), tag, tag.whole()] {
            let slow = entry(&cache, &region, key, tag);
            region.l1.fill(1, &entry(&cache, &region, key, tag), Moment(0));
            assert!(is_served());
            cache.forget(write);
            assert!(!is_served(), "{write:?}");
            region.l1.fill(1, &slow, Moment(0));
            assert!(!is_served(), "{write:?}");
        }
    }
}
