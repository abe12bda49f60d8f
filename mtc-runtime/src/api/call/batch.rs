//! A read of many keys, with one call of the body for those that the cache cannot answer.

use foldhash::HashMap;
use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

use crate::{
    AsKey, Cache, Region, ReturnsMany,
    api::{
        context,
        region::rows::{TypedFetch, into_value},
    },
    block_on,
    policy::Policies,
    read::{self, Found, Options, Route, from_l1, load},
    telemetry::Tier,
};

/// A batch, from its first key to its rows.
pub struct Batch<K: 'static, V: 'static, R> {
    /// `None` if the batch bypasses the cache.
    fetch: Option<TypedFetch<K, V>>,
    policies: Option<Arc<Policies>>,
    /// Whether its hits are audited.
    sampled: bool,
    /// Whether a key is looked up in L1 before it enters the fetch.
    is_ordinary: bool,
    /// Set by the attribute.
    pub options: Options,
    /// One for each distinct key, in the order of asking.
    keys: Vec<Asked<K, V>>,
    places: HashMap<K, usize>,
    /// How many keys were asked for, repeats included.
    asked: usize,
    /// What the body returned for no key of its own, or twice for one.
    strays: Vec<(K, V)>,
    from_rows: fn(Vec<(K, V)>) -> R,
    into_rows: IntoRows<K, V, R>,
}

type IntoRows<K, V, R> = fn(R, &mut dyn FnMut(&V) -> Option<K>) -> Result<Vec<(K, V)>, R>;

struct Asked<K, V> {
    key: K,
    /// Its first place among the caller's keys.
    position: usize,
    /// Its place in the fetch, if it is there.
    fetched: Option<usize>,
    known: bool,
    value: Option<V>,
}

/// A batch with no keys yet.
#[must_use]
pub fn batch<K, V, R, RowKey>(
    region: &'static Region<K, V>,
    cache: Option<&Cache>,
    options: Options,
) -> Batch<K, V, R>
where
    K: Clone + Eq + Send + Sync,
    V: Clone + Send + Sync,
    R: ReturnsMany<K, V, RowKey>,
{
    let (mut sampled, mut is_ordinary) = (false, false);
    let started = context::with_engine(cache.map(|cache| &*cache.0), |engine| {
        let binding = engine.bindings.get(&region.spec);
        let route = read::route(&binding.region, options.when && binding.enabled);
        let typed = (route != Route::Bypass)
            .then(|| TypedFetch::new(&engine.reader, binding, region, route))?;
        is_ordinary = route == Route::Ordinary;
        sampled = typed.fetch.verifies || engine.reader.samples(&binding.region);
        Some((typed, Arc::clone(&binding.policies)))
    });
    if started.is_none() {
        read::note_uncacheable_read();
    }
    let (fetch, policies) = started.flatten().unzip();
    let (keys, places, asked, strays) = Default::default();
    let (from_rows, into_rows) = (R::from_rows, R::into_rows);
    Batch {
        fetch,
        policies,
        sampled,
        is_ordinary,
        options,
        keys,
        places,
        asked,
        strays,
        from_rows,
        into_rows,
    }
}

impl<K: Clone + Eq + Hash + Send + Sync, V: Clone + Send + Sync, R> Batch<K, V, R> {
    /// Adds a key, and answers it from L1 if it can.
    pub fn ask<Via>(&mut self, key: &(impl AsKey<K, Via> + ?Sized)) {
        let (key, position) = (key.to_key(), self.asked);
        self.asked += 1;
        if *self.places.entry(key.clone()).or_insert(self.keys.len()) < self.keys.len() {
            return;
        }
        let mut asked = Asked { key, position, fetched: None, known: false, value: None };
        if let Some(typed) = &mut self.fetch {
            let (fetch, take) = (&mut typed.fetch, |value: Option<&V>| {
                asked.value = value.filter(|_| !self.sampled).cloned();
            });
            let is_hit = self.is_ordinary
                && from_l1::<K, V, _>(
                    &fetch.reader,
                    &fetch.region,
                    &asked.key,
                    &self.options,
                    false,
                    take,
                ) == Found::Hit;
            asked.known = is_hit && !self.sampled;
            if asked.known {
                fetch.trace.answered_by(Tier::L1);
            } else {
                asked.fetched = typed.want(asked.key.clone());
            }
        }
        self.keys.push(asked);
    }

    /// Answers from other calls' flights and from L2, and goes on to the body if a key is left.
    pub async fn resolve(mut self) -> ControlFlow<R, Self> {
        if let (Some(typed), Some(policies)) = (&mut self.fetch, self.policies.take()) {
            typed.choose_policies(&policies, self.sampled);
            if !Box::pin(read::look_up(&mut typed.fetch, &self.options)).await {
                self.fetch = None;
            }
        }
        self.take_answers();
        if self.keys.iter().all(|asked| asked.known) {
            Break(self.into_outcome())
        } else {
            Continue(self)
        }
    }

