//! Names for keys, regions and one-off things such as leases.

use base64::{display::Base64Display, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use sha2::{Digest, Sha256};
use std::fmt;

use super::PREAMBLE;

/// What stands for a key or a region outside the process, so that its text never has to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Id([u8; 32]);

impl Id {
    pub fn region(app: &str, region: &str) -> Self {
        Self::of(&[app.as_bytes(), region.as_bytes()])
    }

    pub fn key(app: &str, region: &str, key: &[u8]) -> Self {
        Self::of(&[app.as_bytes(), region.as_bytes(), key])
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

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let mut id = [0; 32];
        bytes.try_copy_to_slice(&mut id).ok()?;
        Some(Self(id))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Base64Display::new(&self.0, &URL_SAFE_NO_PAD).fmt(f)
    }
}

/// A random number that names one node, lease, stored answer or generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Token(pub u64);

impl Token {
    /// Never drawn at random, so it names nothing.
    pub const NONE: Self = Self(0);
}

/// What a write makes out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Target {
    Key { region: Id, key: Id },
    Region(Id),
}

impl Target {
    pub fn region(self) -> Id {
        match self {
            Self::Key { region, .. } | Self::Region(region) => region,
        }
    }

    /// The form that an outbox stores.
    pub fn to_subject(self) -> Vec<u8> {
        let mut bytes = PREAMBLE.to_vec();
        self.put(&mut bytes);
        bytes
    }

    pub fn from_subject(subject: &[u8]) -> Option<Self> {
        let mut bytes = subject.strip_prefix(&PREAMBLE)?;
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }

    pub(super) fn put(self, bytes: &mut Vec<u8>) {
        match self {
            Self::Key { region, key } => {
                bytes.put_u8(b'k');
                bytes.put_slice(&region.0);
                bytes.put_slice(&key.0);
            }
            Self::Region(region) => {
                bytes.put_u8(b'r');
                bytes.put_slice(&region.0);
            }
        }
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        match bytes.try_get_u8().ok()? {
            b'k' => Some(Self::Key { region: Id::take(bytes)?, key: Id::take(bytes)? }),
            b'r' => Id::take(bytes).map(Self::Region),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_a_boundary_between_parts_changes_the_id() {
        assert_ne!(Id::key("ab", "c", b"d"), Id::key("a", "bc", b"d"));
        assert_ne!(Id::key("a", "bc", b"d"), Id::key("a", "b", b"cd"));
        assert_ne!(Id::key("a", "b", b""), Id::region("a", "b"));
    }

    #[test]
    fn outbox_subjects_keep_format_1() {
        let (region, key) = (Id([1; 32]), Id([2; 32]));
        let stored = [
            (Target::Key { region, key }, [b"mtc\x01k", &[1; 32][..], &[2; 32]].concat()),
            (Target::Region(region), [b"mtc\x01r", &[1; 32][..]].concat()),
        ];
        for (target, subject) in stored {
            assert_eq!(target.to_subject(), subject);
            assert_eq!(Target::from_subject(&subject), Some(target));
            assert_eq!(Target::from_subject(&[&subject[..], b"x"].concat()), None);
            for cut in 0..subject.len() {
                assert_eq!(Target::from_subject(&subject[..cut]), None);
            }
        }
    }
}
