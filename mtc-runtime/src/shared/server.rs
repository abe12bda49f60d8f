//! One primary of L2, and the breaker on it.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Fence, Lane, SharedCache, journal::Journal, progress::Progress, queue::Queue,
    server_clock::ServerClock, trip::Request,
};
use crate::{
    protocol::{Id, Moment, Target, Token},
    runtime::{Place, Watch},
    settings::Settings,
    store::{Command, L2Error, L2Store, Reply, bounded, topology::ReplicationStatus},
};

/// Statuses come a few times a second, and are kept for seconds.
const MOST_STATUSES: usize = 1_000;

pub(super) struct Server {
    /// Empty unless a topology names it.
    pub address: String,
    pub store: Box<dyn L2Store>,
    pub health: Watch<Health>,
    /// Leases that it may have granted and could not be told to end. Releasing them when it is back
    /// spares other nodes the wait for them to lapse.
    pub unreleased: Mutex<Vec<(Id, Token)>>,
    /// This node's writes that it has taken, with their floors.
    pub taken: Mutex<Journal<Fence>>,
    /// Every node's writes that it has announced.
    pub announced: Mutex<Journal<Target>>,
    /// What it said of itself, by the time that the heartbeat was sent.
    pub statuses: Mutex<Journal<ReplicationStatus>>,
    pub clock: Mutex<ServerClock>,
    /// By place, and then by lane.
    queues: [[Mutex<Queue<Request>>; Lane::ALL.len()]; 2],
    queue_capacity: usize,
    pub progress: Progress,
    pub resubscribe: Notify,
    /// Cancelled when it is no longer a primary.
    pub retired: CancellationToken,
    breaker: bool,
}

#[derive(Default)]
pub(super) struct Health {
    /// Set by a heartbeat that it took, and cleared by any failure.
    pub up: bool,
    /// Whether it was out of reach for long, and other nodes may have yet to say which writes they owe it.
    /// It takes writes, but its entries and its heartbeats are not relied on.
    pub is_recovering: bool,
    /// When the present connection was made; `NEVER` while one is being made.
    pub connected_at: Moment,
    /// Its primary epoch, as of the last heartbeat that it took. `None` for a store that has no epochs.
    pub primary_epoch: Option<u64>,
    /// When the last heartbeat was sent that it took on the present connection. It was a primary
    /// then. `NEVER` for a store that has no epochs.
    pub confirmed_at: Option<Moment>,
    /// The present subscription, if there is one.
    pub subscription: Option<Token>,
    /// When the last heartbeat was sent that has come back.
    pub heard_at: Option<Moment>,
    /// The feed's invalidations of every commit before then have come through this server.
    pub feed_as_of: Option<Moment>,
    /// The latest failure of a command or of connecting.
    pub failure: Option<L2Error>,
    /// Why there is no subscription, if the last attempt failed.
    pub subscribe_failure: Option<L2Error>,
}

impl Health {
    pub fn failures(&self) -> Vec<L2Error> {
        self.failure.iter().filter(|_| !self.up).chain(&self.subscribe_failure).cloned().collect()
    }
}

impl Server {
    pub fn new(address: String, store: Box<dyn L2Store>, settings: &Settings) -> Self {
        Self {
            address,
            store,
            health: Watch::default(),
            unreleased: Mutex::default(),
            taken: Mutex::new(Journal::new(settings.outbox_capacity)),
            announced: Mutex::new(Journal::new(settings.outbox_capacity)),
            statuses: Mutex::new(Journal::new(MOST_STATUSES)),
            clock: Mutex::default(),
            queues: [(); 2].map(|()| Lane::ALL.map(|lane| Mutex::new(Queue::new(lane)))),
            queue_capacity: settings.l2_queue_capacity,
            progress: Progress::default(),
            resubscribe: Notify::new(),
            retired: CancellationToken::new(),
            breaker: settings.breaker,
        }
    }

    pub fn is_up(&self) -> bool {
        self.health.borrow().up
    }

    /// Whether a call should try it. Even without a breaker, a successor has its handover first.
    pub fn admits(&self) -> bool {
        let health = self.health.borrow();
        health.up || (!self.breaker && (health.primary_epoch.is_some() || self.name().is_none()))
    }

    pub fn admits_to(&self, lane: Lane) -> bool {
        self.admits() && !(lane.is_for_reads() && self.health.borrow().is_recovering)
    }

    pub fn queue(&self, place: Place, lane: Lane) -> &Mutex<Queue<Request>> {
        &self.queues[place as usize][lane as usize]
    }

    pub fn waiting_commands(&self, lane: Lane) -> usize {
        self.queues.iter().map(|lanes| lanes[lane as usize].lock().waiting_commands()).sum()
    }

    pub fn is_full(&self, lane: Lane) -> bool {
        self.waiting_commands(lane) >= self.queue_capacity
    }

    /// One round trip, whatever the breaker and the queues say.
    pub async fn send(
        &self,
        shared: &SharedCache,
        place: Place,
        commands: &[Command],
    ) -> Result<Vec<Reply>, L2Error> {
        let (runtime, timeout) = (&shared.runtime, shared.settings.l2_timeout);
        let round_trip = async { self.store.execute(commands).await };
        let replies = self.progress.watch(runtime, place, timeout, round_trip).await?;
        let complete = replies.len() == commands.len();
        complete.then_some(replies).ok_or_else(|| L2Error::unavailable("wrong number of replies"))
    }

    /// Opens the breaker, and logs each cause once in a row. A full store stays in use: it still
    /// answers reads, and says no at once.
    pub fn failed(&self, shared: &SharedCache, error: &L2Error) {
        let full = matches!(error, L2Error::Full(_));
        let news = self.health.modify(|health| {
            let news = (health.up && !full) || error.is_news(health.failure.as_ref());
            shared.counters.breaker_openings.add((health.up && !full).into());
            health.up &= full;
            health.failure = Some(error.clone());
            news
        });
        let server = self.name();
        if news && full {
            tracing::warn!(server, "L2 is full, so misses go to the database: {error}");
        } else if news && matches!(error, L2Error::Refused(_)) {
            tracing::error!(
                server,
                "L2 cannot work as it is set up, so reads go to the database: {error}"
            );
        } else if news {
            tracing::warn!(server, "L2 is down; reads go to the database and writes wait: {error}");
        }
    }

    /// Closes the breaker, and tells whether it was open.
    pub fn recovered(&self) -> bool {
        let was_down = self.health.modify(|health| !std::mem::replace(&mut health.up, true));
        if was_down {
            tracing::info!(server = self.name(), "L2 is up");
        }
        was_down
    }

    pub async fn disconnect(&self, limit: Duration) {
        let disconnect = async {
            self.store.disconnect().await;
            Ok(())
        };
        let _ = bounded(limit, disconnect).await;
    }

    /// For logs.
    pub fn name(&self) -> Option<&str> {
        Some(&*self.address).filter(|address| !address.is_empty())
    }
}
