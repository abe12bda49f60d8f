//! Time on one node.

use std::{
    ops::{Add, Sub},
    sync::LazyLock,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};
use tokio::runtime::Handle;

/// Longer spans are cut to this, so that `Duration::MAX` can mean "for good" and overflows nothing.
pub(crate) const LONGEST: Duration = Duration::from_hours(10 * 365 * 24);

/// Nanoseconds since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub u64);

impl Moment {
    pub const NEVER: Self = Self(u64::MAX);

    /// The first moment after this one, on a clock that may stand still.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

pub(crate) enum Clock {
    /// The system's, whatever a caller's runtime makes of time.
    System(Instant, Coarse),
    /// A runtime's, which a test can pause.
    Runtime(Handle, tokio::time::Instant),
}

impl Clock {
    pub fn system() -> Self {
        let coarse = Coarse::start();
        Self::System(Instant::now(), coarse)
    }

    /// The same as `now() < deadline`, and cheaper while the deadline is far off.
    #[inline]
    pub fn is_before(&self, deadline: Moment) -> bool {
        matches!(self, Self::System(_, coarse) if coarse.at_the_latest() < deadline)
            || self.now() < deadline
    }

    pub fn of(runtime: Handle) -> Self {
        let origin = now_on(&runtime);
        Self::Runtime(runtime, origin)
    }

    pub fn now(&self) -> Moment {
        Moment(nanos(match self {
            Self::System(origin, _) => origin.elapsed(),
            Self::Runtime(runtime, origin) => now_on(runtime).duration_since(*origin),
        }))
    }

    /// Milliseconds since 1970, for deadlines that other nodes have to understand.
    pub fn wall(&self) -> u64 {
        static START: LazyLock<(Instant, SystemTime)> =
            LazyLock::new(|| (Instant::now(), SystemTime::now()));
        let now = match self {
            Self::System(..) => SystemTime::now(),
            Self::Runtime(runtime, _) => {
                let (now, (start, then)) = (now_on(runtime).into_std(), *START);
                then + now.saturating_duration_since(start) - start.saturating_duration_since(now)
            }
        };
        nanos(now.duration_since(UNIX_EPOCH).unwrap_or_default()) / 1_000_000
    }
}

/// The time of the kernel's last tick. The kernel keeps it, so it is right after `SIGSTOP` too.
pub(crate) struct Coarse(u64);

impl Coarse {
    /// Ticks come every 10 ms at the slowest.
    const MOST_BEHIND: u64 = 100_000_000;

    fn start() -> Self {
        Self(last_tick().unwrap_or_default())
    }

    #[inline]
    fn at_the_latest(&self) -> Moment {
        last_tick()
            .map_or(Moment::NEVER, |tick| Moment(tick.saturating_sub(self.0) + Self::MOST_BEHIND))
    }
}

/// Only where it is known to count as `Instant` does.
#[inline]
fn last_tick() -> Option<u64> {
    cfg_select! {
        target_os = "linux" => {
            let tick = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
            Duration::try_from(tick).ok().map(nanos)
        }
        _ => None,
    }
}

fn now_on(runtime: &Handle) -> tokio::time::Instant {
    let _entered = runtime.enter();
    tokio::time::Instant::now()
}

#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn millis(span: Duration) -> u64 {
    nanos(span.min(LONGEST)) / 1_000_000
}
