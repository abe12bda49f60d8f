//! A node's part in a feed, from start-up to shutdown: it waits for a seat, and reads the log while it has one.

use parking_lot::Mutex;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::{Feed, Rule, Source, seat::Seats, session::Session, source::SourceError};
use crate::{
    protocol::{FeedMessage, FeedNews, Token},
    read::Reader,
    settings::Role,
    shared::Lane,
    telemetry::{FeedRole, NodeCounters},
};

/// How long start-up waits for the database, and then for the first confirmation.
const START_UP: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_BEAT: Duration = Duration::from_millis(125);

pub(crate) struct Follower {
    pub(super) reader: Arc<Reader>,
    pub(super) counters: Arc<NodeCounters>,
    source: Box<dyn Source>,
    pub(super) rules: Arc<[Rule]>,
    feed: Token,
    pub(super) role: Mutex<FeedRole>,
}

impl Follower {
    /// Nodes vouch for each other only if they follow the same things.
    pub fn feed_id(app: &str, source: &dyn Source, rules: &[Rule]) -> Token {
        let rules = rules
            .iter()
            .map(|rule| (&rule.table, &rule.columns, rule.spec.name, rule.spec.role == Role::Tag));
        let described = rmp_serde::to_vec(&(app, source.name(), rules.collect::<Vec<_>>()));
        Token(xxh3_64(&described.unwrap_or_default()))
    }

    pub fn new(reader: &Arc<Reader>, counters: &Arc<NodeCounters>, (source, rules): Feed) -> Self {
        // Without an L2, no other node's marker is of any use.
        let feed = match reader.shared {
            Some(_) => Self::feed_id(reader.local.app(), &*source, &rules),
            None => reader.runtime.random().token(),
        };
        let (reader, counters, role) = (Arc::clone(reader), Arc::clone(counters), Mutex::default());
        Self { reader, counters, source, rules: rules.into(), feed, role }
    }

    pub fn role(&self) -> FeedRole {
        *self.role.lock()
    }

    /// Tells whether the database has answered. Fails only if it cannot work as it is set up.
    pub async fn check(&self) -> Result<bool, String> {
        match timeout(START_UP, self.source.check(&self.rules)).await {
            Ok(Err(SourceError::Refused(refusal))) => Err(refusal),
            outcome => Ok(matches!(outcome, Ok(Ok(())))),
        }
    }

    /// So that the first reads are cached.
    pub async fn wait_until_trusted(&self) {
        let Reader { runtime, local, shared, .. } = &*self.reader;
        let is_waiting = || {
            local.trust().feed_until <= runtime.now()
                && shared.as_ref().is_none_or(|it| it.router().is_up())
        };
        let waiting = async {
            while is_waiting() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(START_UP, waiting).await;
    }

    /// The time from one marker to the next.
    pub(super) fn beat(&self) -> Duration {
        self.reader.settings.heartbeat_interval().min(LONGEST_BEAT)
    }

    pub async fn run(&self) {
        let (runtime, mut failure) = (&self.reader.runtime, None);
        while !runtime.stopping().is_cancelled() {
            let own = runtime.random().token();
            let mut seats =
                self.reader.shared.as_ref().map(|shared| Seats::new(shared, self.feed, own));
            let mut pause = 2 * self.beat();
            if hold(&mut seats).await == Some(true) {
                *self.role.lock() = FeedRole::Joining;
                let outcome = self.follow(own, &mut seats, &mut failure).await;
                *self.role.lock() = FeedRole::Listener;
                self.announce(own, FeedNews::Leaving).await;
                if let Some(seats) = &mut seats {
                    seats.release().await;
                }
                if let Err(error) = outcome {
                    self.note_failure(error, &mut failure);
                    pause = RETRY_AFTER;
                }
            }
            runtime.stopping().run_until_cancelled(sleep(pause)).await;
        }
    }

    /// Until the log fails, or the node is to leave and has handed over.
    async fn follow(
        &self,
        own: Token,
        seats: &mut Option<Seats>,
        failure: &mut Option<SourceError>,
    ) -> Result<(), SourceError> {
        let opened = tokio::select! {
            opened = self.source.open(&self.rules, self.feed, own) => opened?,
            () = self.keep_seat(own, seats) => return Ok(()),
        };
        if failure.take().is_some() {
            tracing::info!("the feed has the database's log again");
        }
        let (session, log) = Session::new(self, own, opened);
        let leaving = async {
            self.keep_seat(own, seats).await;
            if let Some(seats) = seats {
                seats.release().await;
                session.wait_for_successor().await;
            }
        };
        tokio::select! {
            error = session.run(log) => Err(error),
            () = leaving => Ok(()),
        }
    }

    /// Until the node stops, or others have both seats. It keeps following while L2 does not answer.
    async fn keep_seat(&self, own: Token, seats: &mut Option<Seats>) {
        let stopping = self.reader.runtime.stopping();
        while !stopping.is_cancelled() && hold(seats).await != Some(false) {
            match self.role() {
                FeedRole::Joining => _ = self.announce(own, FeedNews::Joining).await,
                FeedRole::Standby => _ = self.announce(own, FeedNews::Ready).await,
                _ => {}
            }
            stopping.run_until_cancelled(sleep(self.beat())).await;
        }
    }

    /// Tells whether every server of L2 has published it.
    pub(super) async fn announce(&self, follower: Token, news: FeedNews) -> bool {
        let Some(shared) = &self.reader.shared else { return true };
        let homes: BTreeSet<_> =
            (0..self.reader.local.partitions().count()).map(shared.homes()).collect();
        let partitions = homes.iter().filter_map(|home| u8::try_from((*home)?).ok());
        let commands = partitions.map(|partition| {
            shared.commands().feed_message(FeedMessage { follower, partition, news })
        });
        let replies = shared.ask_now(Lane::Upkeep, commands.collect()).await;
        !homes.contains(&None) && replies.iter().all(Option::is_some)
    }

    /// Each kind of failure is logged once in a row.
    fn note_failure(&self, error: SourceError, last: &mut Option<SourceError>) {
        self.counters.feed_failures.bump();
        match (&error, &*last) {
            (SourceError::Refused(_), _) if Some(&error) != last.as_ref() => {
                tracing::error!(
                    "the feed cannot work, so followed entries are not served: {error}"
                );
            }
            (SourceError::Unavailable(_), None | Some(SourceError::Refused(_))) => {
                tracing::warn!("the feed has no access to the database's log: {error}");
            }
            _ => {}
        }
        *last = Some(error);
    }
}

/// Without an L2 there is one node, which needs no seat.
async fn hold(seats: &mut Option<Seats>) -> Option<bool> {
    match seats {
        Some(seats) => seats.hold().await,
        None => Some(true),
    }
}
