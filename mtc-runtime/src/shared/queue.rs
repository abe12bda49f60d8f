//! The requests that wait for one server, and the bound on what is in flight. It does no I/O.

use std::{collections::VecDeque, time::Duration};

use crate::{
    protocol::Op,
    store::{Command, CommandKind},
};

/// Work is counted in bytes. Redis takes about as long for a script as for this many, and for a plain command
/// as for a quarter of them.
const SCRIPT_COST: usize = 4 << 10;
/// Several round trips fill a window, so replies keep coming while it is full.
pub(super) const TRIPS_IN_WINDOW: usize = 8;
const MOST_TRIP_COMMANDS: usize = 256;

/// Each lane has a queue and a window of its own, so none waits for another's backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// What has a deadline: renewals and takeovers of intents, and suspensions.
    Upkeep,
    /// Invalidations, and renewals and releases of leases.
    Writes,
    /// Writes before their bodies. Its window is the smallest, so that writers wait here and not after a commit.
    Begins,
    Lookups,
    BatchLookups,
    Stores,
}

impl Lane {
    pub(super) const ALL: [Self; 6] =
        [Self::Upkeep, Self::Writes, Self::Begins, Self::Lookups, Self::BatchLookups, Self::Stores];

    pub fn for_lookup(keys: usize) -> Self {
        if keys <= 8 { Self::Lookups } else { Self::BatchLookups }
    }

    pub(super) fn is_for_reads(self) -> bool {
        matches!(self, Self::Lookups | Self::BatchLookups | Self::Stores)
    }

    fn widest_window(self) -> usize {
        match self {
            Self::Writes => 8 << 20,
            Self::Begins => 1 << 20,
            Self::Upkeep | Self::Lookups | Self::BatchLookups | Self::Stores => 4 << 20,
        }
    }
}

/// The work in some commands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Work {
    pub commands: usize,
    /// How many of them read an entry.
    pub reads: usize,
    /// Without those entries.
    bytes: usize,
}

impl Work {
    pub fn of(command: &Command) -> Self {
        let bytes = match &command.op {
            // Those of one round trip are merged.
            Op::Intents(changes) => 256 * (2 + changes.declare.len() + changes.withdraw.len()),
            _ if command.plain_lookup.is_some() => SCRIPT_COST / 4,
            op => SCRIPT_COST + op.body_len(),
        };
        Self { commands: 1, reads: (command.kind() == CommandKind::Read).into(), bytes }
    }

    /// Counts the entries in, at that length each.
    pub fn with_entries(self, entry_len: usize) -> Self {
        Self { reads: 0, bytes: self.bytes + self.reads * entry_len, ..self }
    }

    pub fn and(self, more: Self) -> Self {
        let (commands, reads) = (self.commands + more.commands, self.reads + more.reads);
        Self { commands, reads, bytes: self.bytes + more.bytes }
    }

    pub fn fits_into_a_trip(self, window: usize) -> bool {
        self.commands <= MOST_TRIP_COMMANDS && self.bytes <= window / TRIPS_IN_WINDOW
    }
}

/// A round trip's share of the window, and the window that it was sent in.
#[derive(Clone, Copy)]
pub(super) struct InFlight {
    bytes: usize,
    window: usize,
}

pub(super) struct Queue<T> {
    waiting: VecDeque<(Work, T)>,
    waiting_commands: usize,
    widest_window: usize,
    window: usize,
    in_flight: usize,
    /// Whether a task is about to take a round trip.
    is_claimed: bool,
    /// How many more round trips take the newest requests.
    newest_first: usize,
}

