//! The two paths of a call, in the steps that an attribute's expansion takes.
//!
//! The expansion awaits the steps one by one, and the body in between, so that the arguments stay
//! with the method. No step holds an error across an await, so errors need not even be `Send`.

mod batch;
mod fetch;
mod hit;
pub mod not_found;
mod options;
mod outgoing;
pub mod probe;
mod read;
pub(crate) mod transaction;
mod write;

pub use batch::batch;
pub(crate) use fetch::Fetch;
pub use options::Options;
pub use read::read;
pub use transaction::{committed, transaction, transaction_blocking};
pub use write::{Plan, Write, finish};

use bytes::Bytes;

use crate::{
    AsKey, Cache, Label, Region,
    codec::Unstorable,
    context::{MODE, Mode},
    node::{Node, RegionState, Role},
    protocol::Id,
};

/// Takes any expression that leads to a `&'static Region`.
#[must_use]
pub fn region<K, V>(region: &'static Region<K, V>) -> &'static Region<K, V> {
    region
}

/// `cache = ..` on a read. A bare `Some` would give a worse error for a wrong type.
#[must_use]
pub fn named(cache: &Cache) -> Option<&Cache> {
    Some(cache)
}

/// An owned key, for a read whose future cannot borrow the arguments.
pub fn key_in<K, V, Via>(_: &Region<K, V>, key: &(impl AsKey<K, Via> + ?Sized)) -> K {
    key.to_key()
}

/// Runs a body. Cached reads in it ask the database.
pub fn body<F: Future>(body: F) -> impl Future<Output = F::Output> {
    MODE.scope(Mode::Bypass, body)
}

/// [`body`], for a method that is not async.
pub fn body_blocking<R>(body: impl FnOnce() -> R) -> R {
    MODE.sync_scope(Mode::Bypass, body)
}

/// The most tags that an entry may have, not counting their kinds.
const MOST_TAGS: usize = 1_000;

/// `None` for a key that is never cached.
pub(crate) fn key_id<K, V>(
    node: &Node,
    state: &RegionState,
    region: &Region<K, V>,
    key: &K,
) -> Option<Id> {
    let id = if state.role == Role::Tag { Id::tag } else { Id::key };
    (region.encode_key)(key)
        .map(|bytes| id(&node.app, state.name, &bytes))
        .or_else(|| unstorable_key(state))
}

/// Adds the ids of `labels` and of their kinds to `known`. `None` if no entry can have these tags.
fn tag_ids(node: &Node, state: &RegionState, known: &[Id], labels: &[Label]) -> Option<Vec<Id>> {
    if labels.len() > MOST_TAGS {
        count_unstorable(state, Unstorable::TooManyTags);
        return None;
    }
    let mut ids = known.to_vec();
    for label in labels {
        ids.extend(label.ids(&node.app, node.partitions).or_else(|| unstorable_key(state))?);
    }
    ids.sort_unstable();
    ids.dedup();
    Some(ids)
}

fn unstorable_key<T>(state: &RegionState) -> Option<T> {
    if state.counters.unstorable_keys.add(1) == 0 {
        tracing::warn!(
            region = state.name,
            "a key or tag is not equal to itself once serialized and deserialized, so it could pass \
             for another and is not cached; look for `#[serde(skip)]`, `untagged` or `Some(None)`"
        );
    }
    None
}

/// A value's bytes for L2, which are none if it does not go there.
fn seal<K, V>(
    node: &Node,
    state: &RegionState,
    region: &Region<K, V>,
    value: &V,
) -> Result<Bytes, Unstorable> {
    let (Some(sealer), Some(_)) = (&region.sealer, &node.link) else { return Ok(Bytes::new()) };
    (sealer.seal)(&node.codec, value, state.settings.max_value_size)
        .inspect(|sealed| state.histograms.value_size(sealed.len()))
        .inspect_err(|cause| count_unstorable(state, *cause))
}

/// What a value counts for in L1. `body` is its bytes for L2, if it has any.
fn weigh<K, V>(
    node: &Node,
    state: &RegionState,
    region: &Region<K, V>,
    value: Option<&V>,
    body: &[u8],
) -> u32 {
    let Some(value) = value.filter(|_| state.settings.l1_max_bytes.is_some()) else { return 0 };
    let bytes = match (region.weigher, &region.sealer) {
        (Some(weigher), _) => Some(weigher(value)),
        (None, Some(sealer)) if body.is_empty() => (sealer.encoded_len)(&node.codec, value),
        (None, sealer) => sealer.as_ref().map(|_| body.len()),
    };
    bytes.unwrap_or(size_of::<V>()).try_into().unwrap_or(u32::MAX)
}

fn count_unstorable(state: &RegionState, cause: Unstorable) {
    if state.counters.unstorable_values.add(1) == 0 {
        tracing::warn!(region = state.name, "a value was kept out of L2: {cause}");
    }
}
