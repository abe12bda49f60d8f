//! What nodes publish. A message names what changed and never carries a value.

use bytes::{Buf, BufMut};

use super::{PREAMBLE, Target, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// `generation` is a cleared region's new one.
    Written { sender: Token, target: Target, generation: Token },
    /// From a node to itself, over the subscription that `subscription` names.
    Heartbeat { subscription: Token, sent_at: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    /// Not from a cache at all.
    Foreign,
    /// From a cache, perhaps a newer one, so it may have announced any write.
    UnknownFormat,
}

impl Message {
    pub fn encode(self) -> Vec<u8> {
        let mut bytes = PREAMBLE.to_vec();
        match self {
            Self::Written { sender, target, generation } => {
                bytes.put_u8(b'w');
                bytes.put_u64(sender.0);
                bytes.put_u64(generation.0);
                target.put(&mut bytes);
            }
            Self::Heartbeat { subscription, sent_at } => {
                bytes.put_u8(b'h');
                bytes.put_u64(subscription.0);
                bytes.put_u64(sent_at);
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        if !bytes.starts_with(&PREAMBLE[..3]) {
            return Err(Unreadable::Foreign);
        }
        Self::parse(bytes).ok_or(Unreadable::UnknownFormat)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.strip_prefix(&PREAMBLE)?;
        let kind = bytes.try_get_u8().ok()?;
        let (first, second) = (Token(bytes.try_get_u64().ok()?), bytes.try_get_u64().ok()?);
        let message = match kind {
            b'w' => Self::Written {
                sender: first,
                generation: Token(second),
                target: Target::take(&mut bytes)?,
            },
            b'h' => Self::Heartbeat { subscription: first, sent_at: second },
            _ => return None,
        };
        bytes.is_empty().then_some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Id;

    #[test]
    fn a_whole_message_is_read_and_a_cut_one_never() {
        let region = Id::region("shop", "user");
        let written = |target| Message::Written { sender: Token(1), target, generation: Token(2) };
        for message in [
            written(Target::Region { region, part: region }),
            written(Target::Key { region, key: Id::key("shop", "user", b"7") }),
            Message::Heartbeat { subscription: Token(3), sent_at: u64::MAX },
        ] {
            let bytes = message.encode();
            assert_eq!(Message::decode(&bytes), Ok(message));
            for cut in 3..bytes.len() {
                assert_eq!(Message::decode(&bytes[..cut]), Err(Unreadable::UnknownFormat));
            }
        }
    }

    #[test]
    fn a_later_format_is_told_from_noise() {
        assert_eq!(Message::decode(b"mtc\x02anything"), Err(Unreadable::UnknownFormat));
        assert_eq!(Message::decode(b"hello"), Err(Unreadable::Foreign));
        assert_eq!(Message::decode(b""), Err(Unreadable::Foreign));
    }
}
