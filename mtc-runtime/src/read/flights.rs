//! Single flight: one call on this node fetches a key, and the others share its answer.

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};
use tokio::{sync::SetOnce, task::JoinHandle};

use super::{LeaderLiveness, Waiter};
use crate::{
    local::{Claim, Entry, LocalCache, RegionState},
    protocol::{Id, Moment, Target, Token},
    shared::SharedCache,
};

/// Renewing takes a bounded share of L2's time. A lease that is left out only lets another node load its key too.
const MOST_RENEWED: usize = 2_500;
/// For each this many leaders, they get one interval more to show that they are polled.
const LEADERS_IN_INTERVAL: usize = 5_000;

pub(crate) struct Flights {
    local: Arc<LocalCache>,
    shared: Option<Arc<SharedCache>>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// The flight that a new call may join, for each key.
    latest: HashMap<Id, Arc<Flight>>,
    /// Every call that leads flights, by a number of its own.
    groups: BTreeMap<u64, Arc<FlightGroup>>,
    last_group: u64,
}

pub(super) struct Flight {
    id: Id,
    pub claim: Claim,
    pub liveness: Arc<LeaderLiveness>,
    pub leader: Arc<Waiter>,
    pub outcome: SetOnce<Outcome>,
    pub lease: Mutex<Option<Lease>>,
    /// The expired value that its leader last found in L2, for its waiters to fall back on.
    pub expired: Mutex<Option<Arc<Entry>>>,
}

/// A lease in L2 that a flight holds, or has asked for.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub token: Token,
    pub is_granted: bool,
}

/// The flights of one call.
pub(super) struct FlightGroup {
    region: Id,
    pub liveness: Arc<LeaderLiveness>,
    pub flights: SmallVec<[Arc<Flight>; 2]>,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Answered(Entry),
    /// The load ended with nothing to share: an error, a panic, or a value that is not for caching.
    Failed,
    /// The leader was dropped, or is no longer polled.
    Abandoned,
}

pub(super) enum Part {
    /// The flights that some of the keys have already, by the keys' places.
    Join(Vec<(usize, Arc<Flight>)>),
    /// A flight for each key.
    Lead(Lead),
}

/// A leader's hold on its flights. However it is dropped, waiters go on and leases are released.
pub(super) struct Lead {
    flights: Arc<Flights>,
    number: u64,
    pub group: Arc<FlightGroup>,
}

impl Flights {
    pub fn new(local: &Arc<LocalCache>, shared: Option<&Arc<SharedCache>>) -> Self {
        Self { local: Arc::clone(local), shared: shared.cloned(), table: Mutex::default() }
    }

    /// A `patient` call joins flights that are neither spoiled, by a write of their key or of one of
    /// its `tags`, nor too old to trust or to wait for. Any other call leads flights that nobody joins.
    ///
    /// A call leads all of its keys or none. So only the reads in a leader's body can wait in a cycle.
    pub(super) fn join_or_lead(
        self: &Arc<Self>,
        region: &RegionState,
        ids: &[Id],
        tags: &[Target],
        caller: &Arc<Waiter>,
        patient: bool,
        now: Moment,
    ) -> Part {
        let trust = self.local.trust();
        let claims: SmallVec<[_; 2]> = ids.iter().map(|id| region.l1.claim(*id, now)).collect();
        let joinable = |flight: &&Arc<Flight>| {
            let Flight { claim, outcome, .. } = &***flight;
            patient
                && !outcome.initialized()
                && claim.ticket.stands()
                && now < claim.began + region.settings.load_wait
                && Some(now) < region.valid_until(claim.stamp(None), &trust)
                && !self.local.written_since(tags, claim.since)
        };
        let mut table = self.table.lock();
        let joined = ids.iter().enumerate().filter_map(|(place, id)| {
            table.latest.get(id).filter(joinable).map(|flight| (place, Arc::clone(flight)))
        });
        let joined: Vec<_> = joined.collect();
        if !joined.is_empty() {
            return Part::Join(joined);
        }
        let liveness = Arc::<LeaderLiveness>::default();
        let flights = ids.iter().zip(claims).map(|(&id, claim)| {
            let (outcome, lease, expired) = Default::default();
            let (liveness, leader) = (Arc::clone(&liveness), Arc::clone(caller));
            Arc::new(Flight { id, claim, liveness, leader, outcome, lease, expired })
        });
        let group =
            Arc::new(FlightGroup { region: region.id, flights: flights.collect(), liveness });
        table.last_group += 1;
        let number = table.last_group;
        table.groups.insert(number, Arc::clone(&group));
        if patient {
            table.latest.extend(group.flights.iter().map(|flight| (flight.id, Arc::clone(flight))));
        }
        Part::Lead(Lead { flights: Arc::clone(self), number, group })
    }

