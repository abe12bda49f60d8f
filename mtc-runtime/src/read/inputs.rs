//! All that a body has read through caches, flattened: an entry that is built from it depends on these.

use std::sync::Arc;

use crate::{
    local::{CacheRef, Dependencies, Provenance, WriteNumber},
    protocol::{Dependency, Etag, Moment, Target},
};

/// The most dependencies that an entry takes over in each cache.
pub(super) const MOST_DEPENDENCIES: usize = 1_000;

#[derive(Clone, Default)]
pub(super) struct Inputs {
    caches: Vec<FromCache>,
    /// Whether one of the reads gave something that no entry may be built from.
    pub is_uncacheable: bool,
}

/// Its moments are on that cache's clock.
#[derive(Clone)]
struct FromCache {
    cache: CacheRef,
    list: Vec<Dependency>,
    began: Moment,
    ends: Moment,
}

impl Inputs {
    pub fn is_empty(&self) -> bool {
        self.caches.is_empty() && !self.is_uncacheable
    }

    pub fn add(
        &mut self,
        cache: &CacheRef,
        list: impl IntoIterator<Item = Dependency>,
        began: Moment,
        ends: Moment,
    ) {
        let at = self.caches.iter().position(|from| from.cache == *cache).unwrap_or_else(|| {
            self.caches.push(FromCache { cache: cache.clone(), list: Vec::new(), began, ends });
            self.caches.len() - 1
        });
        let from = &mut self.caches[at];
        (from.began, from.ends) = (from.began.min(began), from.ends.min(ends));
        from.list.extend(list);
        if from.list.len() > 2 * MOST_DEPENDENCIES {
            narrow(&mut from.list, MOST_DEPENDENCIES);
        }
    }

    pub fn add_answer(&mut self, cache: &CacheRef, key: Target, answer: &Provenance) {
        let Provenance { etag, began, ends, ref dependencies } = *answer;
        let list = dependencies.iter().flat_map(|it| it.list()).copied();
        self.add(cache, list.chain([Dependency { target: key, etag }]), began, ends);
        for (cache, foreign) in dependencies.iter().flat_map(|it| it.foreign()) {
            self.add(cache, foreign.list().iter().copied(), Moment::default(), Moment::NEVER);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.is_uncacheable |= other.is_uncacheable;
        for FromCache { cache, list, began, ends } in &other.caches {
            self.add(cache, list.iter().copied(), *began, *ends);
        }
    }

    /// Leaves each cache's list sorted, and with `most` dependencies or one for each region and kind of tag.
    pub fn narrow(&mut self, most: usize) {
        self.caches.iter_mut().for_each(|from| narrow(&mut from.list, most));
    }

    pub fn all(&self) -> impl Iterator<Item = Dependency> {
        self.caches.iter().flat_map(|from| &from.list).copied()
    }

    pub fn in_cache(&self, cache: &CacheRef) -> impl Iterator<Item = Dependency> {
        self.from(cache).into_iter().flat_map(|from| &from.list).copied()
    }

    /// Every answer from `cache` reflects the writes that had reached L2 by then.
    pub fn began(&self, cache: &CacheRef) -> Moment {
        self.from(cache).map_or(Moment::NEVER, |from| from.began)
    }

    /// When the first of the answers ends, on the clock of `cache`.
    pub fn ends(&self, cache: &CacheRef) -> Moment {
        let converted = |from: &FromCache| match from.ends {
            ends if from.cache == *cache || ends == Moment::NEVER => ends,
            ends => cache.runtime.now() + ends.since(from.cache.runtime.now()),
        };
        self.caches.iter().map(converted).fold(Moment::NEVER, Moment::min)
    }

    /// Whether the L2 of `cache` can tell when an entry with these inputs and its own `tags` is out of date.
    pub fn can_be_shared(&self, cache: &CacheRef, tags: &[Target]) -> bool {
        self.caches.iter().all(|from| from.cache == *cache)
            && self.all().all(|it| it.etag != Etag::NONE || is_covered(it, tags))
    }

    /// Registers those in other caches than `own`. `None` if one of these is gone.
    pub fn register_foreign(
        &self,
        own: &CacheRef,
        since: WriteNumber,
    ) -> Option<Vec<(CacheRef, Arc<Dependencies>)>> {
        let foreign = self.caches.iter().filter(|from| from.cache != *own && !from.list.is_empty());
        let register = |FromCache { cache, list, .. }: &FromCache| {
            Some((cache.clone(), cache.local.upgrade()?.depend(list.clone(), Vec::new(), since)?))
        };
        foreign.map(register).collect()
    }

    fn from(&self, cache: &CacheRef) -> Option<&FromCache> {
        self.caches.iter().find(|from| from.cache == *cache)
    }
}

/// An entry's own tag is from before its body, so it stands for that tag in what the body loaded.
pub(super) fn is_covered(dependency: Dependency, own_tags: &[Target]) -> bool {
    dependency.etag == Etag::NONE && own_tags.binary_search(&dependency.target).is_ok()
}

/// The regions with the most dependencies give way first. Two etags of one key both stay, so that L2 finds
/// the entry out of date.
fn narrow(list: &mut Vec<Dependency>, most: usize) {
    let targets = list.iter().map(|dependency| dependency.target);
    let mut wholes: Vec<_> = targets.filter(|target| *target == target.whole()).collect();
    loop {
        list.retain(|dependency| !wholes.contains(&dependency.target.whole()));
        list.extend(wholes.iter().copied().map(Dependency::unshared));
        list.sort_unstable();
        list.dedup();
        let groups = list.chunk_by(|one, next| one.target.whole() == next.target.whole());
        match groups.max_by_key(|group| group.len()) {
            Some([member, _, ..]) if list.len() > most => wholes.push(member.target.whole()),
            _ => return,
        }
    }
}

#[test]
fn the_largest_region_gives_way_to_one_dependency() {
    use crate::protocol::Id;
    let keys = |name: &'static str, count: u8| {
        let target = move |key| Target::Key {
            region: Id::region("a", name),
            key: Id::key("a", name, &[key]),
        };
        (0..count).map(target).map(Dependency::unshared)
    };
    let mut list: Vec<_> = keys("many", 5).chain(keys("few", 2)).chain(keys("few", 2)).collect();
    let wholes =
        |list: &[Dependency]| list.iter().filter(|it| it.target == it.target.whole()).count();
    for (most, expected) in [(7, (7, 0)), (6, (3, 1)), (0, (2, 2))] {
        narrow(&mut list, most);
        assert_eq!((list.len(), wholes(&list)), expected);
    }
}
