//! A read of one key.

use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
};

use super::{Options, fetch::Fetch, hit};
use crate::{AsKey, Cache, Region, Returns, block_on, context, node::Pulse};

/// Answers from L1, or else gives the rest of the read.
#[inline]
pub fn read<K, V, R, Via>(
    region: &'static Region<K, V>,
    cache: Option<&Cache>,
    key: &(impl AsKey<K, Via> + ?Sized),
    options: Options,
) -> ControlFlow<R, Read<K, V, R>>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    R: Returns<V>,
{
    // A hit's value is written where it is returned from, and not handed back through each closure.
    let (mut answer, mut fetch) = (None, None);
    context::with_node(cache.map(|cache| &*cache.0), |node| {
        let bound = node.regions.bound(&region.spec);
        let take = |value: Option<&V>| answer = R::from_answer(value.cloned());
        if !hit::bypasses(bound, &options) && !hit::from_l1(node, &bound.state, key, &options, take)
        {
            fetch = Some(Fetch::new(node, &bound.state, region))
                .and_then(|mut fetch| fetch.want(key.to_key()).then_some(fetch));
        }
    });
    let shape = Shape { from_answer: R::from_answer, into_answer: R::into_answer };
    match answer {
        Some(answer) => Break(answer),
        None => Continue(Read { fetch, options, shape }),
    }
}

/// [`Returns`], captured once, so that a wrong return type is one error and not one a step.
struct Shape<V, R> {
    from_answer: fn(Option<V>) -> Option<R>,
    into_answer: fn(R) -> Result<Option<V>, R>,
}

/// A read that L1 could not answer.
pub struct Read<K: 'static, V: 'static, R> {
    /// `None` if the read bypasses the cache.
    fetch: Option<Box<Fetch<K, V>>>,
    /// For the options that a hit has no use for.
    pub options: Options,
    shape: Shape<V, R>,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, R> Read<K, V, R> {
    /// Answers from another call's flight or from L2, or else goes on to the body.
    pub async fn resolve(mut self) -> ControlFlow<R, Self> {
        let Some(fetch) = &mut self.fetch else { return Continue(self) };
        // Boxed, so that what only a miss needs is not part of every call's future.
        if !Box::pin(fetch.resolve(&self.options)).await {
            return Continue(Self { fetch: None, ..self });
        }
        let answer = fetch.finish_if_answered().then(|| fetch.take_answer(0)).flatten();
        match answer.map(self.shape.from_answer) {
            Some(Some(answer)) => Break(answer),
            // There is no row, and the method has no way to say so but its own.
            Some(None) => Continue(Self { fetch: None, ..self }),
            None => Continue(self),
        }
    }

    /// [`resolve`](Self::resolve), for a method that is not async.
    pub fn resolve_blocking(mut self) -> ControlFlow<R, Self> {
        Fetch::will_block(self.fetch.as_deref_mut());
        block_on(self.resolve())
    }

    pub fn pulse(&self) -> Option<&Pulse> {
        self.fetch.as_ref()?.pulse()
    }

    /// Gives the body's outcome back, or else goes on to store it. `with_ret` sets the options that
    /// depend on the value.
    pub fn finish(
        mut self,
        outcome: R,
        with_ret: impl FnOnce(&V, &mut Options),
    ) -> ControlFlow<R, Self> {
        let Some(fetch) = &mut self.fetch else { return Break(outcome) };
        let answer = (self.shape.into_answer)(outcome);
        fetch.load_ended(answer.is_ok());
        answer
            .map_or_else(Break, Continue)
            .map_continue(|value| fetch.loaded(0, value, with_ret))?;
        Continue(self)
    }

    /// Gives what the body returned, or what a write stored in L2 while the body ran.
    pub async fn store(self) -> R {
        let Self { fetch: Some(mut fetch), shape, .. } = self else {
            unreachable!("`finish` goes on only with a fetch")
        };
        Box::pin(fetch.store()).await;
        let winner = fetch.answer(0).and_then(shape.from_answer);
        winner
            .or_else(|| fetch.own_answer(0).and_then(shape.from_answer))
            .unwrap_or_else(|| unreachable!("its own answer came out of this very type"))
    }
}
