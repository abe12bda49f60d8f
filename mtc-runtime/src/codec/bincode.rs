use bincode::config::{Config, standard};
use serde::{Serialize, de::DeserializeSeed};

use super::{Codec, CodecError};

/// bincode 2, with the `bincode` feature. Compact, but it cannot read `flatten`, untagged enums or
/// other self-describing types, so such values stay out of L2.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bincode;

/// Bytes of another type's shape read as wild lengths, which the limit keeps from being allocated.
fn config() -> impl Config {
    standard().with_limit::<{ 512 << 20 }>()
}

impl Codec for Bincode {
    fn name(&self) -> &'static str {
        "bincode2"
    }

    fn encode<T: Serialize + ?Sized>(&self, value: &T) -> Result<Vec<u8>, CodecError> {
        Ok(bincode::serde::encode_to_vec(value, config())?)
    }

    fn decode<'de, S: DeserializeSeed<'de>>(
        &self,
        bytes: &'de [u8],
        seed: S,
    ) -> Result<S::Value, CodecError> {
        Ok(bincode::serde::seed_decode_from_slice(seed, bytes, config())?.0)
    }
}
