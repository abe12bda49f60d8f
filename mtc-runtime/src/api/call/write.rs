//! A write: what its attribute gives it, and what that comes to when its body has ended.

use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

use super::{
    options::AsValue,
    probe::{Ending, Failure},
};
use crate::{
    AsKey, Cache, Region, Returns,
    api::context,
    codec::{AnyCodec, Measure, Sealed},
    local::Row,
    protocol::Change,
    read::{Options, WriteBody},
    write::{Answered, Ended, OpenWrite, OwnAnswer, Reach, begin},
};

/// What a write does if its body succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Stores the value, if it has a version.
    Update {
        /// Whether the attribute gives the version, which the region then need not.
        versioned: bool,
    },
    /// Leaves a tombstone.
    Delete,
    /// Leaves a fence.
    Invalidate,
    /// Voids the whole region.
    Clear,
}

/// One attribute's write. From `begin` to `end`, dropping it invalidates.
pub struct Write<K: 'static, V: 'static> {
    region: &'static Region<K, V>,
    plan: Plan,
    cache: Option<Cache>,
    /// `None` until they are known.
    keys: Option<Vec<K>>,
    value: Option<(V, Measure)>,
    /// Set by the attribute's `when`, `ttl` and `version`.
    pub options: Options,
    wrote: bool,
    new_row: bool,
    transactional: bool,
    open: Option<(OpenWrite, Arc<AnyCodec>)>,
}

impl<K, V> Write<K, V> {
    /// A write that has not begun.
    #[must_use]
    pub fn new(region: &'static Region<K, V>, plan: Plan) -> Self {
        let (cache, keys, value, open, wrote, new_row, transactional) = Default::default();
        let options = Options::new();
        Self { region, plan, cache, keys, value, options, wrote, new_row, transactional, open }
    }

    /// `cache = ..`
    pub fn cache(&mut self, cache: &Cache) {
        self.cache = Some(cache.clone());
    }

    /// `key = ..`. If it is given again and differs, both keys are invalidated.
    pub fn key<Via>(&mut self, key: &(impl AsKey<K, Via> + ?Sized))
    where
        K: Eq,
    {
        self.owned_key(key.to_key());
    }

    /// A key that the expansion put together from parts.
    pub fn owned_key(&mut self, key: K)
    where
        K: Eq,
    {
        let keys = self.keys.get_or_insert_default();
        if keys.first() != Some(&key) {
            keys.push(key);
            self.identify();
        }
    }

    /// `keys = ..`
    pub fn keys<Via>(&mut self, keys: impl IntoIterator<Item: AsKey<K, Via>>) {
        let keys: Vec<_> = keys.into_iter().map(|key| key.to_key()).collect();
        self.keys.get_or_insert_default().extend(keys);
        self.identify();
    }

    fn identify(&mut self) {
        if let (Some((open, _)), Some(keys)) = (&mut self.open, &self.keys) {
            open.set_keys(keys.iter().map(|key| self.region.keys.encode(key)));
        }
    }

    /// The region that it writes to.
    #[must_use]
    pub fn region(&self) -> &'static Region<K, V> {
        self.region
    }

    /// Whether the method may be in a transaction.
    pub fn transactional(&mut self, transactional: bool) {
        self.transactional = transactional;
    }

    /// `clear_on_error = ..`
    pub fn clear_if<E>(&mut self, Failure(error): Failure<E>, clears: impl FnOnce(&E) -> bool) {
        if error.is_some_and(|error| !clears(error)) {
            self.open = None;
        }
    }

    /// `new_row`
    pub fn new_row(&mut self) {
        self.new_row = true;
    }

    /// The body has ended, and the options that use `ret` come next.
    pub fn with_ret(&mut self, set: impl FnOnce(&mut Self)) {
        let now = self.open.as_ref().map(|(open, _)| open.now()).unwrap_or_default();
        set(self);
        self.options.start_ttl(now);
    }

    /// A value that may be built from other cached reads is not stored, as it would lack their dependencies.
    pub fn built_by(&mut self, body: &WriteBody) {
        let own = self.open.as_ref().and_then(|(open, _)| open.key());
        self.options.when(!body.has_read_others(own));
    }

    /// Whether the body's outcome says that it wrote a row.
    pub fn wrote(&mut self, wrote: bool) {
        self.wrote = wrote;
    }

    /// The value that the body returned, if it did.
    pub fn returned<'a>(&mut self, outcome: &'a impl Returns<V>) -> Option<&'a V>
    where
        V: Clone,
    {
        let value = outcome.value()?;
        self.value(value);
        self.wrote = true;
        Some(value)
    }

    /// `value = ..`
    pub fn value<Via>(&mut self, value: &impl AsValue<V, Via>)
    where
        V: Clone,
    {
        let value = value.as_value();
        // One that is too deeply nested to clone only invalidates.
        let measure = self.may_store().then(|| self.region.measure(value)).flatten();
        self.value = measure.map(|measure| (value.clone(), measure));
    }

    pub(crate) fn owned_value(&mut self, value: V) {
        self.value = self.region.measure(&value).map(|measure| (value, measure));
    }

    fn may_store(&self) -> bool {
        match self.plan {
            Plan::Update { versioned } => versioned || self.region.version.is_some(),
            Plan::Delete => true,
            Plan::Invalidate | Plan::Clear => false,
        }
    }
}

