//! Single flight: one call on this node fetches a key, and the others share its answer.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::sync::SetOnce;

use super::{Node, Pulse, RegionState};
use crate::{
    l1::{Claim, SharedRow},
    protocol::{Id, Token},
};

#[derive(Default)]
pub(crate) struct Flights(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The flight that a new call may join, for each key.
    latest: HashMap<Id, Arc<Flight>>,
    /// Every flight that has a leader, by its address.
    led: HashMap<usize, Arc<Flight>>,
}

pub(crate) struct Flight {
    pub id: Id,
    pub claim: Claim,
    pub pulse: Pulse,
    pub outcome: SetOnce<Outcome>,
    /// The lease in L2 that this flight holds or has asked for.
    pub lease: Mutex<Option<Token>>,
}

#[derive(Clone)]
pub(crate) enum Outcome {
    Answered(SharedRow),
    /// The load ended with nothing to share: an error, a panic, or a value that is not for caching.
    Failed,
    /// The leader was dropped, or is no longer polled.
    Abandoned,
}

pub(crate) enum Boarding {
    Join(Arc<Flight>),
    Lead(Lead),
}

/// A leader's hold on its flight. However it is dropped, waiters go on and the lease is released.
pub(crate) struct Lead {
    node: Arc<Node>,
    pub flight: Arc<Flight>,
}

impl Flights {
    pub fn led(&self) -> Vec<Arc<Flight>> {
        self.0.lock().led.values().cloned().collect()
    }
}

impl Node {
    /// A `patient` call joins the key's flight, unless a write has spoiled it or it is too old to
    /// trust or to wait for. Any other call leads a flight that nobody joins.
    pub fn board(self: &Arc<Self>, region: &RegionState, id: Id, patient: bool) -> Boarding {
        let now = self.now();
        let claim = region.local.claim(id, now);
        let mut table = self.flights.0.lock();
        if let Some(flight) = table.latest.get(&id).filter(|_| patient)
            && !flight.outcome.initialized()
            && now < flight.claim.began + region.settings.load_wait
            && self.trusts(region, &flight.claim, now)
        {
            return Boarding::Join(Arc::clone(flight));
        }
        let (pulse, outcome, lease) = Default::default();
        let flight = Arc::new(Flight { id, claim, pulse, outcome, lease });
        table.led.insert(Arc::as_ptr(&flight).addr(), Arc::clone(&flight));
        if patient {
            table.latest.insert(id, Arc::clone(&flight));
        }
        Boarding::Lead(Lead { node: Arc::clone(self), flight })
    }

    /// The lease goes first, so that a waiter who takes over finds it free.
    pub fn end_flight(self: &Arc<Self>, flight: &Flight, outcome: Outcome) {
        let lease = flight.lease.lock().take();
        self.renew(lease.map(|lease| (flight.id, lease)), Duration::ZERO);
        let _ = flight.outcome.set(outcome);
    }
}

impl Lead {
    pub fn end(&self, outcome: Outcome) {
        self.node.end_flight(&self.flight, outcome);
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.end(if std::thread::panicking() { Outcome::Failed } else { Outcome::Abandoned });
        let mut table = self.node.flights.0.lock();
        table.led.remove(&Arc::as_ptr(&self.flight).addr());
        if table.latest.get(&self.flight.id).is_some_and(|latest| Arc::ptr_eq(latest, &self.flight))
        {
            table.latest.remove(&self.flight.id);
        }
    }
}
