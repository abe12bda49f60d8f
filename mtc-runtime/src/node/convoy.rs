//! A caller's way to L2. Small lookups that come at the same time share one round trip.

use parking_lot::Mutex;
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::sync::oneshot;

use super::{Link, Node, Replies, Server, round_trips};
use crate::{clock::Moment, executor::Place, l2::Command, protocol::Op};

/// A larger lookup would hold the others up.
const MOST_COMMANDS: usize = 8;

/// The lookups that wait for one server, on one runtime. There is one for each waiting call at most.
#[derive(Default)]
pub(crate) struct Convoy {
    waiting: Mutex<Vec<Passenger>>,
    under_way: AtomicUsize,
}

struct Passenger {
    commands: Vec<Command>,
    began: Moment,
    /// With the time that they took.
    replies: oneshot::Sender<(Replies, Duration)>,
}

/// Owes the waiting lookups a round trip. If it is dropped first, they fail.
struct Departure {
    server: Arc<Server>,
    place: Place,
    left: bool,
}

impl Departure {
    fn convoy(&self) -> &Convoy {
        &self.server.convoys[self.place as usize]
    }

    fn leave(&mut self) -> Vec<Passenger> {
        self.left = true;
        self.convoy().under_way.fetch_add(1, Relaxed);
        std::mem::take(&mut self.convoy().waiting.lock())
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        if !self.left {
            self.leave();
        }
        self.convoy().under_way.fetch_sub(1, Relaxed);
    }
}

impl Node {
    /// [`exchange`](Self::exchange) for a caller on any thread, within the time that its call has left.
    pub async fn ask(
        self: &Arc<Self>,
        commands: Vec<Command>,
        began: Moment,
        budget: &mut Duration,
    ) -> Replies {
        let (limit, count) = (*budget, commands.len());
        let trips = u32::try_from(round_trips(&commands).count()).unwrap_or(u32::MAX);
        let outcome =
            match self.link.as_ref().and_then(|link| self.dispatch(link, commands, began, limit)) {
                Some(arrival) => arrival.await.ok(),
                None => None,
            };
        let Some((replies, took)) = outcome else { return vec![None; count] };
        *budget = limit.saturating_sub(took / trips);
        replies
    }

    /// `None` if no server would be tried.
    fn dispatch(
        self: &Arc<Self>,
        link: &Link,
        commands: Vec<Command>,
        began: Moment,
        limit: Duration,
    ) -> Option<oneshot::Receiver<(Replies, Duration)>> {
        let routes = link.routes.load();
        let owner = |command: &Command| routes.owner(command.partition);
        let server = commands.iter().filter_map(owner).find(|server| server.admits())?;
        let (place, (replies, arrival)) = (self.executor.place_for_caller()?, oneshot::channel());
        let may_share = |command: &Command| {
            // A call from before a move would void the others' replies with its own.
            command.glance.is_some()
                && !link.moved_since(command.partition, began)
                && owner(command).is_some_and(|owner| Arc::ptr_eq(owner, server))
        };
        let shares = limit == self.settings.l2_timeout
            && commands.len() <= MOST_COMMANDS
            && commands.iter().all(may_share);
        let passenger = Passenger { commands, began, replies };
        if !shares {
            let node = Arc::clone(self);
            self.executor
                .spawn_at(place, false, async move { node.carry(vec![passenger], limit).await });
            return Some(arrival);
        }
        let is_first = {
            let mut waiting = server.convoys[place as usize].waiting.lock();
            waiting.push(passenger);
            waiting.len() == 1
        };
        if is_first {
            let (node, mut departure) =
                (Arc::clone(self), Departure { server: Arc::clone(server), place, left: false });
            // Under load, the callers that are ready to run get their turn first. None waits for a timer.
            let under_load = departure.convoy().under_way.load(Relaxed) > 0;
            self.executor.spawn_at(place, under_load, async move {
                node.carry(departure.leave(), limit).await;
            });
        }
        Some(arrival)
    }

    async fn carry(&self, mut passengers: Vec<Passenger>, limit: Duration) {
        let (Some(link), Some(began)) = (&self.link, passengers.iter().map(|one| one.began).min())
        else {
            return;
        };
        let counts: Vec<_> = passengers.iter().map(|one| one.commands.len()).collect();
        let mut commands = std::mem::take(&mut passengers[0].commands);
        for passenger in &mut passengers[1..] {
            commands.append(&mut passenger.commands);
        }
        let sent = self.now();
        let mut replies = self.exchange(link, &commands, began, limit).await.into_iter();
        let took = self.now().since(sent);
        let (mut commands, mut orphans) = (commands.into_iter(), Vec::new());
        for (passenger, count) in passengers.into_iter().zip(counts) {
            let unwanted =
                passenger.replies.send((replies.by_ref().take(count).collect(), took)).is_err();
            orphans.extend(commands.by_ref().take(count).filter(|_| unwanted).filter_map(release));
        }
        // A call that is dropped releases its leases, but that may have overtaken the request for them.
        if !orphans.is_empty() {
            self.exchange(link, &orphans, began, self.settings.l2_timeout).await;
        }
    }
}

fn release(command: Command) -> Option<Command> {
    let Op::Read { lease, .. } = command.op else { return None };
    Some(Command { op: Op::Renew { lease, lease_for: 0 }, glance: None, ..command })
}