impl<K: Clone + Eq + Hash + Send + Sync, V: Clone + Send + Sync> Write<K, V> {
    /// Gives what [`begin`] needs, unless there is no cache.
    pub fn open(&mut self) -> Option<&mut OpenWrite> {
        self.open_as(match self.keys {
            Some(_) => Reach::Keys,
            None if self.new_row => Reach::NewRow,
            None => Reach::Region,
        })
    }

    /// The whole write, for one that the caller has made already.
    pub(crate) async fn report(mut self) {
        begin([self.open_as(Reach::AlreadyMade)]).await;
        self.wrote = true;
        Ended::send_all([self.end()]).await;
    }

    fn open_as(&mut self, reach: Reach) -> Option<&mut OpenWrite> {
        let engine = context::engine_for_write(self.cache.as_ref().map(|cache| &cache.0))?;
        let (binding, reader) = (engine.bindings.get(&self.region.spec), &engine.reader);
        let stores = self.may_store() && !self.transactional && binding.enabled;
        self.open = Some((
            OpenWrite::new(&reader.writes, &binding.region, reach),
            Arc::clone(&reader.codec),
        ));
        self.identify();
        let (open, _) = self.open.as_mut()?;
        self.options.start_ttl(open.now());
        // With an L2, a value that cannot go there has nothing to decide between competing writes.
        if stores && (self.region.sealer.is_some() || !open.has_l2()) {
            open.prepare_to_store();
        }
        Some(open)
    }

    /// The body has succeeded.
    #[must_use]
    pub fn end(mut self) -> Ended {
        let one_row = self.wrote && self.keys.as_ref().is_some_and(|keys| keys.len() == 1);
        // A version or a codec is the user's code: should it panic, the write is still open.
        let value = self.value.as_ref().map(|(value, _)| value);
        let version = self.options.version_of(self.region, value).filter(|_| one_row);
        let deleted = self.plan == Plan::Delete && self.options.when;
        let floor = version.map(|version| version.saturating_add(deleted.into()));
        let (change, own) = version.and_then(|version| self.answer(version)).unzip();
        let Some((open, _)) = self.open.take() else { return Ended::default() };
        open.succeed(
            change.unwrap_or(Change::Invalidate { floor }),
            own,
            self.plan == Plan::Clear,
            self.transactional,
        )
    }

    fn answer(&mut self, version: i64) -> Option<(Change, OwnAnswer)> {
        let (open, codec) = self
            .open
            .as_ref()
            .filter(|(open, _)| self.options.when && open.generation().is_some())?;
        let (region, key) = (open.region(), self.keys.as_ref()?.first()?.clone());
        let (value, measure) =
            if self.plan == Plan::Delete { None } else { Some(self.value.take()?) }.unzip();
        let (measure, mut sealed) = (measure.unwrap_or_default(), Sealed::EMPTY);
        if let (Some(value), Some(sealer), true) = (&value, &self.region.sealer, open.has_l2()) {
            sealed = region.count_sealed((sealer.seal)(
                codec,
                value,
                measure,
                region.settings.max_value_size,
            ))?;
        }
        region.l1.prepare::<K, V>();
        let (slot, row) = (region.l1.slot(&key), Arc::new(Row { key, value }));
        let until = self.options.until();
        open.answer(
            version,
            Answered { row, slot, sealed: sealed.bytes, size: measure.bytes, until },
        )
    }
}

impl<K, V> Drop for Write<K, V> {
    /// The body failed, panicked or was cancelled, and the database may have changed all the same.
    fn drop(&mut self) {
        let Some((open, _)) = self.open.take().filter(|(open, _)| open.has_started()) else {
            return;
        };
        if self.keys.is_none() && self.new_row {
            return open.fail_to_insert();
        }
        let keyless = self.keys.is_none() && self.plan != Plan::Clear;
        if keyless && open.region().counters.keyless_failures.add(1) == 0 {
            tracing::warn!(
                region = open.region().name,
                "a write failed before `ret` could tell its key, so the region is cleared; take \
                 the key from the arguments, mark an insert with `new_row`, or narrow `clear_on_error`"
            );
        }
        open.fail(self.keys.is_none());
    }
}

/// Gives a failed outcome back, and drops the writes. Otherwise starts their delivery, all in one
/// round trip, and gives a future of the outcome that waits for it.
pub fn finish<R, T, const N: usize, E: FnOnce() -> [Ended; N]>(
    ending: &Ending<R, T>,
    outcome: R,
    end: E,
) -> ControlFlow<R, impl Future<Output = R> + use<R, T, N, E>> {
    let Ending { split, join } = *ending;
    let success = match split(outcome) {
        Ok(success) => success,
        Err(failure) => return Break(failure),
    };
    let delivery = Ended::send_all(end());
    Continue(async move {
        delivery.await;
        join(success)
    })
}
