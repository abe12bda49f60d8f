//! What a write makes out of date, as messages and outbox rows name it.

use bytes::{Buf, BufMut};

use super::{Id, PREAMBLE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Target {
    Key {
        region: Id,
        key: Id,
    },
    /// `part` is `region` itself, or its part in one partition.
    Region {
        region: Id,
        part: Id,
    },
    /// An entry with a tag also has the tag's kind as one, so `tag` may be `kind`, or a part of it.
    Tag {
        kind: Id,
        tag: Id,
    },
}

impl Target {
    pub fn id(self) -> Id {
        match self {
            Self::Key { key: id, .. }
            | Self::Region { part: id, .. }
            | Self::Tag { tag: id, .. } => id,
        }
    }

    /// The region, or the kind of tag, that it belongs to.
    pub fn region(self) -> Id {
        self.whole().id()
    }

    /// What to invalidate instead, where keeping track of each key would take too much.
    pub fn whole(self) -> Self {
        match self {
            Self::Key { region, .. } | Self::Region { region, .. } => {
                Self::Region { region, part: region }
            }
            Self::Tag { kind, .. } => Self::Tag { kind, tag: kind },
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
        let (letter, ids): (u8, &[Id]) = match self {
            Self::Key { region, key } => (b'k', &[region, key]),
            Self::Region { region, part } if part == region => (b'r', &[region]),
            Self::Region { region, part } => (b'p', &[region, part]),
            Self::Tag { kind, tag } => (b't', &[kind, tag]),
        };
        bytes.put_u8(letter);
        for id in ids {
            id.put(bytes);
        }
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        match bytes.try_get_u8().ok()? {
            b'k' => Some(Self::Key { region: Id::take(bytes)?, key: Id::take(bytes)? }),
            b'r' => Id::take(bytes).map(|region| Self::Region { region, part: region }),
            b'p' => Some(Self::Region { region: Id::take(bytes)?, part: Id::take(bytes)? })
                .filter(|part| *part != part.whole()),
            b't' => Some(Self::Tag { kind: Id::take(bytes)?, tag: Id::take(bytes)? }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outbox_subjects_keep_format_1() {
        let [one, two] = [1, 2].map(|byte| Id::take(&mut &[byte; 32][..]).unwrap());
        let stored = [
            (Target::Key { region: one, key: two }, [b"mtc\x01k", &[1; 32][..], &[2; 32]].concat()),
            (Target::Region { region: one, part: one }, [b"mtc\x01r", &[1; 32][..]].concat()),
            (
                Target::Region { region: one, part: two },
                [b"mtc\x01p", &[1; 32][..], &[2; 32]].concat(),
            ),
            (Target::Tag { kind: one, tag: two }, [b"mtc\x01t", &[1; 32][..], &[2; 32]].concat()),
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
