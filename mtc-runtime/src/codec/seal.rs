//! The body of a stored value: a checksum, a digest, and what the codec wrote.

use bytes::{Buf, BufMut, Bytes};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{AnyCodec, digest::digest};
use crate::Value;

/// Why a value stays out of L2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unstorable {
    #[error("the codec cannot encode it; change the type's `Serialize` or choose another codec")]
    NotEncoded,
    #[error(
        "the codec cannot decode what it encoded; make `Deserialize` match `Serialize`, or \
         choose a self-describing codec"
    )]
    NotDecoded,
    #[error(
        "it is not equal to itself once encoded and decoded; look for `#[serde(skip)]`, \
         `Some(None)` or NaN, or make the region `local_only`"
    )]
    Changed,
    #[error("it is larger than `max_value_size`; raise that, or cache less")]
    TooLarge,
    #[error("it has more than a thousand tags; give it fewer and broader ones")]
    TooManyTags,
}

/// A value type's serde code, captured where the region is declared.
pub(crate) struct Sealer<V> {
    pub seal: fn(&AnyCodec, &V, usize) -> Result<Bytes, Unstorable>,
    pub open: fn(&AnyCodec, &[u8]) -> Option<V>,
    pub encoded_len: fn(&AnyCodec, &V) -> Option<usize>,
}

impl<V: Value> Sealer<V> {
    pub const NEW: Self =
        Self { seal, open, encoded_len: |codec, value| Some(codec.encode(value)?.len()) };
}

fn seal<V: Value>(codec: &AnyCodec, value: &V, max_size: usize) -> Result<Bytes, Unstorable> {
    let payload = codec.encode(value).ok_or(Unstorable::NotEncoded)?;
    if payload.len() > max_size {
        return Err(Unstorable::TooLarge);
    }
    let decoded: V = codec.decode(&payload).ok_or(Unstorable::NotDecoded)?;
    if decoded != *value {
        return Err(Unstorable::Changed);
    }
    let mut body = Vec::with_capacity(16 + payload.len());
    body.put_u64(checksum(codec, &payload));
    body.put_u64(fingerprint(&decoded).ok_or(Unstorable::NotEncoded)?);
    body.put_slice(&payload);
    Ok(body.into())
}

fn open<V: Value>(codec: &AnyCodec, mut body: &[u8]) -> Option<V> {
    let (sum, print) = (body.try_get_u64().ok()?, body.try_get_u64().ok()?);
    // Decoders recurse as deep as their input says, so they get only what they wrote themselves.
    if sum != checksum(codec, body) {
        return None;
    }
    codec.decode(body).filter(|value| fingerprint(value) == Some(print))
}

fn checksum(codec: &AnyCodec, payload: &[u8]) -> u64 {
    xxh3_64_with_seed(payload, xxh3_64(codec.name().as_bytes()))
}

/// The size is the only trace that a `#[serde(skip)]` field leaves.
fn fingerprint<V: Value>(value: &V) -> Option<u64> {
    digest(&(size_of::<V>() as u64, value))
}
