use serde::{Serialize, de::DeserializeSeed};

use super::{Codec, CodecError};

/// JSON, with the `json` feature. Easy to read in Redis, but maps need simple keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl Codec for Json {
    fn name(&self) -> &'static str {
        "json"
    }

    fn encode<T: Serialize + ?Sized>(&self, value: &T) -> Result<Vec<u8>, CodecError> {
        Ok(serde_json::to_vec(value)?)
    }

    fn decode<'de, S: DeserializeSeed<'de>>(
        &self,
        bytes: &'de [u8],
        seed: S,
    ) -> Result<S::Value, CodecError> {
        Ok(seed.deserialize(&mut serde_json::Deserializer::from_slice(bytes))?)
    }
}