    pub(super) fn release_leases(&self, flights: &[Arc<Flight>]) {
        let leases = flights
            .iter()
            .filter(|flight| flight.liveness.was_sent.load(SeqCst))
            .filter_map(|flight| Some((flight.id, flight.lease.lock().take()?.token)));
        self.shared.as_ref().inspect(|shared| _ = shared.renew(leases.collect(), Duration::ZERO));
    }

    /// Ends those that have not ended. The leases go first, so that a waiter finds them free.
    pub(super) fn end(&self, flights: &[Arc<Flight>], outcome: &Outcome) {
        self.release_leases(flights);
        for flight in flights.iter().filter(|flight| !flight.outcome.initialized()) {
            let _ = flight.outcome.set(outcome.clone());
        }
    }

    fn groups(&self) -> Vec<Arc<FlightGroup>> {
        self.table.lock().groups.values().cloned().collect()
    }

    /// Whether blocking this thread may keep one of the region's leaders from going on.
    pub fn would_block_a_leader(&self, region: Id) -> bool {
        self.groups()
            .iter()
            .any(|group| group.region == region && group.liveness.parked_on_this_thread())
    }

    /// For good, renews the leases of loads that are running, and frees the waiters of those that are not.
    pub async fn keep_leases(&self, lease: Duration) {
        let (mut unprobed, mut renewal) = (0, None::<JoinHandle<_>>);
        loop {
            tokio::time::sleep(lease / 3).await;
            let mut groups = self.groups();
            unprobed = if unprobed < groups.len() / LEADERS_IN_INTERVAL { unprobed + 1 } else { 0 };
            for group in groups.iter().filter(|group| unprobed == 0 && !group.liveness.probe()) {
                self.end(&group.flights, &Outcome::Abandoned);
            }
            // On a slow server, renewals would pile up.
            if renewal.as_ref().is_none_or(JoinHandle::is_finished) {
                // A key that is read alone is the likeliest to be wanted on other nodes.
                groups.sort_by_key(|group| group.flights.len());
                let held = groups.iter().flat_map(|group| &group.flights).filter_map(|flight| {
                    Some((flight.id, flight.lease.lock().filter(|lease| lease.is_granted)?.token))
                });
                let held = held.take(MOST_RENEWED).collect();
                renewal = self.shared.as_ref().and_then(|shared| shared.renew(held, lease));
            }
        }
    }
}

impl Lead {
    pub fn end_all(&self, outcome: &Outcome) {
        self.flights.end(&self.group.flights, outcome);
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.end_all(if std::thread::panicking() { &Outcome::Failed } else { &Outcome::Abandoned });
        let mut table = self.flights.table.lock();
        table.groups.remove(&self.number);
        for flight in &self.group.flights {
            if table.latest.get(&flight.id).is_some_and(|latest| Arc::ptr_eq(latest, flight)) {
                table.latest.remove(&flight.id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flight_is_joined_until_a_write_spoils_it_or_its_leader_goes() {
        let (local, region) = crate::local::tests::cache();
        let (flights, key) =
            (Arc::new(Flights::new(&local, None)), Id::key("test", "number", b"1"));
        let call = || flights.join_or_lead(&region, &[key], &[], &Arc::default(), true, Moment(0));
        let (first, Part::Join(joined)) = (call(), call()) else { panic!("the second call leads") };
        local.forget(region.target(key));
        assert!(matches!(call(), Part::Lead(_)));
        drop(first);
        assert!(matches!(joined[0].1.outcome.get(), Some(Outcome::Abandoned)));
        assert!(flights.groups().is_empty());
    }
}
