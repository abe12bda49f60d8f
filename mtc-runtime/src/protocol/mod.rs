//! States, transitions and wire formats. Nothing here does I/O or reads a clock.

mod dependency;
mod envelope;
mod faults;
#[cfg_attr(not(feature = "follow-postgres"), allow(dead_code))]
mod feed;
mod id;
mod intents;
mod marks;
mod message;
mod op;
mod partitions;
mod record;
mod suspension;
mod table;
mod target;
mod time;
mod validity;

pub(crate) use dependency::{Dependency, Etag};
pub(crate) use envelope::{Envelope, Origin, TagKinds};
pub(crate) use faults::honoured;
#[cfg(feature = "contract")]
pub(crate) use faults::when_full;
pub(crate) use feed::{FeedMessage, FeedNews};
pub(crate) use id::{Id, Token};
pub(crate) use intents::{Declaration, Intent, IntentChanges, IntentSet};
pub(crate) use marks::{Mark, Marks, Since};
pub(crate) use message::{Message, Unreadable};
pub(crate) use op::{Answer, Change, Op};
pub(crate) use partitions::{PartitionSet, Partitions};
pub(crate) use record::{Record, State};
pub(crate) use suspension::{RESUMPTION_PAUSE, resumed_ago};
pub(crate) use table::{Step, step};
pub(crate) use target::Target;
pub(crate) use time::{LONGEST, Moment, millis, nanos};
pub(crate) use validity::{Stamp, Trust};

/// Starts every record, message and outbox row: a signature, then the format version.
const PREAMBLE: [u8; 4] = *b"mtc\x01";
/// Starts what format 2 adds: a record's marks, intents, and a feed's messages. Nodes of format 1 use none.
const FORMAT_2: [u8; 4] = *b"mtc\x02";
