//! States, transitions and wire formats. Nothing here does I/O or reads a clock.

mod id;
mod message;
mod op;
mod record;
mod table;

pub(crate) use id::{Id, Target, Token};
pub(crate) use message::{Message, Unreadable};
pub(crate) use op::{Answer, Change, Op};
pub(crate) use record::{Record, State};
pub(crate) use table::{Step, step};

/// Starts every record, message and outbox row: a signature, then the format version.
const PREAMBLE: [u8; 4] = *b"mtc\x01";