impl<T> Queue<T> {
    pub fn new(lane: Lane) -> Self {
        Self {
            waiting: VecDeque::new(),
            waiting_commands: 0,
            widest_window: lane.widest_window(),
            window: lane.widest_window(),
            in_flight: 0,
            is_claimed: false,
            newest_first: 0,
        }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn waiting_commands(&self) -> usize {
        self.waiting_commands
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    pub fn push(&mut self, work: Work, request: T) {
        self.waiting_commands += work.commands;
        self.waiting.push_back((work, request));
    }

    /// Whether a round trip can go that nobody has claimed. If so, the caller has to take or drain.
    pub fn claim(&mut self) -> bool {
        let is_ready = !self.is_claimed && !self.waiting.is_empty() && self.in_flight < self.window;
        self.is_claimed |= is_ready;
        is_ready
    }

    /// The requests for one round trip, which counts as in flight until [`finish`](Self::finish).
    ///
    /// The oldest go first. But once their callers give up, the next oldest would do so before their replies
    /// came, and no call would be answered at all. Then the newest go first, for two windows.
    pub fn take(
        &mut self,
        is_given_up: impl Fn(&T) -> bool,
        entry_len: impl Fn(&T) -> usize,
    ) -> (InFlight, Vec<T>) {
        self.newest_first = self.newest_first.saturating_sub(1);
        while let Some((work, _)) = self.waiting.front().filter(|(_, request)| is_given_up(request))
        {
            self.waiting_commands -= work.commands;
            self.waiting.pop_front();
            self.newest_first = 2 * TRIPS_IN_WINDOW;
        }
        let pop = if self.newest_first > 0 { VecDeque::pop_back } else { VecDeque::pop_front };
        let peek = if self.newest_first > 0 { VecDeque::back } else { VecDeque::front };
        let (mut trip, mut requests) = (Work::default(), Vec::new());
        while let Some((work, request)) = peek(&self.waiting) {
            let is_wanted = !is_given_up(request);
            if is_wanted {
                let more = trip.and(work.with_entries(entry_len(request)));
                if !(requests.is_empty() || more.fits_into_a_trip(self.window)) {
                    break;
                }
                trip = more;
            }
            self.waiting_commands -= work.commands;
            requests.extend(pop(&mut self.waiting).filter(|_| is_wanted).map(|taken| taken.1));
        }
        if self.waiting.is_empty() {
            self.waiting.shrink_to(MOST_TRIP_COMMANDS);
        }
        self.is_claimed = false;
        self.in_flight += trip.bytes;
        (InFlight { bytes: trip.bytes, window: self.window }, requests)
    }

    /// The window narrows to what the server gets through in `limit`. Otherwise many nodes together could
    /// queue more in the server than it gets through between two heartbeats.
    pub fn finish(&mut self, trip: InFlight, took: Duration, limit: Duration) {
        self.in_flight -= trip.bytes;
        self.window = if took > limit {
            let in_time = trip.window as u128 * limit.as_nanos() / took.as_nanos();
            let in_time = usize::try_from(in_time).unwrap_or(usize::MAX);
            in_time.clamp(self.widest_window / 32, self.window)
        } else {
            self.widest_window.min(self.window + trip.bytes / 4)
        };
    }

    /// Gives up every waiting request, and with `claim_too` the caller's claim.
    pub fn drain(&mut self, claim_too: bool) -> impl Sized + use<T> {
        self.is_claimed &= !claim_too;
        self.waiting_commands = 0;
        std::mem::take(&mut self.waiting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALF_A_TRIP: Work = Work { commands: 1, reads: 0, bytes: 256 << 10 };
    const LIMIT: Duration = Duration::from_secs(1);

    fn queue_of(requests: usize) -> Queue<usize> {
        let mut queue = Queue::new(Lane::Lookups);
        (0..requests).for_each(|request| queue.push(HALF_A_TRIP, request));
        queue
    }

    fn fill_window(queue: &mut Queue<usize>) -> Vec<(InFlight, Vec<usize>)> {
        std::iter::from_fn(|| queue.claim().then(|| queue.take(|_| false, |_| 0))).collect()
    }

    #[test]
    fn a_full_window_holds_requests_back_until_a_round_trip_ends() {
        let mut queue = queue_of(100);
        let trips = fill_window(&mut queue);
        assert_eq!((trips.len(), &trips[0].1, queue.waiting_commands()), (8, &vec![0, 1], 84));
        queue.finish(trips[0].0, LIMIT, LIMIT);
        assert!(queue.claim() && !queue.claim());
        assert_eq!(queue.take(|_| false, |_| 0).1, [16, 17]);
    }

    #[test]
    fn the_newest_go_first_only_while_the_oldest_give_up() {
        let mut queue = queue_of(100);
        assert_eq!(queue.take(|request| [0, 1, 98].contains(request), |_| 0).1, [99, 97]);
        let firsts: Vec<_> = (0..16).map(|_| queue.take(|_| false, |_| 0).1[0]).collect();
        assert_eq!((firsts[14], firsts[15], queue.waiting_commands()), (68, 2, 63));
    }

    #[test]
    fn slow_round_trips_narrow_the_window_and_quick_ones_widen_it_again() {
        let mut queue = queue_of(10_000);
        let mut settled = |took| {
            for _ in 0..40 {
                for (trip, _) in fill_window(&mut queue) {
                    queue.finish(trip, took, LIMIT);
                }
            }
            queue.window()
        };
        assert_eq!([settled(2 * LIMIT), settled(LIMIT)], [128 << 10, 4 << 20]);
    }
}
