//! Between a region's own types and the rows that the rest of the cache handles without them.

use std::{any::Any, hash::Hash, sync::Arc};

use crate::{
    Region,
    codec::{AnyCodec, Measure, Sealed, Shape, Unstorable},
    engine::Binding,
    local::{Row, SharedRow},
    read::{self, Fetch, Loaded, Options, Reader, Route, RowType},
};

impl<K: Clone + Send + Sync + 'static, V: Send + Sync + 'static> RowType for Region<K, V> {
    fn is_shared(&self) -> bool {
        self.sealer.is_some()
    }

    fn open(&self, codec: &AnyCodec, key: &SharedRow, sealed: &[u8]) -> Option<(SharedRow, Shape)> {
        let (value, shape) = (self.sealer.as_ref()?.open)(codec, sealed)?;
        Some((Arc::new(Row { key: key.typed::<K, V>()?.key.clone(), value: Some(value) }), shape))
    }

    fn seal(
        &self,
        codec: &AnyCodec,
        row: &SharedRow,
        measure: Measure,
        most: usize,
    ) -> Result<Sealed, Unstorable> {
        let (sealer, value) =
            self.sealer.as_ref().zip(value_of::<K, V>(row)).ok_or(Unstorable::NotEncoded)?;
        (sealer.seal)(codec, value, measure, most)
    }

    fn measure_row(&self, row: &SharedRow) -> Option<Measure> {
        value_of::<K, V>(row).map_or(Some(Measure::default()), |value| self.measure(value))
    }

    fn equal(&self, one: &SharedRow, other: &SharedRow) -> Option<bool> {
        Some(match (value_of::<K, V>(one), value_of::<K, V>(other)) {
            (Some(one), Some(other)) => self.equal?(one, other),
            (one, other) => one.is_none() && other.is_none(),
        })
    }
}

pub(crate) fn value_of<K: 'static, V: 'static>(row: &SharedRow) -> Option<&V> {
    row.typed::<K, V>()?.value.as_ref()
}

/// Moves a value that nothing else has.
pub(crate) fn into_value<K: Send + Sync + 'static, V: Clone + Send + Sync + 'static>(
    row: SharedRow,
) -> Option<V> {
    let row = Arc::try_unwrap((row as Arc<dyn Any + Send + Sync>).downcast::<Row<K, V>>().ok()?);
    row.map_or_else(|shared| shared.value.clone(), |row| row.value)
}

/// A [`Fetch`] of one region's keys.
pub(crate) struct TypedFetch<K: 'static, V: 'static> {
    pub fetch: Box<Fetch>,
    region: &'static Region<K, V>,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> TypedFetch<K, V> {
    pub fn new(
        reader: &Arc<Reader>,
        binding: &Binding,
        region: &'static Region<K, V>,
        route: Route,
    ) -> Self {
        binding.region.l1.prepare::<K, V>();
        Self { fetch: Fetch::new(reader, &binding.region, region, route), region }
    }

    /// Adds a key and gives its place, unless it is one that is never cached.
    pub fn want(&mut self, key: K) -> Option<usize>
    where
        K: Hash,
    {
        let (slot, encoded) =
            (self.fetch.region.l1.slot::<K, _>(&key), self.region.keys.encode(&key));
        self.fetch.want(Arc::new(Row::<K, V> { key, value: None }), encoded.as_ref(), slot)
    }

    /// For when it has all its keys.
    pub fn choose_policies(&mut self, policies: &crate::policy::Policies, audited: bool) {
        let chosen = policies.for_call(&self.fetch, audited && self.region.equal.is_some());
        self.fetch.set_policies(chosen);
    }

    #[expect(clippy::option_option, reason = "no answer is not the answer that there is no row")]
    pub fn answer(&self, place: usize) -> Option<Option<V>> {
        self.fetch.answer(place).map(|row| value_of::<K, V>(row).cloned())
    }

    /// Takes what the body found for a key. `with_ret` sets the options that depend on the value.
    ///
    /// Gives back a value that is too deeply nested to clone.
    pub fn loaded(
        &mut self,
        place: usize,
        value: Option<V>,
        with_ret: impl FnOnce(&V, &mut Options),
    ) -> Option<V> {
        let (mut row, mut options) =
            (Arc::clone(self.fetch.key(place)), self.fetch.options.clone());
        let (mut version, mut measure) = (None, Measure::default());
        if let (Some(value), Some(Row { key, .. })) = (value, row.typed::<K, V>()) {
            let Some(measured) = self.region.measure(&value) else {
                read::too_deep(&mut self.fetch, place);
                return Some(value);
            };
            with_ret(&value, &mut options);
            (version, measure) = (options.version_of(self.region, Some(&value)), measured);
            row = Arc::new(Row { key: key.clone(), value: Some(value) });
        }
        read::loaded(&mut self.fetch, place, Loaded { row, version, measure, options });
        None
    }
}
