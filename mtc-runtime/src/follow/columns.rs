//! Makes a key from the text of a row's columns, through the key type's `Deserialize`.
//!
//! Tuples and structs take one column for each field, in order. `Option` takes `NULL` as `None`.

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, SeqAccess, Visitor,
};
use std::fmt::Display;

/// What a column's text is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Integer,
    /// `t` or `f`.
    Boolean,
    Text,
    /// Text of a fixed form, such as a date, a UUID or an enum's label.
    Formatted,
}

/// `None` is `NULL`.
pub(crate) type Value<'a> = (Kind, Option<&'a str>);

/// It never quotes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Mismatch {
    #[error("the key has another number of parts")]
    Count,
    #[error("the types do not match")]
    Type,
    #[error("the key's type does not take the value")]
    Value,
    /// The column has the key's type, but the key takes only some of its values.
    #[error("the value is not among those that the key's type takes")]
    Restricted,
    #[error("the value is NULL")]
    Null,
}

impl de::Error for Mismatch {
    fn custom<T: Display>(_: T) -> Self {
        Self::Value
    }
}

/// `None` if a column is `NULL` where the key has no `Option`.
pub(super) fn decode<K: DeserializeOwned>(values: &[Value]) -> Result<Option<K>, Mismatch> {
    let mut columns = Columns(values, false);
    match K::deserialize(&mut columns) {
        Err(Mismatch::Null) => Ok(None),
        Err(Mismatch::Value) if columns.1 => Err(Mismatch::Restricted),
        Ok(_) if !columns.0.is_empty() => Err(Mismatch::Count),
        outcome => outcome.map(Some),
    }
}

/// Those that are left, and whether the last one taken was any number or any text, and was asked for as that.
struct Columns<'a>(&'a [Value<'a>], bool);

impl<'a> Columns<'a> {
    /// The first of `kinds` is the one that is asked for.
    fn take(&mut self, kinds: &[Kind]) -> Result<&'a str, Mismatch> {
        let &(kind, text) = self.0.split_off_first().ok_or(Mismatch::Count)?;
        kinds.contains(&kind).then_some(()).ok_or(Mismatch::Type)?;
        self.1 = kind == kinds[0];
        text.ok_or(Mismatch::Null)
    }

    fn integer<'de, V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Mismatch> {
        let number = self.take(&[Kind::Integer])?.parse().map_err(|_| Mismatch::Value)?;
        visitor.visit_i64(number)
    }
}

/// Serde's name for a variant is often not the database's: `InReview` for `in_review`.
fn variant<'a>(label: &'a str, variants: &[&'a str]) -> &'a str {
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    let alike: Vec<_> = variants.iter().filter(|name| letters(name) == letters(label)).collect();
    if let [only] = alike[..] { only } else { label }
}

macro_rules! requests {
    (|$this:ident, $visitor:ident| $($($method:ident($($argument:tt: $type:ty),*))|+ => $answer:expr;)*) => {$($(
        fn $method<V: Visitor<'de>>($this, $($argument: $type,)* $visitor: V) -> Result<V::Value, Mismatch> {
            $answer
        }
    )+)*};
}

type Names = &'static [&'static str];

impl<'de> Deserializer<'de> for &mut Columns<'_> {
    type Error = Mismatch;

    requests! {
        |self, visitor|
        deserialize_any() => match self.0.first() {
            Some((Kind::Integer, _)) => self.integer(visitor),
            Some((Kind::Boolean, _)) => self.deserialize_bool(visitor),
            _ => self.deserialize_str(visitor),
        };
        deserialize_bool() => visitor.visit_bool(self.take(&[Kind::Boolean])? == "t");
        deserialize_i8() | deserialize_i16() | deserialize_i32() | deserialize_i64() | deserialize_i128()
        | deserialize_u8() | deserialize_u16() | deserialize_u32() | deserialize_u64() | deserialize_u128()
            => self.integer(visitor);
        deserialize_str() | deserialize_string() | deserialize_char() | deserialize_identifier() => {
            visitor.visit_str(self.take(&[Kind::Text, Kind::Formatted, Kind::Integer])?)
        };
        deserialize_enum(_: &'static str, variants: Names) => {
            let label = self.take(&[Kind::Text, Kind::Formatted])?;
            visitor.visit_enum(variant(label, variants).into_deserializer())
        };
        deserialize_option() => match self.0.split_first() {
            Some(((_, None), rest)) => {
                self.0 = rest;
                visitor.visit_none()
            }
            _ => visitor.visit_some(self),
        };
        deserialize_unit() | deserialize_unit_struct(_: &'static str) => visitor.visit_unit();
        deserialize_newtype_struct(_: &'static str) => visitor.visit_newtype_struct(self);
        deserialize_tuple(len: usize) | deserialize_tuple_struct(_: &'static str, len: usize) => {
            visitor.visit_seq(Fields(self, len))
        };
        deserialize_struct(_: &'static str, fields: Names) => visitor.visit_seq(Fields(self, fields.len()));
        deserialize_f32() | deserialize_f64() | deserialize_bytes() | deserialize_byte_buf()
        | deserialize_seq() | deserialize_map() | deserialize_ignored_any() => {
            drop(visitor);
            Err(Mismatch::Type)
        };
    }
}

/// With how many are left.
struct Fields<'a, 'b>(&'a mut Columns<'b>, usize);

impl<'de> SeqAccess<'de> for Fields<'_, '_> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mismatch> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

#[test]
fn a_key_takes_its_columns_in_order_and_only_those_of_its_types() {
    use Kind::{Boolean, Formatted, Integer, Text};

    #[derive(Debug, PartialEq, serde::Deserialize)]
    enum Stage {
        InReview,
    }
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Number(u8);

    let row =
        [(Integer, Some("7")), (Boolean, Some("t")), (Text, None), (Formatted, Some("in_review"))];
    assert_eq!(decode(&row), Ok(Some((Number(7), (true, None::<String>), Stage::InReview))));
    assert_eq!(decode::<(u8, bool, String, Stage)>(&row), Ok(None));
    assert_eq!(decode::<u8>(&row), Err(Mismatch::Count));
    assert_eq!(decode::<(u8, bool)>(&row[..1]), Err(Mismatch::Count));
    assert_eq!(decode::<(u8, String)>(&row[..2]), Err(Mismatch::Type));
    assert_eq!(decode::<i64>(&[(Text, Some("007"))]), Err(Mismatch::Type));
    assert_eq!(decode::<u8>(&[(Integer, Some("256"))]), Err(Mismatch::Restricted));
    assert_eq!(decode::<Stage>(&[(Formatted, Some("done"))]), Err(Mismatch::Value));
}
