//! What an answer depends on besides its own key: its tags, and the keys and tags of the reads that built it.

use bytes::{Buf, BufMut};

use super::{Id, Target, Token};

/// In place of a target that has the region, or the kind of tag, of the one before it.
const SAME_WHOLE: u8 = b'=';
/// Fetching a record of this many bytes takes L2 as long as running a script that leaves the body out.
const LARGE_BODY: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Dependency {
    /// A whole region or kind stands for any write of any of its members.
    pub target: Target,
    pub etag: Etag,
}

/// The state of a key or a tag in L2 at the time of an answer. Any write, clear or loss changes it.
///
/// It combines two random tokens: the key's write mark or the tag's generation, and the generation of its
/// region or kind. Its last bit is only a hint that the key's record is large.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Etag(u64);

impl Etag {
    /// L2 has no state that goes with the answer, so only this node can tell when it is out of date.
    pub const NONE: Self = Self(0);

    pub fn new(own: Token, whole: Token) -> Self {
        Self((own.0 ^ whole.0) & !1)
    }

    pub fn with_body_len(self, len: usize) -> Self {
        Self(self.0 | u64::from(len >= LARGE_BODY))
    }

    pub fn is_large(self) -> bool {
        self.0 & 1 == 1
    }

    pub fn matches(self, other: Self) -> bool {
        self.0 | 1 == other.0 | 1
    }
}

impl Dependency {
    pub fn unshared(target: Target) -> Self {
        Self { target, etag: Etag::NONE }
    }

    /// Whether it comes from a nested read, as every dependency on a key does.
    pub fn is_on_a_key(self) -> bool {
        !matches!(self.target, Target::Tag { .. })
    }

    /// A sorted list is the shortest.
    pub(super) fn put_all(list: &[Self], bytes: &mut Vec<u8>) {
        bytes.put_uint(list.len() as u64, 2);
        let mut whole = None;
        for Self { target, etag } in list {
            if whole.replace(target.whole()) == Some(target.whole()) {
                bytes.put_u8(SAME_WHOLE);
                target.id().put(bytes);
            } else {
                target.put(bytes);
            }
            bytes.put_u64(etag.0);
        }
    }

    pub(super) fn take_all(bytes: &mut &[u8]) -> Option<Vec<Self>> {
        let mut whole = None;
        let mut take = |bytes: &mut &[u8]| {
            let target = if let Some(rest) = bytes.strip_prefix(&[SAME_WHOLE]) {
                *bytes = rest;
                match (whole?, Id::take(bytes)?) {
                    (Target::Tag { kind, .. }, tag) => Target::Tag { kind, tag },
                    (whole, key) => Target::Key { region: whole.id(), key },
                }
            } else {
                Target::take(bytes).filter(|target| whole != Some(target.whole()))?
            };
            whole = Some(target.whole());
            let is_member = !matches!(target, Target::Region { .. }) && whole != Some(target);
            is_member.then_some(Self { target, etag: Etag(bytes.try_get_u64().ok()?) })
        };
        (0..bytes.try_get_u16().ok()?).map(|_| take(bytes)).collect()
    }
}
