//! What a stored answer says of itself ahead of its value. Only nodes read it, never the script.

use bytes::{Buf, BufMut, Bytes};

use super::Dependency;

/// A number for each kind of tag in an attribute's `tags`.
pub(crate) type TagKinds = smallvec::SmallVec<[u32; 4]>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub origin: Origin,
    /// The end of an attribute's own `ttl` or of a nested read's answer, in milliseconds since 1970. The
    /// record's TTL starts only when the command arrives, which may be late.
    pub not_after: Option<u64>,
    /// Whether whoever stored it gave it a `ttl`.
    pub timed: bool,
    /// Whether a write stored it, and so knew nothing of what the region's reads are built from.
    pub is_from_a_write: bool,
    /// For the last this many milliseconds of the record's TTL the value has expired, and is kept only
    /// for `stale_if_error`.
    pub grace: u64,
    pub dependencies: Vec<Dependency>,
    /// Those that the read which stored it names.
    pub kinds: TagKinds,
}

/// The code that stored an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    /// Tells executables apart.
    pub build: u64,
    /// Tells the regions of one executable apart, should they have the same name.
    pub declaration: u32,
    pub revision: u32,
}

const HAS_DEADLINE: u8 = 1;
const HAS_DEPENDENCIES: u8 = 2;
const HAS_GRACE: u8 = 4;
/// Always set. Version 0.1.0 never sets it, and its answers are not served.
const HAS_ORIGIN: u8 = 8;
const IS_TIMED: u8 = 16;
const IS_FROM_A_WRITE: u8 = 32;

impl Envelope {
    pub fn around(&self, sealed: &[u8]) -> Bytes {
        let mut bytes = Vec::with_capacity(128 + 41 * self.dependencies.len() + sealed.len());
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        bytes.put_u8(
            HAS_ORIGIN | flag(self.timed, IS_TIMED) | flag(self.is_from_a_write, IS_FROM_A_WRITE),
        );
        bytes.put_u64(self.origin.build);
        bytes.put_u32(self.origin.declaration);
        bytes.put_u32(self.origin.revision);
        if let Some(not_after) = self.not_after {
            bytes[0] |= HAS_DEADLINE;
            bytes.put_u64(not_after);
        }
        if self.grace > 0 {
            bytes[0] |= HAS_GRACE;
            bytes.put_u64(self.grace);
        }
        if self.has_lists() {
            bytes[0] |= HAS_DEPENDENCIES;
            Dependency::put_all(&self.dependencies, &mut bytes);
            bytes.put_uint(self.kinds.len() as u64, 2);
            self.kinds.iter().for_each(|kind| bytes.put_u32(*kind));
        }
        bytes.put_slice(sealed);
        bytes.into()
    }

    /// Gives the envelope, and the sealed value after it.
    pub fn open(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let optional = HAS_DEADLINE | HAS_DEPENDENCIES | HAS_GRACE | IS_TIMED | IS_FROM_A_WRITE;
        let flags = bytes.try_get_u8().ok().filter(|flags| flags & !optional == HAS_ORIGIN)?;
        let origin = Origin {
            build: bytes.try_get_u64().ok()?,
            declaration: bytes.try_get_u32().ok()?,
            revision: bytes.try_get_u32().ok()?,
        };
        let (timed, is_from_a_write) = (flags & IS_TIMED != 0, flags & IS_FROM_A_WRITE != 0);
        let mut envelope = Self { origin, timed, is_from_a_write, ..Self::default() };
        if flags & HAS_DEADLINE != 0 {
            envelope.not_after = Some(bytes.try_get_u64().ok()?);
        }
        if flags & HAS_GRACE != 0 {
            envelope.grace = bytes.try_get_u64().ok().filter(|grace| *grace > 0)?;
        }
        if flags & HAS_DEPENDENCIES != 0 {
            envelope.dependencies = Dependency::take_all(&mut bytes)?;
            let count = bytes.try_get_u16().ok()?;
            envelope.kinds = (0..count).map(|_| bytes.try_get_u32().ok()).collect::<Option<_>>()?;
            envelope.has_lists().then_some(())?;
        }
        Some((envelope, bytes))
    }

    fn has_lists(&self) -> bool {
        !(self.dependencies.is_empty() && self.kinds.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Etag, Id, Target, Token};

    #[test]
    fn envelopes_keep_their_format() {
        let [whole, one, two] = [7, 8, 9].map(|byte| Id::take(&mut &[byte; 32][..]).unwrap());
        let targets = [
            Target::Key { region: whole, key: one },
            Target::Key { region: whole, key: two },
            Target::Tag { kind: whole, tag: one },
        ];
        let etag = Etag::new(Token(6), Token(4));
        let full = Envelope {
            origin: Origin { build: 4, declaration: 5, revision: 6 },
            not_after: Some(1),
            timed: true,
            is_from_a_write: true,
            grace: 3,
            dependencies: targets.map(|target| Dependency { target, etag }).into(),
            kinds: [9].into_iter().collect(),
        };
        let stored = [
            b"\x3f\0\0\0\0\0\0\0\x04\0\0\0\x05\0\0\0\x06",
            &b"\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x03\0\x03k"[..],
            &[[7; 32], [8; 32]].concat(),
            b"\0\0\0\0\0\0\0\x02=",
            &[9; 32],
            b"\0\0\0\0\0\0\0\x02t",
            &[[7; 32], [8; 32]].concat(),
            b"\0\0\0\0\0\0\0\x02\0\x01\0\0\0\x09",
        ];
        let empty = [&[8][..], &[0; 16]].concat();
        for (envelope, stored) in [(Envelope::default(), empty), (full, stored.concat())] {
            let body = envelope.around(b"value");
            assert_eq!(body, [&stored[..], b"value"].concat());
            assert_eq!(Envelope::open(&body), Some((envelope, &b"value"[..])));
            for cut in 0..stored.len() {
                assert_eq!(Envelope::open(&stored[..cut]), None);
            }
        }
    }

    #[test]
    fn an_envelope_without_an_origin_is_refused() {
        for flags in 0..HAS_ORIGIN {
            assert_eq!(Envelope::open(&[&[flags][..], &[1; 16_000]].concat()), None);
        }
    }
}
