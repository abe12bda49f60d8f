//! Listens for changes, and clears the region whenever it may have missed one.

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt, stream};
use mtc_runtime::Cache;
use sqlx::{
    Connection, PgConnection, PgPool,
    postgres::{PgListener, PgNotification, PgPoolOptions},
};
use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    changes::{self, CHANNEL},
    products::NAMES,
};

/// From the start of one attempt to connect to the next, unless the period is shorter.
const RETRY: Duration = Duration::from_secs(1);

/// The most notifications that are taken up together.
const BATCH: usize = 10_000;

/// A task that keeps the cache in step with the table. Dropping it stops it too.
#[derive(Debug)]
pub struct Follower {
    task: AbortOnDropHandle<()>,
    listening: Arc<AtomicBool>,
}

impl Follower {
    /// Starts to follow, on two connections of its own with the connect options of `db`.
    ///
    /// A change is invalidated as soon as it is heard, and within two `period`s if it never is. One
    /// period has to be enough to open both connections.
    ///
    /// # Panics
    ///
    /// If `period` is zero, or outside a Tokio runtime.
    #[must_use]
    pub fn start(cache: &Cache, db: &PgPool, period: Duration) -> Self {
        assert!(!period.is_zero(), "a follower's period must be above zero");
        let listening = Arc::default();
        let task = Task { db: db.clone(), period, listening: Arc::clone(&listening) };
        Self { task: AbortOnDropHandle::new(tokio::spawn(cache.scope(task.run()))), listening }
    }

    /// Whether notifications are known to arrive. While they are not, the region is cleared again
    /// and again, so this is worth an alert.
    #[must_use]
    pub fn is_listening(&self) -> bool {
        self.listening.load(Relaxed)
    }

    /// Stops at once, whatever state the database is in. Call it before [`Cache::shutdown`].
    pub async fn stop(self) {
        self.task.abort();
        let _cancelled = self.task.await;
    }
}

struct Task {
    db: PgPool,
    period: Duration,
    listening: Arc<AtomicBool>,
}

impl Task {
    async fn run(self) {
        loop {
            let retry = Instant::now() + RETRY.min(self.period);
            let Err(error) = self.follow().await;
            self.listening.store(false, Relaxed);
            tracing::warn!("changes may be going unheard, so the region is cleared: {error:#}");
            // After every failed attempt: writers may still reach a database that this task cannot.
            NAMES.clear().await;
            sleep_until(retry).await;
        }
    }

    /// Follows on one pair of connections, until they may have lost a notification.
    async fn follow(&self) -> Result<Infallible> {
        let echo = format!("mtc_echo_{:x}", fastrand::u64(..));
        let connecting = timeout(self.period, self.connect(&echo));
        let (mut sender, listener) = connecting.await.context("connecting took too long")??;
        // Only now: a change before the LISTEN is covered by this, and one after it is heard.
        NAMES.clear().await;

        let mut batches = pin!(notifications(listener).ready_chunks(BATCH));
        loop {
            // Notifications come in the order of their commits, so an echo vouches for all earlier
            // changes. One that is late means silence or a backlog, and a clear ends both.
            let end = Instant::now() + self.period;
            let notify = sqlx::query("SELECT pg_notify($1, '')").bind(&echo).persistent(false);
            timeout_at(end, notify.execute(&mut sender))
                .await
                .context("NOTIFY took too long")??;

            let mut echoed = false;
            let mut round = pin!(batches.as_mut().take_until(sleep_until(end)));
            while let Some(batch) = round.next().await {
                let batch = batch.into_iter().collect::<Result<Vec<_>>>()?;
                let changes = batch.iter().filter(|heard| heard.channel() == CHANNEL);
                changes::invalidate(changes.map(PgNotification::payload)).await;
                if batch.iter().any(|heard| heard.channel() == echo) {
                    echoed = true;
                    self.listening.store(true, Relaxed);
                }
            }
            ensure!(echoed, "the echo did not come back in time");
        }
    }

    /// The echo has its own sender because a transaction pooler can hand a connection its own
    /// notifications while it drops everyone else's. Neither is from the pool of `db`, where a wait
    /// under load would cause a clear, and so more load.
    async fn connect(&self, echo: &str) -> sqlx::Result<(PgConnection, PgListener)> {
        let options = (*self.db.connect_options()).clone().application_name("mtc follower");
        let sender = PgConnection::connect_with(&options).await?;
        // A new pool each time: a dropped listener keeps its place while its socket is silent.
        let pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.eager_reconnect(false);
        listener.listen_all([CHANNEL, echo]).await?;
        Ok((sender, listener))
    }
}

/// Ends with an error when the connection does. `recv` and `into_stream` would reconnect without a
/// word, and so hide that notifications were lost.
fn notifications(listener: PgListener) -> impl Stream<Item = Result<PgNotification>> {
    stream::try_unfold(listener, async |mut listener| {
        let heard = listener.try_recv().await?.context("the connection was lost")?;
        Ok(Some((heard, listener)))
    })
}
