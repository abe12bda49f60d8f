//! One follower's time with one log: reading it, marking it, and invalidating what it says.

use parking_lot::Mutex;
use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{
    Follower,
    backlog::{Backlog, Changes, Work},
    election::Election,
    source::{self, Log, Opened, Sink, SourceError, Transaction},
};
use crate::{
    key::Encoded,
    local::{LocalCache, RegionState, Uncacheable},
    protocol::{FeedNews, Moment, Token},
    telemetry::FeedRole,
};

/// For how many beats another follower may be silent.
const SILENT_BEATS: u32 = 3;
/// How long a follower that leaves waits for another to appear, and then for that one to be ready.
const WAIT_FOR_A_SUCCESSOR: Duration = Duration::from_millis(600);
const WAIT_UNTIL_READY: Duration = Duration::from_secs(3);
/// The longest time between two looks at a commit that is not visible yet.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const MOST_OWN_MARKERS: usize = 256;

type Never = Result<Infallible, SourceError>;

pub(super) struct Session<'a> {
    follower: &'a Follower,
    own: Token,
    /// By rule.
    regions: Vec<Arc<RegionState>>,
    database: tokio::sync::Mutex<Box<dyn source::Session>>,
    state: Mutex<State>,
    has_work: Notify,
}

struct State {
    backlog: Backlog,
    election: Election,
    /// Those that this follower has started, the newest first, each with a moment from before that.
    markers: VecDeque<(Token, Moment)>,
}

impl<'a> Session<'a> {
    pub fn new(follower: &'a Follower, own: Token, opened: Opened) -> (Self, Box<dyn Log>) {
        let (Opened { log, session, earlier }, reader) = (opened, &follower.reader);
        let regions = follower
            .rules
            .iter()
            .filter_map(|rule| reader.local.region(rule.spec.id(reader.local.app())));
        let regions: Vec<_> = regions.collect();
        let silence =
            if reader.shared.is_some() { SILENT_BEATS * follower.beat() } else { Duration::ZERO };
        let state = State {
            backlog: Backlog::new(regions.iter().map(|region| region.whole()), earlier),
            election: Election::new(own, silence, reader.runtime.steady()),
            markers: VecDeque::new(),
        };
        (
            Self {
                follower,
                own,
                regions,
                database: session.into(),
                state: state.into(),
                has_work: Notify::new(),
            },
            log,
        )
    }

    pub async fn run(&self, log: Box<dyn Log>) -> SourceError {
        let Err(error) =
            tokio::try_join!(self.read(log), self.listen(), self.mark(), self.invalidate());
        error
    }

    pub async fn wait_for_successor(&self) {
        let began = Instant::now();
        loop {
            let patience = self.update(|State { election, .. }, now| match election.role() {
                FeedRole::Active if election.has_successor(now) => Duration::ZERO,
                FeedRole::Active if election.expects_successor(now) => WAIT_UNTIL_READY,
                FeedRole::Active => WAIT_FOR_A_SUCCESSOR,
                // The active one counts on it for this long, and may be leaving too.
                FeedRole::Standby => SILENT_BEATS * self.follower.beat(),
                _ => Duration::ZERO,
            });
            if began.elapsed() >= patience {
                return;
            }
            sleep(LONGEST_PAUSE).await;
        }
    }

    /// Changes the state, and lets the rest of the node see the role that follows from it.
    fn update<T>(&self, change: impl FnOnce(&mut State, Moment) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = change(state, self.follower.reader.runtime.steady());
        *self.follower.role.lock() = state.election.role();
        if state.election.role() == FeedRole::Active {
            self.has_work.notify_one();
        }
        outcome
    }

    async fn read(&self, mut log: Box<dyn Log>) -> Never {
        loop {
            let (local, (changes, marker)) = (&*self.follower.reader.local, Default::default());
            let mut commit = Commit { local, regions: &self.regions, changes, marker };
            let transaction = log.next_commit(&mut commit).await?;
            self.update(|State { backlog, election, .. }, now| {
                backlog.add(transaction, commit.changes);
                if commit.marker.is_some_and(|marker| backlog.read(marker)) {
                    election.note_match(now);
                }
            });
        }
    }

