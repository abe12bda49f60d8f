//! What can be called on a region.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::{Keys, Progress, rows::TypedFetch, survey};
use crate::{
    AsKey, Inspection, Key, Region, Returns, ReturnsMany,
    api::{
        call::{self, Plan, Write},
        context,
    },
    engine::Binding,
    read::{self, Options, Reader, Route},
};

impl<K: Key, V: Clone + Send + Sync + 'static> Region<K, V> {
    /// Answers from the cache, or else from `load`, as [`cached_read`](crate::cached_read) does.
    pub async fn get_or_load<Via, F>(
        &'static self,
        key: impl AsKey<K, Via>,
        load: impl FnOnce() -> F,
    ) -> F::Output
    where
        F: Future<Output: Returns<V>>,
    {
        let miss = match call::read(self, None, &key, &mut Options::new()) {
            Break(hit) => return hit,
            Continue(miss) => miss,
        };
        let mut loading = match miss.resolve().await {
            Break(answer) => return answer,
            Continue(loading) => loading,
        };
        let storing = {
            let loaded = loading.load(async { load().await }).await;
            match loading.finish(loaded, |_, _| ()) {
                Break(unstored) => return unstored,
                Continue(storing) => storing,
            }
        };
        storing.store().await
    }

    /// Answers many keys, as [`cached_batch`](crate::cached_batch) does. `load` is called at most
    /// once, with the keys that the cache cannot answer, and returns a map of those that have a row.
    pub async fn get_many<Via, F>(
        &'static self,
        keys: impl IntoIterator<Item: AsKey<K, Via>>,
        load: impl FnOnce(Vec<K>) -> F,
    ) -> F::Output
    where
        F: Future<Output: ReturnsMany<K, V>>,
    {
        let mut batch = call::batch(self, None, Options::new());
        for key in keys {
            batch.ask(&key);
        }
        let mut batch = match batch.resolve().await {
            Break(answers) => return answers,
            Continue(batch) => batch,
        };
        let storing = {
            let missing = batch.missing_keys();
            let loaded = batch.load(async { load(missing).await }).await;
            match batch.finish(loaded, |_, _| ()) {
                Break(failure) => return failure,
                Continue(storing) => storing,
            }
        };
        storing.store().await
    }

    /// Reports a new row, once it is committed. The same as [`update`](Self::update).
    pub async fn insert<Via>(&'static self, key: impl AsKey<K, Via>, value: V) {
        self.update(key, value).await;
    }

    /// Reports a changed row, once that is committed, as [`cache_update`](crate::cache_update)
    /// does. In a region without a version, it invalidates.
    ///
    /// Call it within [`settle`](crate::Builder::settle) of the commit. The cache cannot tell when in that
    /// time the write began, so it only invalidates if the key was deleted or invalidated in it. With an L2,
    /// it also does so unless L2 has had the key for that long.
    pub async fn update<Via>(&'static self, key: impl AsKey<K, Via>, value: V) {
        let mut write = Write::new(self, Plan::Update { versioned: false });
        write.key(&key);
        write.owned_value(value);
        write.report().await;
    }

    /// Reports that the row was deleted at `version`, once that is committed. Reads get `None`,
    /// without a load on the same terms as for [`update`](Self::update).
    pub async fn evict<Via>(&'static self, key: impl AsKey<K, Via>, version: i64) {
        let mut write = Write::new(self, Plan::Delete);
        write.key(&key);
        write.options.version(&version);
        write.report().await;
    }

    /// Reports that the row changed in some way, once that is committed. The next read loads it.
    pub async fn invalidate<Via>(&'static self, key: impl AsKey<K, Via>) {
        let mut write = Write::new(self, Plan::Invalidate);
        write.key(&key);
        write.report().await;
    }

    /// Invalidates every key on every node, at a cost that does not depend on their number.
    pub async fn clear(&'static self) {
        Write::new(self, Plan::Clear).report().await;
    }

    /// Shows what each tier holds for a key, and changes neither.
    ///
    /// `None` if there is no cache, or the key is one that is never cached.
    pub async fn inspect<Via>(&'static self, key: impl AsKey<K, Via>) -> Option<Inspection> {
        let (reader, binding) = self.on_node()?;
        let mut typed = TypedFetch::new(&reader, &binding, self, Route::Ordinary);
        typed.want(key.to_key())?;
        Some(read::inspect(&mut typed.fetch).await)
    }

    /// Calls `read`, which is the region's cached method, for each key, `concurrency` at a time.
    /// `progress` hears of each key that is done. A read that fails does not stop the others.
    pub async fn warm<Via, F>(
        &'static self,
        keys: impl Keys<K, Via>,
        concurrency: usize,
        read: impl Fn(K) -> F,
        mut progress: impl FnMut(Progress),
    ) -> Progress
    where
        F: Future<Output: Returns<V>>,
    {
        let visit = |key| survey::succeeds(read(key));
        survey::survey(keys.into_keys(), concurrency, visit, |so_far, _| progress(*so_far)).await
    }

    /// Audits each of the keys that is cached, through `read`, which is the region's cached method.
    /// `on_mismatch` gets each key whose entry was wrong. Other keys cost no load.
    ///
    /// If an entry differs from the database, it returns only once a write would have been heard of,
    /// a little over `settle` later.
    pub async fn reconcile<Via, F>(
        &'static self,
        keys: impl Keys<K, Via>,
        concurrency: usize,
        read: impl Fn(K) -> F,
        on_mismatch: impl FnMut(K),
    ) -> Progress
    where
        F: Future<Output: Returns<V>>,
    {
        survey::reconcile(self, keys.into_keys(), concurrency, read, on_mismatch).await
    }

    /// The `count` keys whose values this node's L1 has served most often of late, the hottest first.
    /// It needs [`track_hot_keys`](Self::track_hot_keys), and gives none without.
    #[must_use]
    pub fn hot_keys(&'static self, count: usize) -> Vec<K> {
        let Some((reader, Binding { region, .. })) = self.on_node() else { return Vec::new() };
        if !region.settings.track_hot_keys {
            tracing::warn!(region = region.name, "`hot_keys` needs the setting `track_hot_keys`");
        }
        let hottest =
            region.l1.entries().map(|entries| entries.hottest::<K, V>(count, reader.runtime.now()));
        hottest.unwrap_or_default()
    }

    /// Keeps a Bloom filter of the keys that have a row, so that reads of other keys answer `None`
    /// without a load. It runs until it is dropped or the cache shuts down.
    ///
    /// `all_keys` has to give every key that has a row, exactly as reads spell it. A build begins at the
    /// start, `rebuild_every` after the last one, and whenever the node may have missed a write; it reads
    /// the keys `settle` later. Reads go to the database while there is no filter to vouch for.
    ///
    /// A filter takes 1.2 bytes for each of `expected_keys`, and lets 1% of absent keys through. With
    /// more keys it lets more through.
    #[cfg(feature = "bloom")]
    pub async fn keep_filter<Via, S: Keys<K, Via>>(
        &'static self,
        expected_keys: u32,
        rebuild_every: std::time::Duration,
        all_keys: impl FnMut() -> S,
    ) {
        if let Some((reader, binding)) = self.on_node() {
            let keeping = super::filter::keep(
                self,
                &reader,
                &binding,
                expected_keys,
                rebuild_every,
                all_keys,
            );
            reader.runtime.stopping().run_until_cancelled(keeping).await;
        }
    }

    /// The scope's or the installed cache, and its part of the region.
    fn on_node(&self) -> Option<(Arc<Reader>, Binding)> {
        context::with_engine(None, |engine| {
            (Arc::clone(&engine.reader), engine.bindings.get(&self.spec).clone())
        })
    }
}
