//! Regions: their declaration, and the API without attributes.

use std::{
    fmt,
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use crate::{
    AsKey, Key, Returns, ReturnsMany, Value,
    call::{self, Options, Plan, Write},
    codec::Sealer,
    key,
    node::{RegionSpec, Role},
};

/// A named set of entries with one key type and one value type. Declare it as a `static`.
///
/// ```
/// # use std::time::Duration;
/// # #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
/// # struct User { version: i64 }
/// use mtc_runtime::Region;
///
/// static USERS: Region<i64, User> =
///     Region::new("user").version(|user: &User| user.version).ttl(Duration::from_mins(30));
/// ```
///
/// A region holds no entries itself. Its methods, like the attributes, use the cache of the
/// enclosing [`scope`](crate::Cache::scope), or else the installed one.
pub struct Region<K, V> {
    pub(crate) spec: RegionSpec,
    pub(crate) version: Option<fn(&V) -> i64>,
    pub(crate) weigher: Option<fn(&V) -> usize>,
    pub(crate) encode_key: fn(&K) -> Option<key::KeyBytes>,
    /// `None` if its values never go to L2.
    pub(crate) sealer: Option<Sealer<V>>,
}

macro_rules! overrides {
    ($($name:ident($value:ident: $type:ty) = $stored:expr;)*) => {$(
        #[doc = concat!("Overrides [`Builder::", stringify!($name), "`](crate::Builder::", stringify!($name), ").")]
        #[must_use]
        pub const fn $name(mut self, $value: $type) -> Self {
            self.spec.overrides.$name = Some($stored);
            self
        }
    )*};
}

impl<K, V> Region<K, V> {
    /// Declares a region. Its name is part of every key, and unique within an application.
    #[must_use]
    pub const fn new(name: &'static str) -> Self
    where
        K: Key,
        V: Value,
    {
        Self { sealer: Some(Sealer::NEW), ..Self::in_role(name, Role::Shared) }
    }

    /// Declares a region whose values stay in each node's L1 and never reach Redis, while its
    /// invalidations still reach every node.
    ///
    /// Its values need only `Clone`, so it suits secrets and types with `#[serde(skip)]`. Each node
    /// loads for itself, and with an L2 every write just invalidates.
    #[must_use]
    pub const fn local_only(name: &'static str) -> Self
    where
        K: Key,
    {
        Self::in_role(name, Role::LocalOnly)
    }

    pub(crate) const fn in_role(name: &'static str, role: Role) -> Self
    where
        K: Key,
    {
        Self {
            spec: RegionSpec::new(name, role),
            version: None,
            weigher: None,
            encode_key: key::encode,
            sealer: None,
        }
    }

    /// Tells the row's version, which lets a write store its value where it would otherwise
    /// invalidate.
    ///
    /// The version must grow with every update, and the key must name one row for life: an id, not
    /// an e-mail address. A timestamp will not do, since it can go backwards.
    #[must_use]
    pub const fn version(mut self, version: fn(&V) -> i64) -> Self {
        self.version = Some(version);
        self
    }

    /// Tells how many bytes a value counts for against [`l1_max_bytes`](Self::l1_max_bytes).
    ///
    /// Without it a value counts for its encoded size, or if it has none, for `size_of::<V>()`.
    #[must_use]
    pub const fn weigher(mut self, weigher: fn(&V) -> usize) -> Self {
        (self.weigher, self.spec.weighed) = (Some(weigher), true);
        self
    }

    overrides! {
        ttl(ttl: Duration) = ttl;
        ttl_jitter(fraction: f64) = fraction;
        missing_ttl(ttl: Duration) = ttl;
        tombstone_ttl(ttl: Duration) = ttl;
        l1_ttl(ttl: Duration) = ttl;
        l1_idle_ttl(ttl: Duration) = Some(ttl);
        l1_capacity(entries: u64) = entries;
        l1_max_bytes(bytes: u64) = Some(bytes);
        max_value_size(bytes: usize) = bytes;
        load_wait(wait: Duration) = wait;
    }

    /// Turns L1 off for this region, so that every read goes to L2.
    #[must_use]
    pub const fn l2_only(mut self) -> Self {
        self.spec.overrides.l2_only = Some(true);
        self
    }

    /// The name under which [`Stats`](crate::Stats) lists the region.
    #[must_use]
    pub const fn name(&self) -> &'static str {
        self.spec.name
    }
}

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
        let miss = match call::read(self, None, &key, Options::new()) {
            Break(hit) => return hit,
            Continue(miss) => miss,
        };
        let loading = match miss.resolve().await {
            Break(answer) => return answer,
            Continue(loading) => loading,
        };
        let storing = {
            let loaded = call::watched(loading.pulse(), async { load().await }).await;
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
        let batch = match batch.resolve().await {
            Break(answers) => return answers,
            Continue(batch) => batch,
        };
        let storing = {
            let missing = batch.missing_keys();
            let loaded = call::watched(batch.pulse(), async { load(missing).await }).await;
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
    /// It also just invalidates for `settle` after a [`clear`](Self::clear), since the cache cannot
    /// tell whether `value` is from before the clear.
    pub async fn update<Via>(&'static self, key: impl AsKey<K, Via>, value: V) {
        let mut write = Write::new(self, Plan::Update { versioned: false });
        write.key(&key);
        write.owned_value(value);
        write.report().await;
    }

    /// Reports that the row was deleted at `version`, once that is committed. Reads get `None`
    /// without a load.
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
}

impl<K, V> fmt::Debug for Region<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("name", &self.spec.name).finish_non_exhaustive()
    }
}
