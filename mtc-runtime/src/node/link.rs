//! The way to L2, and the breaker on it.

use futures_util::FutureExt;
use parking_lot::Mutex;
use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};
use tokio::sync::watch;

use crate::{
    clock::Moment,
    l2::{Command, L2Error, L2Store, Reply},
    protocol::{Id, Token},
    settings::Settings,
};

/// Redis runs this many scripts in a small part of the default timeout.
pub(super) const ROUND_TRIP_COMMANDS: usize = 2_500;
/// And takes in this many bytes.
const ROUND_TRIP_BYTES: usize = 4 << 20;

/// Cuts commands into round trips.
pub(super) fn round_trips(mut commands: &[Command]) -> impl Iterator<Item = &[Command]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = commands.iter().take(ROUND_TRIP_COMMANDS).take_while(|command| {
            let earlier = bytes;
            bytes += command.op.body_len();
            earlier < ROUND_TRIP_BYTES
        });
        commands.split_off(..fitting.count()).filter(|round_trip| !round_trip.is_empty())
    })
}

pub(crate) struct Link {
    pub store: Box<dyn L2Store>,
    pub prefix: String,
    pub channel: Arc<str>,
    pub health: watch::Sender<Health>,
    /// Leases that L2 may have granted and could not be told to end. Releasing them when it is back
    /// spares other nodes the wait for them to lapse.
    pub unreleased: Mutex<Vec<(Id, Token)>>,
    /// When the present connection was made; `NEVER` while one is being made.
    pub connected_at: Mutex<Moment>,
    breaker: bool,
}

#[derive(Default)]
pub(crate) struct Health {
    /// Set by a heartbeat that L2 took, and cleared by any failure.
    pub up: bool,
    /// The present subscription, if there is one.
    pub subscription: Option<Token>,
    /// Whether any heartbeat has come back.
    pub heard: bool,
    /// The latest failure, of either connection.
    pub failure: Option<L2Error>,
}

impl Link {
    pub fn new(store: Box<dyn L2Store>, prefix: &str, channel: &str, settings: &Settings) -> Self {
        Self {
            store,
            prefix: prefix.to_owned(),
            channel: channel.into(),
            health: watch::Sender::default(),
            unreleased: Mutex::default(),
            connected_at: Mutex::new(Moment::NEVER),
            breaker: settings.breaker,
        }
    }

    pub fn is_up(&self) -> bool {
        self.health.borrow().up
    }

    /// Whether a call should try L2.
    pub fn admits(&self) -> bool {
        !self.breaker || self.is_up()
    }

    /// One round trip, or for very many commands several with a `limit` each, unless the breaker is
    /// open. Runs on the executor.
    pub async fn exchange(&self, commands: &[Command], limit: Duration) -> Option<Vec<Reply>> {
        if !self.admits() {
            return None;
        }
        let mut replies = Vec::with_capacity(commands.len());
        for chunk in round_trips(commands) {
            replies.extend(
                self.send(chunk, limit).await.inspect_err(|error| self.failed(error)).ok()?,
            );
        }
        Some(replies)
    }

    /// One round trip, whatever the breaker says. Runs on the executor.
    pub async fn send(&self, commands: &[Command], limit: Duration) -> Result<Vec<Reply>, L2Error> {
        let replies = bounded(limit, self.store.execute(commands)).await?;
        let complete = replies.len() == commands.len();
        complete.then_some(replies).ok_or_else(|| L2Error::unavailable("wrong number of replies"))
    }

    /// Opens the breaker, and logs each cause once in a row. A full store stays in use: it still
    /// answers reads, and says no at once.
    pub fn failed(&self, error: &L2Error) {
        let full = matches!(error, L2Error::Full(_));
        let mut news = false;
        self.health.send_if_modified(|health| {
            let went_down = health.up && !full;
            let kind = std::mem::discriminant;
            news = went_down || health.failure.as_ref().map(kind) != Some(kind(error));
            health.up &= full;
            health.failure = Some(error.clone());
            news
        });
        if news && full {
            tracing::warn!("L2 is full, so misses go to the database: {error}");
        } else if news {
            tracing::warn!("L2 is down; reads go to the database and writes wait: {error}");
        }
    }

    /// Closes the breaker, and tells whether it was open.
    pub fn recovered(&self) -> bool {
        let was_down =
            self.health.send_if_modified(|health| !std::mem::replace(&mut health.up, true));
        if was_down {
            tracing::info!("L2 is up");
        }
        was_down
    }
}

/// Gives a store's future a time limit, and keeps a panic in it from losing the write that waits.
pub(crate) async fn bounded<T>(
    limit: Duration,
    future: impl Future<Output = Result<T, L2Error>>,
) -> Result<T, L2Error> {
    match tokio::time::timeout(limit, AssertUnwindSafe(future).catch_unwind()).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) => Err(L2Error::unavailable("the store panicked")),
        Err(_) => Err(L2Error::unavailable(format_args!("no answer within {limit:.0?}"))),
    }
}
