//! Every setting, its default, and what makes it impossible.

mod declaration;
mod error;

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::protocol::{Id, LONGEST, State};
pub use declaration::hash_name;
pub(crate) use declaration::{RegionSpec, Role};
pub use error::BuildError;

/// The setting's name, and what is wrong with it.
pub(crate) type Impossible = (&'static str, String);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub regions: RegionSettings,
    pub l1_total_bytes: u64,
    pub max_staleness: Duration,
    pub settle: Duration,
    pub max_commit_delay: Duration,
    pub l2_timeout: Duration,
    pub l2_queue_capacity: usize,
    pub connect_timeout: Duration,
    pub breaker: bool,
    pub lease: Duration,
    pub replay_batch: usize,
    pub replay_interval: Duration,
    pub outbox_capacity: usize,
    pub shutdown_timeout: Duration,
    /// The regions and kinds of tag that a feed invalidates.
    pub followed: Vec<Id>,
    /// For tokens and jitter.
    pub seed: u64,
    /// The same on nodes that run the same executable.
    pub build: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            regions: RegionSettings {
                ttl: Duration::from_secs(5 * 60),
                ttl_jitter: 0.1,
                missing_ttl: Duration::from_secs(30),
                tombstone_ttl: Duration::from_secs(5 * 60),
                l1_ttl: Duration::from_secs(60),
                l1_idle_ttl: None,
                l1_capacity: 10_000,
                l1_max_bytes: None,
                l2_only: false,
                max_value_size: 1 << 20,
                load_wait: Duration::from_secs(10),
                enabled: true,
                refresh_ahead: Duration::ZERO,
                stale_if_error: Duration::ZERO,
                load_deadline: Duration::ZERO,
                max_loads: None,
                sliding_ttl: false,
                audit: 0.0,
                track_hot_keys: false,
                trace_hits: false,
            },
            l1_total_bytes: 256 << 20,
            max_staleness: Duration::from_secs(1),
            settle: Duration::from_secs(5),
            max_commit_delay: Duration::from_secs(60),
            l2_timeout: Duration::from_millis(250),
            l2_queue_capacity: 250_000,
            connect_timeout: Duration::from_secs(1),
            breaker: true,
            lease: Duration::from_millis(1500),
            replay_batch: 1_000,
            replay_interval: Duration::from_secs(1),
            outbox_capacity: 100_000,
            shutdown_timeout: Duration::from_secs(5),
            followed: Vec::new(),
            // The hasher's keys come from the system, so nodes that start alike still draw apart.
            seed: RandomState::new().hash_one(()),
            build: this_build(),
        }
    }
}

/// From the id that the linker gave the executable. Without one, each process is a build of its own.
fn this_build() -> u64 {
    static BUILD: LazyLock<u64> = LazyLock::new(|| {
        buildid::build_id().map_or_else(|| RandomState::new().hash_one(()), xxh3_64)
    });
    *BUILD
}

impl Settings {
    pub fn checked(mut self, has_l2: bool) -> Result<Self, Impossible> {
        self.regions = self.regions.checked(has_l2)?;
        span("max_staleness", &mut self.max_staleness, 10)?;
        span("settle", &mut self.settle, 1)?;
        let is_short = self.max_commit_delay <= Duration::from_secs(3_600);
        require("max_commit_delay", is_short, "must be at most an hour")?;
        span("l2_timeout", &mut self.l2_timeout, 1)?;
        span("connect_timeout", &mut self.connect_timeout, 1)?;
        span("lease", &mut self.lease, 30)?;
        span("replay_interval", &mut self.replay_interval, 1)?;
        span("shutdown_timeout", &mut self.shutdown_timeout, 0)?;
        let has_room = self.l1_total_bytes > 0;
        require("l1_total_bytes", has_room, "must be at least 1; `l2_only` turns L1 off")?;
        require("l2_queue_capacity", self.l2_queue_capacity > 0, "must be at least 1")?;
        require("replay_batch", self.replay_batch > 0, "must be at least 1")?;
        require("outbox_capacity", self.outbox_capacity > 0, "must be at least 1")?;
        Ok(self)
    }

    /// Several heartbeats fit into `max_staleness`, so one that is late costs no trust. A feed's
    /// progress is dated by them too, and so needs more.
    pub fn heartbeat_interval(&self) -> Duration {
        let count = if self.followed.is_empty() { 4 } else { 8 };
        self.max_staleness.min(Duration::from_secs(4)) / count
    }
}

