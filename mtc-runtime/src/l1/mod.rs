//! The in-process tier: what a store has to do, and the store that comes with the crate.

mod entry;
mod moka;
mod tickets;

use std::time::Duration;

pub use self::moka::MokaStore;
pub use entry::L1Entry;
pub(crate) use entry::{Claim, Held, Row, SharedRow};
pub(crate) use tickets::{Ticket, Tickets};

/// A bounded map that holds one region's entries on one node.
///
/// The store decides only what to keep. Each entry knows its own key, deadline and validity, so a
/// store that drops, refuses or holds on to entries costs hits or memory, and never a right answer.
pub trait L1Store: Send + Sync + 'static {
    /// The entry last inserted under `slot`, a well-mixed hash of its key.
    fn get(&self, slot: u64) -> Option<L1Entry>;

    /// Puts `entry` in place of whatever `slot` held.
    fn insert(&self, slot: u64, entry: L1Entry);

    /// Drops what `slot` holds.
    fn remove(&self, slot: u64);

    /// Drops everything.
    fn clear(&self);

    /// Catches up on any housekeeping, and reports. Called by `stats()`, and now and then.
    fn usage(&self) -> L1Usage;
}

/// The bounds that an [`L1Store`] is made for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct L1Limits {
    /// The most entries to hold.
    pub capacity: u64,
    /// No entry is of use for longer than this after it was inserted.
    pub ttl: Duration,
    /// An entry that nobody reads for this long should go.
    pub idle_ttl: Option<Duration>,
}

/// How full an [`L1Store`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct L1Usage {
    /// The entries that it holds now.
    pub entries: u64,
    /// The entries that it has dropped or refused for want of room.
    pub evictions: u64,
}

pub(crate) type L1Factory = Box<dyn Fn(&L1Limits) -> Box<dyn L1Store> + Send + Sync>;
