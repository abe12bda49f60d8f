//! What the followers of a database's log publish, on a channel of their own.

use bytes::{Buf, BufMut};

use super::{FORMAT_2, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FeedMessage {
    pub follower: Token,
    /// Each server gets a copy, which names one of its partitions.
    pub partition: u8,
    pub news: FeedNews,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FeedNews {
    /// The follower is about to write this marker into the log.
    Started(Token),
    /// L2 has had the invalidations of every commit before this marker.
    Confirmed(Token),
    /// The follower could not take over without clearing the regions yet.
    Joining,
    /// It could.
    Ready,
    Leaving,
}

impl FeedMessage {
    pub fn encode(self) -> Vec<u8> {
        let (letter, marker) = match self.news {
            FeedNews::Started(marker) => (b's', Some(marker)),
            FeedNews::Confirmed(marker) => (b'c', Some(marker)),
            FeedNews::Joining => (b'j', None),
            FeedNews::Ready => (b'r', None),
            FeedNews::Leaving => (b'l', None),
        };
        let mut bytes = FORMAT_2.to_vec();
        bytes.put_slice(&[b'f', letter, self.partition]);
        bytes.put_u64(self.follower.0);
        marker.inspect(|marker| bytes.put_u64(marker.0));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[b'f', letter, partition], mut bytes) =
            bytes.strip_prefix(&FORMAT_2)?.split_first_chunk()?
        else {
            return None;
        };
        let mut token = || bytes.try_get_u64().ok().map(Token);
        let follower = token()?;
        let news = match letter {
            b's' => FeedNews::Started(token()?),
            b'c' => FeedNews::Confirmed(token()?),
            b'j' => FeedNews::Joining,
            b'r' => FeedNews::Ready,
            b'l' => FeedNews::Leaving,
            _ => return None,
        };
        bytes.is_empty().then_some(Self { follower, partition, news })
    }
}

#[test]
fn a_whole_message_is_read_and_a_cut_one_never() {
    use FeedNews::{Confirmed, Joining, Leaving, Ready, Started};
    let message = |news| FeedMessage { follower: Token(1), partition: 2, news };
    assert_eq!(
        message(Started(Token(3))).encode(),
        b"mtc\x02fs\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x03"
    );
    for message in [Started(Token(3)), Confirmed(Token(4)), Joining, Ready, Leaving].map(message) {
        let bytes = message.encode();
        assert_eq!(FeedMessage::decode(&bytes), Some(message));
        assert!((0..bytes.len()).all(|cut| FeedMessage::decode(&bytes[..cut]).is_none()));
    }
}
