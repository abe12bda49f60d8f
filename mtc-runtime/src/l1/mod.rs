//! The in-process tier: what a store has to do, and the stores that come with the crate.

mod entry;
mod moka;
#[cfg(feature = "quick_cache")]
mod quick;
mod tickets;

use std::time::Duration;

pub use self::moka::MokaStore;
pub use entry::L1Entry;
pub(crate) use entry::{Claim, Held, Row, SharedRow};
#[cfg(feature = "quick_cache")]
pub use quick::QuickCacheStore;
pub(crate) use tickets::{Ticket, Tickets};

/// A bounded map that holds one region's entries on one node.
///
/// The store decides only what to keep. Each entry knows its own key, deadline and validity, so a
/// store that drops, refuses or holds on to entries costs hits or memory, and never a right answer.
pub trait L1Store: Send + Sync + 'static {
    /// The entry last inserted under `slot`, a well-mixed hash of its key.
    fn get(&self, slot: u64) -> Option<L1Entry>;

    /// [`get`](Self::get) for a caller's read, which is what makes an entry worth keeping. It lends
    /// the entry, so that a hit need not clone it. `visit` may call the store.
    fn read(&self, slot: u64, visit: &mut dyn FnMut(&L1Entry)) {
        self.get(slot).iter().for_each(visit);
    }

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
    /// The most that their [`L1Entry::bytes`] may add up to.
    pub max_bytes: Option<u64>,
    /// No entry is of use for longer than this after it was inserted.
    pub ttl: Duration,
    /// An entry that nobody reads for this long should go.
    pub idle_ttl: Option<Duration>,
}

impl L1Limits {
    /// Both bounds as one, for a store that can bound only the sum of its entries'
    /// [`weight`](Self::weight)s.
    #[must_use]
    pub fn max_weight(&self) -> u64 {
        self.capacity.saturating_mul(self.least_weight().into())
    }

    /// An entry weighs its share of the entries or its share of the bytes, whichever is more.
    #[must_use]
    pub fn weight(&self, entry: &L1Entry) -> u32 {
        let share = |max_bytes| {
            (u128::from(entry.bytes()) * u128::from(self.max_weight())).div_ceil(max_bytes)
        };
        let share = self.max_bytes.map_or(0, |max_bytes| share(max_bytes.into()));
        u32::try_from(share).unwrap_or(u32::MAX).max(self.least_weight())
    }

    /// Fine enough that rounding wastes little, while the whole bound still fits into one weight.
    fn least_weight(&self) -> u32 {
        let fitting = u32::MAX / u32::try_from(self.capacity).unwrap_or(u32::MAX).max(1);
        if self.max_bytes.is_some() { fitting.min(256) } else { 1 }
    }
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