    async fn listen(&self) -> Never {
        let news =
            self.follower.reader.shared.as_ref().and_then(|shared| shared.feed_news.as_ref());
        let Some(mut news) = news.map(tokio::sync::broadcast::Sender::subscribe) else {
            return std::future::pending().await;
        };
        loop {
            let Some(message) =
                news.recv().await.ok().filter(|message| message.follower != self.own)
            else {
                continue;
            };
            self.update(|State { backlog, election, .. }, now| {
                election.hear(message, now);
                match message.news {
                    FeedNews::Confirmed(marker) if backlog.confirmed(marker) => {
                        election.note_match(now);
                    }
                    FeedNews::Leaving => election.take_over_if_due(now),
                    _ => {}
                }
            });
        }
    }

    async fn mark(&self) -> Never {
        let (runtime, mut beats) = (&self.follower.reader.runtime, interval(self.follower.beat()));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            beats.tick().await;
            let (marker, began) = (runtime.random().token(), runtime.now());
            let is_active = self.update(|State { election, .. }, now| {
                election.take_over_if_due(now);
                election.role() == FeedRole::Active
            });
            // A `Started` that has failed may yet be published, after its marker.
            let is_started =
                is_active && self.follower.announce(self.own, FeedNews::Started(marker)).await;
            if is_started {
                let markers = &mut self.state.lock().markers;
                markers.truncate(MOST_OWN_MARKERS - 1);
                markers.push_front((marker, began));
            }
            let mut database = self.database.lock().await;
            database.mark(is_started.then_some(marker)).await?;
            // A backlog that nobody takes would gather them for good. The lock keeps it from being taken now.
            let unseen = std::mem::take(&mut self.state.lock().backlog.unseen);
            let unseen = database.unseen(&unseen).await?;
            self.state.lock().backlog.unseen.extend(unseen);
        }
    }

    async fn invalidate(&self) -> Never {
        let (reader, counters) = (&self.follower.reader, &self.follower.counters);
        loop {
            self.has_work.notified().await;
            let Some(Work { changes, unseen, markers }) = self.take_work().await else { continue };
            self.wait_until_visible(unseen).await?;
            while !changes.is_empty() && !reader.writes.invalidate_now(changes.targets()).await {
                sleep(self.follower.beat()).await;
            }
            for target in changes.targets() {
                if target == target.whole() {
                    &counters.feed_clears
                } else {
                    &counters.feed_invalidations
                }
                .bump();
            }
            let own =
                self.state.lock().markers.iter().find(|own| markers.contains(&own.0)).copied();
            match (own, &reader.shared) {
                (Some((_, began)), None) => reader.local.extend_feed_trust(began),
                // Among pending writes may be some of these, which a failover has lost.
                (Some((marker, _)), _) if reader.writes.pending() == 0 => {
                    self.follower.announce(self.own, FeedNews::Confirmed(marker)).await;
                }
                _ => {}
            }
        }
    }

    async fn take_work(&self) -> Option<Work> {
        let _unseen_are_complete = self.database.lock().await;
        let State { backlog, election, .. } = &mut *self.state.lock();
        (election.role() == FeedRole::Active).then(|| backlog.take())?
    }

    /// The log has a commit before other sessions see it, by a long way with a synchronous standby. A load that
    /// followed an earlier invalidation would cache the old row again.
    async fn wait_until_visible(&self, mut unseen: Vec<Transaction>) -> Result<(), SourceError> {
        let mut pause = Duration::ZERO;
        while !unseen.is_empty() {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            unseen = self.database.lock().await.unseen(&unseen).await?;
            pause = (2 * pause).clamp(Duration::from_micros(500), LONGEST_PAUSE);
        }
        Ok(())
    }
}

/// One transaction, while it is read.
struct Commit<'a> {
    local: &'a LocalCache,
    regions: &'a [Arc<RegionState>],
    changes: Changes,
    marker: Option<Token>,
}

impl Sink for Commit<'_> {
    fn needs_keys(&self, rule: usize) -> bool {
        !self.changes.has_all_of(self.regions[rule].whole())
    }

    fn changed(&mut self, rule: usize, key: &Encoded) {
        let region = &self.regions[rule];
        match self.local.identify(region, Some(key)) {
            Ok(identity) => {
                self.changes.add(region.target(identity.id));
                let equals = identity.equals.map(|tag| self.local.equal_keys().target(tag));
                equals.inspect(|equals| self.changes.add_within(region.whole(), *equals));
            }
            Err(Uncacheable::Unforeseen) => self.changed_all(rule),
            Err(Uncacheable::NotEncoded) => {}
        }
    }

    fn changed_all(&mut self, rule: usize) {
        self.changes.add(self.regions[rule].whole());
    }

    fn marker(&mut self, marker: Token) {
        self.marker = Some(marker);
    }
}
