//! Single flight: one call on this node fetches a key, and the others share its answer.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::sync::SetOnce;

use super::{Few, Node, Pulse, RegionState};
use crate::{
    l1::{Claim, Held, Stripes},
    protocol::{Id, Token},
};

#[derive(Default)]
pub(crate) struct Flights(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The flight that a new call may join, for each key.
    latest: HashMap<Id, Arc<Flight>>,
    /// Every call that leads flights, by the number of its boarding.
    crews: BTreeMap<u64, Arc<Crew>>,
    boardings: u64,
}

pub(crate) struct Flight {
    pub id: Id,
    pub claim: Claim,
    pub pulse: Arc<Pulse>,
    pub outcome: SetOnce<Outcome>,
    /// The lease in L2 that this flight holds or has asked for.
    pub lease: Mutex<Option<Token>>,
    /// The expired value that its leader last found in L2, for its waiters to fall back on.
    pub stale: Mutex<Option<Arc<Held>>>,
}

/// The flights of one call.
pub(crate) struct Crew {
    pub region: Id,
    pub pulse: Arc<Pulse>,
    pub flights: Few<Arc<Flight>>,
}

#[derive(Clone)]
pub(crate) enum Outcome {
    Answered(Held),
    /// The load ended with nothing to share: an error, a panic, or a value that is not for caching.
    Failed,
    /// The leader was dropped, or is no longer polled.
    Abandoned,
}

pub(crate) enum Boarding {
    /// The flights that some of the keys have already, by the keys' places.
    Join(Vec<(usize, Arc<Flight>)>),
    /// A flight for each key.
    Lead(Lead),
}

/// A leader's hold on its flights. However it is dropped, waiters go on and leases are released.
pub(crate) struct Lead {
    node: Arc<Node>,
    number: u64,
    pub crew: Arc<Crew>,
}

impl Flights {
    pub fn crews(&self) -> Vec<Arc<Crew>> {
        self.0.lock().crews.values().cloned().collect()
    }
}

impl Node {
    /// A `patient` call joins flights that are neither spoiled, by a write of their key or of one of
    /// its `tags`, nor too old to trust or to wait for. Any other call leads flights that nobody joins.
    ///
    /// A call leads all of its keys or none. So no leader waits for a flight, and no waits form a ring.
    pub fn board(
        self: &Arc<Self>,
        region: &RegionState,
        ids: &[Id],
        tags: Option<&Stripes>,
        patient: bool,
    ) -> Boarding {
        let (now, tag_writes) = (self.now(), self.tags.count());
        let claims: Few<_> =
            ids.iter().map(|id| region.local.claim(*id, now, tag_writes)).collect();
        let joinable = |flight: &&Arc<Flight>| {
            patient
                && !flight.outcome.initialized()
                && now < flight.claim.began + region.settings.load_wait
                && self.trusts(region, &flight.claim, now)
                && self.tags.untouched(tags, flight.claim.tag_writes)
        };
        let mut table = self.flights.0.lock();
        let joined = ids.iter().enumerate().filter_map(|(place, id)| {
            table.latest.get(id).filter(joinable).map(|flight| (place, Arc::clone(flight)))
        });
        let joined: Vec<_> = joined.collect();
        if !joined.is_empty() {
            return Boarding::Join(joined);
        }
        let pulse = Arc::<Pulse>::default();
        let flights = ids.iter().zip(claims).map(|(&id, claim)| {
            let (outcome, lease, stale) = Default::default();
            Arc::new(Flight { id, claim, pulse: Arc::clone(&pulse), outcome, lease, stale })
        });
        let crew = Arc::new(Crew { region: region.id, flights: flights.collect(), pulse });
        table.boardings += 1;
        let number = table.boardings;
        table.crews.insert(number, Arc::clone(&crew));
        if patient {
            table.latest.extend(crew.flights.iter().map(|flight| (flight.id, Arc::clone(flight))));
        }
        Boarding::Lead(Lead { node: Arc::clone(self), number, crew })
    }

    pub fn release_leases(self: &Arc<Self>, flights: &[Arc<Flight>]) {
        let leases =
            flights.iter().filter_map(|flight| Some((flight.id, flight.lease.lock().take()?)));
        self.renew(leases, Duration::ZERO);
    }

    /// Ends those that have not ended. The leases go first, so that a waiter finds them free.
    pub fn end_flights(self: &Arc<Self>, flights: &[Arc<Flight>], outcome: &Outcome) {
        self.release_leases(flights);
        for flight in flights.iter().filter(|flight| !flight.outcome.initialized()) {
            let _ = flight.outcome.set(outcome.clone());
        }
    }
}

impl Lead {
    pub fn end_all(&self, outcome: &Outcome) {
        self.node.end_flights(&self.crew.flights, outcome);
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.end_all(if std::thread::panicking() { &Outcome::Failed } else { &Outcome::Abandoned });
        let mut table = self.node.flights.0.lock();
        table.crews.remove(&self.number);
        for flight in &self.crew.flights {
            if table.latest.get(&flight.id).is_some_and(|latest| Arc::ptr_eq(latest, flight)) {
                table.latest.remove(&flight.id);
            }
        }
    }
}