    /// [`resolve`](Self::resolve), for a method that is not async.
    pub fn resolve_blocking(mut self) -> ControlFlow<R, Self> {
        self.fetch.iter_mut().for_each(|typed| typed.fetch.blocking = true);
        block_on(self.resolve())
    }

    /// Of the caller's `ids`, in the order of asking, those that the body has to load.
    pub fn missing<'a, T: Clone + 'a, C: FromIterator<T>>(
        &self,
        ids: impl Iterator<Item = &'a T>,
    ) -> C {
        let mut missing = self.keys.iter().filter(|asked| !asked.known).peekable();
        let ids = ids
            .enumerate()
            .filter(|(at, _)| missing.next_if(|asked| asked.position == *at).is_some());
        ids.map(|(_, id)| id.clone()).collect()
    }

    pub(crate) fn missing_keys(&self) -> Vec<K> {
        self.keys.iter().filter(|asked| !asked.known).map(|asked| asked.key.clone()).collect()
    }

    /// Runs the body. `None` if every key has been answered without it.
    pub fn load<F: Future>(&mut self, loader: F) -> impl Future<Output = Option<F::Output>> {
        load(self.fetch.as_mut().map(|typed| &mut *typed.fetch), loader)
    }

    /// [`load`](Self::load), for a method that is not async.
    pub fn load_blocking<T>(&mut self, loader: impl FnOnce() -> T) -> T {
        load::blocking(self.fetch.as_mut().map(|typed| &mut *typed.fetch), loader)
    }

    /// [`finish_listed`](Self::finish_listed), for rows that come with their keys.
    pub fn finish(
        self,
        outcome: Option<R>,
        with_ret: impl FnMut(&V, &mut Options),
    ) -> ControlFlow<R, Self> {
        self.finish_listed(outcome, |_| None, with_ret)
    }

    /// Gives an error or what stands in for it, or else goes on to store the rows. `with_ret` sets each
    /// one's options.
    pub fn finish_listed(
        mut self,
        outcome: Option<R>,
        mut row_key: impl FnMut(&V) -> Option<K>,
        mut with_ret: impl FnMut(&V, &mut Options),
    ) -> ControlFlow<R, Self> {
        let rows = outcome.map(|outcome| (self.into_rows)(outcome, &mut row_key));
        if let Some(typed) = &mut self.fetch {
            load::ended(&mut typed.fetch, matches!(rows, Some(Err(_))));
        }
        let Some(Ok(rows)) = rows else {
            self.take_answers();
            let unanswered = self.keys.iter().any(|asked| !asked.known);
            let failure = rows.and_then(Result::err).filter(|_| unanswered);
            return Break(failure.unwrap_or_else(|| self.into_outcome()));
        };
        for (key, value) in rows {
            match self.places.get(&key).map(|place| &mut self.keys[*place]) {
                Some(asked) if !asked.known && asked.value.is_none() => asked.value = Some(value),
                _ => self.strays.push((key, value)),
            }
        }
        // The database matches keys in some way of its own, so a key without a row proves nothing.
        if let Some(TypedFetch { mut fetch, .. }) = self.fetch.take_if(|_| !self.strays.is_empty())
        {
            fetch.keep_out_of_entries();
            fetch.fail_flights();
            if fetch.region.counters.mismatched_batches.add(1) == 0 {
                tracing::warn!(
                    region = fetch.region.name,
                    "a batch returned a row for a key that it was not asked for, or two rows for \
                     one, so none was cached; check `row_key`, and normalise the keys"
                );
            }
        }
        if let Some(typed) = &mut self.fetch {
            for asked in self.keys.iter_mut().filter(|asked| !asked.known) {
                if let Some(place) = asked.fetched {
                    asked.value = typed.loaded(place, asked.value.take(), &mut with_ret);
                    asked.known = asked.value.is_some();
                }
            }
        }
        Continue(self)
    }

    /// Gives a row for each distinct key that has one, in the order of asking.
    pub async fn store(mut self) -> R {
        if let Some(typed) = &mut self.fetch {
            Box::pin(read::store(&mut typed.fetch)).await;
        }
        self.take_answers();
        self.into_outcome()
    }

    fn take_answers(&mut self) {
        let Some(TypedFetch { fetch, .. }) = &mut self.fetch else { return };
        let done = fetch.finish_if_answered();
        for asked in self.keys.iter_mut().filter(|asked| !asked.known) {
            let answer =
                |place| if done { fetch.take_answer(place) } else { fetch.answer(place).cloned() };
            if let Some(row) = asked.fetched.and_then(answer) {
                (asked.known, asked.value) = (true, into_value::<K, V>(row));
            }
        }
    }

    fn into_outcome(self) -> R {
        let rows = self.keys.into_iter().filter_map(|asked| Some((asked.key, asked.value?)));
        (self.from_rows)(rows.chain(self.strays).collect())
    }
}
