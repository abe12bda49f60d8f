//! A node's state, for probes.

use serde::Serialize;
use std::time::Duration;

/// How a cache is doing now. From [`Cache::health`](crate::Cache::health).
///
/// A readiness probe should go by `running` alone. A degraded cache still answers rightly, and a Redis
/// outage that failed every node's probe would take the service down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "a probe reads them one by one")]
pub struct Health {
    /// True until shutdown begins.
    pub running: bool,
    /// Whether it has stopped, cannot reach all of its L2, is not trusted, or has a feed that is behind.
    pub degraded: bool,
    /// Whether there is an L2, and each of its primaries answered last time and is in use.
    pub l2_up: bool,
    /// Whether L2 cannot work as it is set up: it refuses the login, or a command. Waiting will not help, and
    /// the log has the cause.
    pub l2_refused: bool,
    /// Whether the node is sure to hear of writes. If not, its L1 entries last `max_staleness`.
    pub l1_trusted: bool,
    /// This node's writes that have yet to reach L2.
    pub pending_writes: usize,
    /// `None` unless it follows a database.
    pub feed: Option<FeedHealth>,
}

/// How the feed of a database's changes is doing, as one node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FeedHealth {
    /// Every commit that is older than this has reached the node. When all is well, it stays below half
    /// of `max_staleness`.
    pub lag: Duration,
    /// Whether the lag has passed `max_staleness`, so that followed entries come from the database.
    pub behind: bool,
    /// This node's part in the feed.
    pub role: FeedRole,
}

/// A node's part in a feed. Two nodes read the database's log, and the others hear from those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FeedRole {
    /// It does not read the log.
    #[default]
    Listener,
    /// It has begun to, and would have to clear the followed regions if it took over now.
    Joining,
    /// It reads the log, and can take over at any time.
    Standby,
    /// It reads the log, and invalidates.
    Active,
}
