//! A hash of a value as its type describes it: field and variant names, kinds and contents.
//!
//! A reader whose type has another shape gets another digest from the value that it decoded, even
//! where decoding succeeds. Walking the value instead of the type sees through `flatten`, untagged
//! enums and types that validate their input.

use serde::{
    Serialize, Serializer,
    ser::{
        SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
        SerializeTupleStruct, SerializeTupleVariant,
    },
};
use std::fmt::Error;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(super) fn digest<T: Serialize + ?Sized>(value: &T) -> Option<u64> {
    value.serialize(Digest).ok()
}

/// The kinds are part of the stored format: add to the end only.
#[derive(Clone, Copy)]
enum Kind {
    Bool,
    Integer,
    F32,
    F64,
    Text,
    Bytes,
    None,
    Some,
    Unit,
    Variant,
    Seq,
    Tuple,
    Map,
    Struct,
}

#[inline]
fn leaf(kind: Kind, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, kind as u64)
}

#[inline]
fn chain(before: u64, next: u64) -> u64 {
    xxh3_64_with_seed(&next.to_le_bytes(), before)
}

#[inline]
fn variant(name: &str) -> u64 {
    leaf(Kind::Variant, name.as_bytes())
}

struct Digest;

macro_rules! integers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(self, value: $type) -> Result<u64, Error> {
            Ok(chain(leaf(Kind::Integer, &value.to_le_bytes()), <$type>::MIN.count_ones().into()))
        }
    )*};
}

impl Serializer for Digest {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Unordered;
    type SerializeMap = Unordered;
    type SerializeTuple = Ordered;
    type SerializeTupleStruct = Ordered;
    type SerializeTupleVariant = Ordered;
    type SerializeStruct = Ordered;
    type SerializeStructVariant = Ordered;

    integers! {
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64,
        serialize_i128: i128, serialize_u128: u128
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_bool(self, value: bool) -> Result<u64, Error> {
        Ok(leaf(Kind::Bool, &[value.into()]))
    }

    fn serialize_f32(self, value: f32) -> Result<u64, Error> {
        Ok(leaf(Kind::F32, &value.to_le_bytes()))
    }

    fn serialize_f64(self, value: f64) -> Result<u64, Error> {
        Ok(leaf(Kind::F64, &value.to_le_bytes()))
    }

    fn serialize_char(self, value: char) -> Result<u64, Error> {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result<u64, Error> {
        Ok(leaf(Kind::Text, value.as_bytes()))
    }

    fn serialize_bytes(self, value: &[u8]) -> Result<u64, Error> {
        Ok(leaf(Kind::Bytes, value))
    }

    fn serialize_none(self) -> Result<u64, Error> {
        Ok(leaf(Kind::None, &[]))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<u64, Error> {
        Ok(chain(Kind::Some as u64, value.serialize(self)?))
    }

    fn serialize_unit(self) -> Result<u64, Error> {
        Ok(leaf(Kind::Unit, &[]))
    }

    fn serialize_unit_struct(self, _: &str) -> Result<u64, Error> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &str, _: u32, name: &str) -> Result<u64, Error> {
        Ok(variant(name))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &str,
        value: &T,
    ) -> Result<u64, Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &str,
        value: &T,
    ) -> Result<u64, Error> {
        Ok(chain(variant(name), value.serialize(self)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Unordered, Error> {
        Ok(Unordered { kind: Kind::Seq, key: 0, sum: 0 })
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Unordered, Error> {
        Ok(Unordered { kind: Kind::Map, key: 0, sum: 0 })
    }

    fn serialize_tuple(self, _: usize) -> Result<Ordered, Error> {
        Ok(Ordered(Kind::Tuple as u64))
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Ordered, Error> {
        self.serialize_tuple(len)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Ordered, Error> {
        Ok(Ordered(variant(name)))
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Ordered, Error> {
        Ok(Ordered(Kind::Struct as u64))
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Ordered, Error> {
        Ok(Ordered(variant(name)))
    }
}

/// Hash sets and maps come out in another order on every node, so order cannot count.
struct Unordered {
    kind: Kind,
    key: u64,
    sum: u64,
}

impl SerializeSeq for Unordered {
    type Ok = u64;
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.sum = self.sum.wrapping_add(chain(self.key, value.serialize(Digest)?));
        Ok(())
    }

    fn end(self) -> Result<u64, Error> {
        Ok(chain(self.kind as u64, self.sum))
    }
}

impl SerializeMap for Unordered {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = key.serialize(Digest)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.serialize_element(value)
    }

    fn end(self) -> Result<u64, Error> {
        SerializeSeq::end(self)
    }
}

struct Ordered(u64);

macro_rules! positional {
    ($($trait:ident::$method:ident),*) => {$(
        impl $trait for Ordered {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
                self.0 = chain(self.0, value.serialize(Digest)?);
                Ok(())
            }

            fn end(self) -> Result<u64, Error> {
                Ok(self.0)
            }
        }
    )*};
}

positional!(
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

macro_rules! named {
    ($($trait:ident),*) => {$(
        impl $trait for Ordered {
            type Ok = u64;
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &str,
                value: &T,
            ) -> Result<(), Error> {
                self.0 = chain(xxh3_64_with_seed(name.as_bytes(), self.0), value.serialize(Digest)?);
                Ok(())
            }

            /// A field that `skip_serializing_if` leaves out is part of the shape all the same.
            fn skip_field(&mut self, name: &str) -> Result<(), Error> {
                self.0 = xxh3_64_with_seed(name.as_bytes(), self.0);
                Ok(())
            }

            fn end(self) -> Result<u64, Error> {
                Ok(self.0)
            }
        }
    )*};
}

named!(SerializeStruct, SerializeStructVariant);
