//! What L2 keeps under one key. `redis/transition.lua` reads and writes the same layout.
//!
//! The header is that of format 1, so that nodes of that format keep to its leases and floors. They take what
//! follows for an answer that they cannot use, and drop it with any write.

use bytes::{Buf, BufMut, Bytes};

use super::{FORMAT_2, Mark, Marks, PREAMBLE, Token};

const LAPSED_LEASE_MS: u64 = 60_000;
const HEADER_LEN: usize = 62;
const MARKS_LEN: usize = 32;
/// Times are milliseconds on the store's clock, in as many bytes as a Lua number holds exactly.
const TIME_LEN: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// Nothing is known. Stored only to carry a lease, or the marks for a write that has begun.
    #[default]
    Absent = 0,
    Value = 1,
    Tombstone = 2,
    Missing = 3,
    Fence = 4,
    /// Not an entry: it holds the token that a region's or a tag's valid entries are stamped with.
    Generation = 5,
}

impl State {
    const ALL: [Self; 6] =
        [Self::Absent, Self::Value, Self::Tombstone, Self::Missing, Self::Fence, Self::Generation];

    /// Whether a read gets an answer from this state.
    pub fn answers(self) -> bool {
        matches!(self, Self::Value | Self::Tombstone | Self::Missing)
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
#[cfg_attr(any(test, feature = "contract"), derive(Debug))]
pub(crate) struct Record {
    pub state: State,
    /// The row's version; for a fence, its floor.
    pub version: Option<i64>,
    /// From then on an answer is a fence. For a generation: when the one before it ended.
    pub answers_until: u64,
    /// From then on replicas have caught up, so a load need not reach the floor.
    pub settles_at: u64,
    /// From then on the state is `Absent`.
    pub expires_at: u64,
    pub lease_until: u64,
    pub lease: Token,
    /// Tells this answer from any that replaces it.
    pub serial: Token,
    pub generation: Token,
    /// `None` for a generation, and for a record of format 1.
    pub marks: Option<Marks>,
    pub body: Bytes,
}

impl Record {
    /// The lowest version that a load can find once it has seen what this record has.
    pub fn floor(&self) -> Option<i64> {
        match self.state {
            State::Tombstone => self.version.map(|version| version.saturating_add(1)),
            _ => self.version,
        }
    }

    /// What any write of its key, tag or region replaces.
    pub fn token(&self) -> Token {
        match self.state {
            State::Generation => self.generation,
            _ => self.marks.map_or(Token::NONE, |marks| marks.write.token),
        }
    }

    /// Until when the store has to keep the record.
    pub fn kept_until(&self) -> u64 {
        self.expires_at.max(self.lease_stands_until())
    }

    /// Whether others have to wait for the lease's holder.
    pub fn is_leased(&self, now: u64) -> bool {
        self.lease != Token::NONE && self.lease_until > now
    }

    /// A lease that has lapsed is free for others to take. But until one does, or a write comes, its holder may
    /// still store. So a holder that is too busy to renew loses nothing.
    pub(super) fn lease_stands_until(&self) -> u64 {
        if self.lease == Token::NONE { 0 } else { self.lease_until + LAPSED_LEASE_MS }
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(HEADER_LEN + MARKS_LEN + self.body.len());
        bytes.put_slice(&PREAMBLE);
        bytes.put_u8(self.state as u8);
        bytes.put_u8(self.version.is_some().into());
        bytes.put_i64(self.version.unwrap_or(0));
        for time in [self.answers_until, self.settles_at, self.expires_at, self.lease_until] {
            bytes.put_uint(time, TIME_LEN);
        }
        for token in [self.lease, self.serial, self.generation] {
            bytes.put_u64(token.0);
        }
        if let Some(Marks { doubt, write }) = self.marks {
            bytes.put_slice(&FORMAT_2);
            for mark in [doubt, write] {
                bytes.put_u64(mark.token.0);
                bytes.put_uint(mark.at, TIME_LEN);
            }
        }
        bytes.put_slice(&self.body);
        bytes.into()
    }

    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        if bytes.len() < HEADER_LEN || !bytes.starts_with(&PREAMBLE) {
            return None;
        }
        bytes.advance(PREAMBLE.len());
        Some(Self {
            state: *State::ALL.get(usize::from(bytes.get_u8()))?,
            version: (bytes.get_u8() != 0).then_some(bytes.get_i64()),
            answers_until: bytes.get_uint(TIME_LEN),
            settles_at: bytes.get_uint(TIME_LEN),
            expires_at: bytes.get_uint(TIME_LEN),
            lease_until: bytes.get_uint(TIME_LEN),
            lease: Token(bytes.get_u64()),
            serial: Token(bytes.get_u64()),
            generation: Token(bytes.get_u64()),
            marks: (bytes.len() >= MARKS_LEN && bytes.starts_with(&FORMAT_2)).then(|| {
                bytes.advance(FORMAT_2.len());
                let mut mark =
                    || Mark { token: Token(bytes.get_u64()), at: bytes.get_uint(TIME_LEN) };
                Marks { doubt: mark(), write: mark() }
            }),
            body: bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_keep_formats_1_and_2() {
        let record = Record {
            state: State::Value,
            version: Some(-2),
            answers_until: 1,
            settles_at: 2,
            expires_at: 3,
            lease_until: 4,
            lease: Token(5),
            serial: Token(6),
            generation: Token(7),
            marks: None,
            body: Bytes::from_static(b"body"),
        };
        let stored = Bytes::from_static(
            b"mtc\x01\x01\x01\xff\xff\xff\xff\xff\xff\xff\xfe\
              \0\0\0\0\0\x01\0\0\0\0\0\x02\0\0\0\0\0\x03\0\0\0\0\0\x04\
              \0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x07body",
        );
        assert_eq!(record.encode(), stored);
        assert_eq!(Record::decode(stored.clone()), Some(record.clone()));
        let [doubt, write] = [1, 3].map(|at| Mark { token: Token(at + 1), at });
        let marked = Record { marks: Some(Marks { doubt, write }), ..record };
        let marks = b"mtc\x02\0\0\0\0\0\0\0\x02\0\0\0\0\0\x01\0\0\0\0\0\0\0\x04\0\0\0\0\0\x03";
        assert_eq!(marked.encode(), [&stored[..HEADER_LEN], marks, b"body"].concat());
        assert_eq!(Record::decode(marked.encode()), Some(marked));
        for cut in 0..HEADER_LEN {
            assert_eq!(Record::decode(stored.slice(..cut)), None);
        }
    }
}
