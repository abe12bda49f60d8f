//! A read of one key.

use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use crate::{
    AsKey, Cache, Region, Returns,
    api::{
        context, inherit,
        region::rows::{TypedFetch, into_value, value_of},
    },
    block_on,
    engine::Binding,
    policy::Policies,
    read::{self, Found, Options, Reader, Route, from_l1, load, route},
};

/// Lets a background load that has something to fall back on end by that way, at its deadline.
const LAST_MOMENT: Duration = Duration::from_millis(10);

/// Answers from L1, or else gives the rest of the read, which takes `options` over. Moving them in would
/// be a measurable part of a hit.
#[inline]
pub fn read<K, V, R, Via>(
    region: &'static Region<K, V>,
    cache: Option<&Cache>,
    key: &(impl AsKey<K, Via> + ?Sized),
    options: &mut Options,
) -> ControlFlow<R, Read<K, V, R>>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    R: Returns<V>,
{
    // A hit's value is written where it is returned from, and not handed back through each closure.
    let (mut answer, mut fetch) = (None, None);
    let has_cache = context::with_engine(cache.map(|cache| &*cache.0), |engine| {
        let (reader, binding) = (&engine.reader, engine.bindings.get(&region.spec));
        let take = |value: Option<&V>| answer = R::from_answer(value.cloned());
        let route = route(&binding.region, options.when && binding.enabled);
        let found = match route {
            Route::Bypass => return,
            Route::Ordinary => from_l1(reader, &binding.region, key, options, true, take),
            Route::Verify => Found::Sampled,
            Route::Nested { .. } => Found::Miss,
        };
        // A method that cannot say "no row" runs its body even on a hit, and so within the limit.
        if found != Found::Hit || (answer.is_none() && binding.region.settings.max_loads.is_some())
        {
            let can_say_none = R::from_answer(None).is_some();
            fetch = begin(reader, binding, region, key.to_key(), (route, found), can_say_none);
        }
    });
    let shape = Shape { from_answer: R::from_answer, into_answer: R::into_answer };
    if let Some(answer) = answer {
        return Break(answer);
    }
    if has_cache.is_none() {
        read::note_uncacheable_read();
    }
    Continue(Read { fetch, options: std::mem::replace(options, Options::new()), shape })
}

#[inline(never)]
fn begin<K: Clone + Eq + Hash + Send + Sync, V: Clone + Send + Sync>(
    reader: &Arc<Reader>,
    binding: &Binding,
    region: &'static Region<K, V>,
    key: K,
    (route, found): (Route, Found),
    can_say_none: bool,
) -> Option<(TypedFetch<K, V>, Arc<Policies>)> {
    let mut typed = TypedFetch::new(reader, binding, region, route);
    typed.fetch.can_say_none = can_say_none;
    typed.want(key)?;
    typed.choose_policies(
        &binding.policies,
        found == Found::Sampled || reader.samples(&binding.region),
    );
    Some((typed, Arc::clone(&binding.policies)))
}

/// [`Returns`], captured once, so that a wrong return type is one error and not one a step.
struct Shape<V, R> {
    from_answer: fn(Option<V>) -> Option<R>,
    into_answer: fn(R) -> Result<Option<V>, R>,
}

