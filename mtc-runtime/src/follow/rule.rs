//! What a change of a table invalidates.

use super::columns::{self, Mismatch, Value};
use crate::{
    key::{Encoded, Key, KeyCodec},
    settings::RegionSpec,
};

type Decode = Box<dyn Fn(&[Value]) -> Result<Option<Encoded>, Mismatch> + Send + Sync>;

pub(crate) struct Rule {
    pub table: String,
    /// Those that make up the key or the tag.
    pub columns: Vec<String>,
    /// A region, or a kind of tag.
    pub spec: &'static RegionSpec,
    pub key_type: &'static str,
    /// `None` if any change clears the region.
    decode: Option<Decode>,
}

impl Rule {
    pub fn by_columns<K: Key>(
        table: String,
        columns: Vec<String>,
        spec: &'static RegionSpec,
        keys: &'static KeyCodec<K>,
    ) -> Self {
        let decode =
            |values: &[Value]| Ok(columns::decode::<K>(values)?.and_then(|key| keys.encode(&key)));
        Self {
            table,
            columns,
            spec,
            key_type: std::any::type_name::<K>(),
            decode: Some(Box::new(decode)),
        }
    }

    pub fn clearing(table: String, spec: &'static RegionSpec) -> Self {
        Self { table, columns: Vec::new(), spec, key_type: "", decode: None }
    }

    pub(super) fn clears(&self) -> bool {
        self.decode.is_none()
    }

    /// `None` if no entry can have a key with these values.
    pub(super) fn key(&self, values: &[Value]) -> Result<Option<Encoded>, Mismatch> {
        self.decode.as_ref().map_or(Ok(None), |decode| decode(values))
    }
}
