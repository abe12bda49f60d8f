use serde::{Serialize, de::DeserializeSeed};

use super::{Codec, CodecError};

/// MessagePack with field names: the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

impl Codec for MessagePack {
    fn name(&self) -> &'static str {
        "msgpack"
    }

    fn encode<T: Serialize + ?Sized>(&self, value: &T) -> Result<Vec<u8>, CodecError> {
        Ok(rmp_serde::to_vec_named(value)?)
    }

    fn decode<'de, S: DeserializeSeed<'de>>(
        &self,
        bytes: &'de [u8],
        seed: S,
    ) -> Result<S::Value, CodecError> {
        Ok(seed.deserialize(&mut rmp_serde::Deserializer::from_read_ref(bytes))?)
    }
}
