//! The two paths of a call, in the steps that an attribute's expansion takes.
//!
//! The expansion awaits the steps one by one, and the body in between, so that the arguments stay
//! with the method. No step holds an error across an await, so errors need not even be `Send`.

mod load;
mod lookup;
mod options;
pub mod probe;
mod read;
mod write;

pub use options::Options;
pub use read::read;
pub use write::{Plan, Write, finish};

use bytes::Bytes;

use crate::{
    AsKey, Cache, Region,
    codec::Unstorable,
    context::IN_BODY,
    node::{Node, RegionState},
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

/// Runs a write's body. Cached reads in it ask the database.
pub fn body<F: Future>(body: F) -> impl Future<Output = F::Output> {
    IN_BODY.scope((), body)
}

/// [`body`], for a method that is not async.
pub fn body_blocking<R>(body: impl FnOnce() -> R) -> R {
    IN_BODY.sync_scope((), body)
}

/// `None` for a key that is never cached.
fn key_id<K, V>(node: &Node, state: &RegionState, region: &Region<K, V>, key: &K) -> Option<Id> {
    let bytes = (region.encode_key)(key);
    if bytes.is_none() && state.counters.unstorable_keys.add(1) == 0 {
        tracing::warn!(
            region = state.name,
            "a key is not equal to itself once serialized and deserialized, so it could pass for \
             another and is not cached; look for `#[serde(skip)]`, `untagged` or `Some(None)`"
        );
    }
    Some(Id::key(&node.app, state.name, &bytes?))
}

/// A value's body for L2, which is empty if there is no L2.
fn seal<K, V>(
    node: &Node,
    state: &RegionState,
    region: &Region<K, V>,
    value: &V,
) -> Result<Bytes, Unstorable> {
    if node.link.is_none() {
        return Ok(Bytes::new());
    }
    (region.sealer.seal)(&node.codec, value, state.settings.max_value_size).inspect_err(|cause| {
        if state.counters.unstorable_values.add(1) == 0 {
            tracing::warn!(region = state.name, "a value was kept out of L2: {cause}");
        }
    })
}