/// Declares the settings that the builder gives defaults for and a region can override. Those that are
/// off by default and take a span of time are off at zero.
macro_rules! region_settings {
    ($($name:ident: $type:ty,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct RegionSettings {
            $(pub $name: $type,)*
        }

        #[derive(Clone, Copy, Debug)]
        pub(crate) struct Overrides {
            $(pub $name: Option<$type>,)*
        }

        impl Overrides {
            pub const NONE: Self = Self { $($name: None,)* };

            pub fn or(&self, other: &Self) -> Self {
                Self { $($name: self.$name.or(other.$name),)* }
            }

            pub fn over(&self, defaults: &RegionSettings) -> RegionSettings {
                RegionSettings { $($name: self.$name.unwrap_or(defaults.$name),)* }
            }
        }
    };
}

region_settings! {
    ttl: Duration,
    ttl_jitter: f64,
    missing_ttl: Duration,
    tombstone_ttl: Duration,
    l1_ttl: Duration,
    l1_idle_ttl: Option<Duration>,
    l1_capacity: u64,
    l1_max_bytes: Option<u64>,
    l2_only: bool,
    max_value_size: usize,
    load_wait: Duration,
    enabled: bool,
    refresh_ahead: Duration,
    stale_if_error: Duration,
    load_deadline: Duration,
    max_loads: Option<u32>,
    sliding_ttl: bool,
    audit: f64,
    track_hot_keys: bool,
    trace_hits: bool,
}

impl RegionSettings {
    pub fn checked(mut self, has_l2: bool) -> Result<Self, Impossible> {
        span("ttl", &mut self.ttl, 1)?;
        span("missing_ttl", &mut self.missing_ttl, 0)?;
        span("tombstone_ttl", &mut self.tombstone_ttl, 1)?;
        span("l1_ttl", &mut self.l1_ttl, 1)?;
        span("load_wait", &mut self.load_wait, 0)?;
        span("refresh_ahead", &mut self.refresh_ahead, 0)?;
        span("stale_if_error", &mut self.stale_if_error, 0)?;
        span("load_deadline", &mut self.load_deadline, 0)?;
        if let Some(idle_ttl) = &mut self.l1_idle_ttl {
            span("l1_idle_ttl", idle_ttl, 1)?;
        }
        let jitter = (0.0..1.0).contains(&self.ttl_jitter);
        require("ttl_jitter", jitter, "must be a fraction from 0 to below 1, such as 0.1 for 10%")?;
        require("l1_capacity", self.l1_capacity > 0, "must be at least 1; `l2_only` turns L1 off")?;
        require(
            "l1_max_bytes",
            self.l1_max_bytes != Some(0),
            "must be at least 1; `l2_only` turns L1 off",
        )?;
        require("max_value_size", self.max_value_size > 0, "must be at least 1 byte")?;
        require("max_value_size", self.max_value_size <= 256 << 20, "must be at most 256 MiB")?;
        require("l2_only", has_l2 || !self.l2_only, "needs `redis` or `l2_store` on the builder")?;
        require("max_loads", self.max_loads != Some(0), "must be at least 1")?;
        let waits = self.max_loads.is_none() || !self.load_wait.is_zero();
        require("max_loads", waits, "needs a `load_wait` above zero")?;
        let sampled = (0.0..=1.0).contains(&self.audit);
        require("audit", sampled, "must be a fraction from 0 to 1, such as 0.01 for 1%")?;
        require(
            "sliding_ttl",
            !self.sliding_ttl || self.refresh_ahead.is_zero(),
            "keeps a hot entry from expiring, so `refresh_ahead` would never reload it; choose one",
        )?;
        Ok(self)
    }

    /// Whether a hit has more to do than to answer.
    pub fn observes_hits(&self) -> bool {
        self.audit > 0.0 || self.track_hot_keys || self.trace_hits
    }

    /// How long an answer is kept past its end, for `stale_if_error`.
    pub fn grace(&self, state: State) -> Duration {
        if state == State::Value { self.stale_if_error } else { Duration::ZERO }
    }
}

fn span(name: &'static str, span: &mut Duration, least_ms: u64) -> Result<(), Impossible> {
    *span = (*span).min(LONGEST);
    let problem = format!("must be at least {least_ms} ms, but is {span:?}");
    require(name, *span >= Duration::from_millis(least_ms), &problem)
}

pub(crate) fn require(name: &'static str, holds: bool, problem: &str) -> Result<(), Impossible> {
    if holds { Ok(()) } else { Err((name, problem.to_owned())) }
}
