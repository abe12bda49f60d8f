//! What a read does before it leaves the calling thread: bypass the cache, or answer from L1.

use super::Options;
use crate::{
    AsKey, context,
    l1::{Facts, Row},
    node::{Bound, Node, RegionState, Trust},
};

#[inline]
pub(super) fn bypasses(bound: &Bound, options: &Options) -> bool {
    let bypasses = !options.when || !bound.enabled || context::reads_bypass();
    if bypasses {
        bound.state.counters.bypassed.bump();
    }
    bypasses
}

/// Lends `take` the key's value, or the news that it has none, if L1 knows. Tells whether it does.
#[inline]
pub(super) fn from_l1<K: 'static, V: 'static, Via>(
    node: &Node,
    state: &RegionState,
    key: &(impl AsKey<K, Via> + ?Sized),
    options: &Options,
    take: impl FnOnce(Option<&V>),
) -> bool {
    let Some(shelf) = &state.local.shelf else { return false };
    let (slot, trust) = (state.local.slot(key), node.trust());
    let usable = |facts: &Facts, row: &Row<K, V>| {
        (key.is_key(&row.key) && is_usable(node, state, trust, facts, options))
            .then(|| take(row.value.as_ref()))
    };
    let hit = shelf.peek(slot, usable).is_some();
    shelf.note_read(slot, hit);
    if hit {
        state.l1_hits.bump();
    } else {
        state.counters.l1_misses.bump();
    }
    hit
}

#[inline(always)]
#[expect(clippy::inline_always, reason = "the call is a measurable part of a hit")]
pub(super) fn is_usable(
    node: &Node,
    state: &RegionState,
    trust: Trust,
    facts: &Facts,
    options: &Options,
) -> bool {
    node.executor.clock.is_before(facts.expires.min(trust.ends(facts.began)))
        && facts.tags().is_none_or(|(tags, since)| node.tags.untouched(Some(tags), since))
        && options.accepts(facts.traits)
        && state.local.is_alive(facts, || node.now())
}
