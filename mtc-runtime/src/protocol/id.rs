//! Names for keys, regions and one-off things such as leases.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use sha2::{Digest, Sha256};
use std::hash::{Hash, Hasher};

/// What stands for a key, a region or a tag outside the process, so that its text never has to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id([u8; 32]);

impl Hash for Id {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.short() ^ u64::from(self.last_byte()));
    }
}

impl Id {
    pub fn region(app: &str, region: &str) -> Self {
        Self::of(&[app.as_bytes(), region.as_bytes()])
    }

    pub fn key(app: &str, region: &str, key: &[u8]) -> Self {
        Self::of(&[app.as_bytes(), region.as_bytes(), key])
    }

    /// Stands for every tag of one name.
    pub fn tag_kind(app: &str, name: &str) -> Self {
        Self::tag(app, name, &[])
    }

    pub fn tag(app: &str, name: &str, key: &[u8]) -> Self {
        Self::of(&[app.as_bytes(), b"tag", name.as_bytes(), key])
    }

    /// The tag of that kind whose key is this id.
    pub fn as_tag(self, app: &str, name: &str) -> Self {
        Self::tag(app, name, &self.0)
    }

    pub fn application(app: &str) -> Self {
        Self::of(&[app.as_bytes()])
    }

    /// An id in that partition, which is never this one but has the same short form.
    pub(super) fn part(mut self, partition: u8) -> Self {
        (self.0[30], self.0[31]) = (!self.0[30], partition);
        self
    }

    pub fn last_byte(self) -> u8 {
        self.0[31]
    }

    /// Each part follows its length, so no two lists of parts give the same bytes.
    fn of(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    /// A short form, for tables in which a collision costs no more than a miss.
    pub fn short(self) -> u64 {
        self.0.as_slice().get_u64()
    }

    /// As 43 characters of base64url.
    pub fn append_to(self, text: &mut String) {
        let mut encoded = [0; 43];
        let _ = URL_SAFE_NO_PAD.encode_slice(self.0, &mut encoded);
        text.push_str(str::from_utf8(&encoded).unwrap_or_default());
    }

    pub fn to_text(self) -> String {
        URL_SAFE_NO_PAD.encode(self.0)
    }

    pub(super) fn put(self, bytes: &mut Vec<u8>) {
        bytes.put_slice(&self.0);
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        let mut id = [0; 32];
        bytes.try_copy_to_slice(&mut id).ok()?;
        Some(Self(id))
    }
}

/// A random number that names one node, lease, stored answer or generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub u64);

impl Token {
    /// Never drawn at random, so it names nothing.
    pub const NONE: Self = Self(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_a_boundary_between_parts_changes_the_id() {
        assert_ne!(Id::key("ab", "c", b"d"), Id::key("a", "bc", b"d"));
        assert_ne!(Id::key("a", "bc", b"d"), Id::key("a", "b", b"cd"));
        assert_ne!(Id::key("a", "b", b""), Id::region("a", "b"));
        assert_ne!(Id::key("a", "b", b"c"), Id::tag("a", "b", b"c"));
    }
}
