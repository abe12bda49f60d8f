//! What a stored answer says of itself ahead of its value. Only nodes read it, never the script.

use bytes::{Buf, BufMut, Bytes};

use super::{Id, Token};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The end of an attribute's own `ttl`, in milliseconds since 1970. The record's TTL starts only
    /// when the command arrives, which may be late.
    pub not_after: Option<u64>,
    /// For the last this many milliseconds of the record's TTL the value has expired, and is kept only
    /// for `stale_if_error`.
    pub grace: u64,
    /// Each tag, with its generation from before the load. `None` if no `tags` were given.
    pub tags: Option<Vec<(Id, Token)>>,
}

const HAS_DEADLINE: u8 = 1;
const HAS_TAGS: u8 = 2;
const HAS_GRACE: u8 = 4;

impl Envelope {
    pub fn around(&self, sealed: &[u8]) -> Bytes {
        let mut bytes = vec![0];
        if let Some(not_after) = self.not_after {
            bytes[0] |= HAS_DEADLINE;
            bytes.put_u64(not_after);
        }
        if self.grace > 0 {
            bytes[0] |= HAS_GRACE;
            bytes.put_u64(self.grace);
        }
        if let Some(tags) = &self.tags {
            bytes[0] |= HAS_TAGS;
            bytes.put_uint(tags.len() as u64, 2);
            for (id, generation) in tags {
                id.put(&mut bytes);
                bytes.put_u64(generation.0);
            }
        }
        bytes.put_slice(sealed);
        bytes.into()
    }

    /// Gives the envelope, and the sealed value after it.
    pub fn open(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let flags = bytes
            .try_get_u8()
            .ok()
            .filter(|flags| *flags <= HAS_DEADLINE | HAS_TAGS | HAS_GRACE)?;
        let mut envelope = Self::default();
        if flags & HAS_DEADLINE != 0 {
            envelope.not_after = Some(bytes.try_get_u64().ok()?);
        }
        if flags & HAS_GRACE != 0 {
            envelope.grace = bytes.try_get_u64().ok().filter(|grace| *grace > 0)?;
        }
        if flags & HAS_TAGS != 0 {
            let count = bytes.try_get_u16().ok()?;
            let tags =
                (0..count).map(|_| Some((Id::take(&mut bytes)?, Token(bytes.try_get_u64().ok()?))));
            envelope.tags = Some(tags.collect::<Option<_>>()?);
        }
        Some((envelope, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn envelopes_keep_format_1() {
        let tag = Id::take(&mut &[7; 32][..]).unwrap();
        let full = Envelope { not_after: Some(1), grace: 3, tags: Some(vec![(tag, Token(2))]) };
        let stored = [
            b"\x07\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x03\0\x01",
            &[7; 32][..],
            b"\0\0\0\0\0\0\0\x02",
        ]
        .concat();
        for (envelope, stored) in [(Envelope::default(), vec![0]), (full, stored)] {
            let body = envelope.around(b"value");
            assert_eq!(body, [&stored[..], b"value"].concat());
            assert_eq!(Envelope::open(&body), Some((envelope, &b"value"[..])));
            for cut in 0..stored.len() {
                assert_eq!(Envelope::open(&stored[..cut]), None);
            }
        }
    }
}