/// A read that L1 could not answer.
pub struct Read<K: 'static, V: 'static, R> {
    /// `None` if the read bypasses the cache.
    fetch: Option<(TypedFetch<K, V>, Arc<Policies>)>,
    /// For the options that a hit has no use for.
    pub options: Options,
    shape: Shape<V, R>,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, R> Read<K, V, R> {
    /// Answers from another call's flight or from L2, or else goes on to the body.
    pub async fn resolve(mut self) -> ControlFlow<R, Self> {
        let Some((TypedFetch { fetch, .. }, _)) = &mut self.fetch else { return Continue(self) };
        // Boxed, so that what only a miss needs is not part of every call's future.
        if !Box::pin(read::look_up(fetch, &self.options)).await {
            return Continue(Self { fetch: None, ..self });
        }
        let answer = fetch
            .finish_if_answered()
            .then(|| fetch.take_answer(0))
            .flatten()
            .map(into_value::<K, V>);
        match answer.map(self.shape.from_answer) {
            Some(Some(answer)) => Break(answer),
            // There is no row, and the method has no way to say so but its own.
            Some(None) => Continue(Self { fetch: None, ..self }),
            None => Continue(self),
        }
    }

    /// [`resolve`](Self::resolve), for a method that is not async.
    pub fn resolve_blocking(mut self) -> ControlFlow<R, Self> {
        self.fetch.iter_mut().for_each(|(typed, _)| typed.fetch.blocking = true);
        block_on(self.resolve())
    }

    /// [`resolve`](Self::resolve) and then `rest`, for a read whose body may outlive its call. As soon as
    /// the call has an answer, what is left runs in a task of its own.
    pub async fn in_background<F>(mut self, rest: impl FnOnce(Self) -> F + Send + 'static) -> R
    where
        F: Future<Output = R> + Send + 'static,
        R: 'static,
    {
        let mut resolved = false;
        loop {
            if let Some((TypedFetch { fetch, .. }, policies)) = &mut self.fetch
                && read::begin(fetch, &self.options)
                && let Some(fallback) = fetch.fallback(0).filter(|_| !fetch.verifies)
                && let Some(answer) = (self.shape.from_answer)(value_of::<K, V>(fallback).cloned())
                && let Ok(callers) = tokio::runtime::Handle::try_current()
            {
                let room = fetch.is_checking(0).then(|| policies.room_for_background_audit());
                if matches!(room, Some(None)) {
                    return answer;
                }
                let (time, runtime) =
                    (load::detach(fetch) + LAST_MOMENT, Arc::clone(&fetch.reader.runtime));
                let work = async move {
                    let _room = room;
                    let read =
                        if resolved { Some(self) } else { self.resolve().await.continue_value() };
                    rest(read?).await;
                    Some(())
                };
                callers.spawn(inherit::carry(&context::SCOPE, async move {
                    runtime.stopping().run_until_cancelled(runtime.within(time, work)).await
                }));
                return answer;
            }
            if resolved {
                break;
            }
            (self, resolved) = match self.resolve().await {
                Break(answer) => return answer,
                Continue(read) => (read, true),
            };
        }
        rest(self).await
    }

    /// Runs the body. `None` if the read has been answered without it.
    pub fn load<F: Future>(&mut self, loader: F) -> impl Future<Output = Option<F::Output>> {
        load(self.fetch.as_mut().map(|(typed, _)| &mut *typed.fetch), loader)
    }

    /// [`load`](Self::load), for a method that is not async.
    pub fn load_blocking<T>(&mut self, loader: impl FnOnce() -> T) -> T {
        load::blocking(self.fetch.as_mut().map(|(typed, _)| &mut *typed.fetch), loader)
    }

    /// Gives the call's outcome, or else goes on to store the body's. `with_ret` sets the options that
    /// depend on the value.
    pub fn finish(
        mut self,
        outcome: Option<R>,
        with_ret: impl FnOnce(&V, &mut Options),
    ) -> ControlFlow<R, Self> {
        let Some((typed, _)) = &mut self.fetch else {
            return Break(
                outcome.unwrap_or_else(|| unreachable!("only a fetch ends a body early")),
            );
        };
        let answer = outcome.map(self.shape.into_answer);
        load::ended(&mut typed.fetch, matches!(answer, Some(Err(_))));
        if let Some(Ok(value)) = answer {
            let Some(too_deep) = typed.loaded(0, value, with_ret) else { return Continue(self) };
            typed.fetch.fail_flights();
            let outcome = (self.shape.from_answer)(Some(too_deep));
            return Break(outcome.unwrap_or_else(|| unreachable!("each type can hold a value")));
        }
        let fallback = typed.answer(0).and_then(self.shape.from_answer);
        Break(
            fallback
                .or(answer.and_then(Result::err))
                .unwrap_or_else(|| unreachable!("a body is ended early only for a value")),
        )
    }

    /// Gives what the body returned, or what a write stored in L2 while the body ran.
    pub async fn store(self) -> R {
        let Self { fetch: Some((mut typed, _)), shape, .. } = self else {
            unreachable!("`finish` goes on only with a fetch")
        };
        Box::pin(read::store(&mut typed.fetch)).await;
        let winner = typed.answer(0).and_then(shape.from_answer);
        winner
            .or_else(|| (shape.from_answer)(value_of::<K, V>(typed.fetch.own_answer(0)?).cloned()))
            .unwrap_or_else(|| unreachable!("its own answer came out of this very type"))
    }
}
