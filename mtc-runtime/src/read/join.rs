//! Sharing other calls' flights, or leading one's own.

use futures_util::future::join_all;
use smallvec::SmallVec;
use std::sync::Arc;

use super::{
    Fetch,
    fetch::{FAILURE, Stage},
    flights::{Flight, Outcome, Part},
    load, policy,
};
use crate::{
    local::{Entry, WriteNumber},
    protocol::{Stamp, Trust},
};

/// The body runs once, so a call has to see others' flights through before it starts its own.
pub(super) async fn join_or_lead(fetch: &mut Fetch) {
    loop {
        policy::on_misses(fetch);
        let open = fetch.places(|stage| matches!(stage, Stage::Open));
        if open.is_empty() {
            return;
        }
        let ids: SmallVec<[_; 2]> = open.iter().map(|place| fetch.id(*place)).collect();
        let tags = fetch.early_tags_of(&open);
        // A shared answer would go unchecked.
        let joins = fetch.is_patient() && !fetch.verifies;
        let (now, caller) = (fetch.now(), fetch.nesting.waiter());
        match fetch.reader.flights.join_or_lead(&fetch.region, &ids, &tags, caller, joins, now) {
            Part::Join(joined) => {
                wait_for(
                    fetch,
                    joined.into_iter().map(|(at, flight)| (open[at], flight)).collect(),
                )
                .await;
            }
            Part::Lead(lead) => {
                for (place, flight) in open.into_iter().zip(&lead.group.flights) {
                    fetch.wanted[place].flight = Some(Arc::clone(flight));
                }
                fetch.lead = Some(lead);
                return;
            }
        }
    }
}

async fn wait_for(fetch: &mut Fetch, mut joined: Vec<(usize, Arc<Flight>)>) {
    joined.retain(|(place, _)| !fetch.take_fallback(*place));
    let (reader, region) = (Arc::clone(&fetch.reader), Arc::clone(&fetch.region));
    let (now, writes, feed_until) =
        (fetch.now(), WriteNumber::latest(), reader.local.trust().feed_until);
    let flights = joined.iter().map(|(_, flight)| flight);
    // A call that is in no body holds nobody up, as it leads no flight yet.
    let leaders = flights.clone().map(|flight| &flight.leader);
    let waits = fetch.nesting.is_nested().then(|| fetch.waiter().wait_for(leaders));
    if matches!(waits, Some(None)) {
        return fetch.stop_waiting();
    }
    if fetch.blocking {
        let stuck = flights.clone().filter(|flight| flight.liveness.parked_on_this_thread());
        reader.flights.end(&stuck.cloned().collect::<Vec<_>>(), &Outcome::Abandoned);
    }
    let outcomes = join_all(flights.map(|flight| flight.outcome.wait()));
    let until = fetch.patient_until().min(load::deadline_after(fetch, now));
    let timed_out = reader.runtime.within(until.since(now), outcomes).await.is_none();
    // The call has only stopped to see whether it can do without.
    let interrupted = timed_out && until < fetch.patient_until() && until <= fetch.now();
    let mut failed = timed_out && !interrupted;
    // The flight's dependencies, TTL and age were not known when this call joined it. Only the writes from
    // before then count.
    let was_fresh = |entry: &Entry| {
        let (trust, stamp) = (Trust { feed_until, ..reader.local.trust() }, entry.stamp());
        let stamp = Stamp {
            epoch: region.l1.epoch(stamp.partition),
            is_outdated: entry.dependencies.as_ref().is_some_and(|it| !it.stood_at(writes)),
            ..stamp
        };
        now <= entry.expires && Some(now) < region.valid_until(stamp, &trust)
    };
    for (place, flight) in &joined {
        let expired = flight.expired.lock().clone();
        fetch.wanted[*place].expired = expired.filter(|entry| fetch.accepts(entry));
        match flight.outcome.get() {
            Some(Outcome::Answered(entry)) if was_fresh(entry) && fetch.accepts(entry) => {
                fetch.count_shared();
                fetch.note_use(*place, || entry.provenance());
                fetch.wanted[*place].stage = Stage::Answered(Arc::clone(&entry.row));
            }
            Some(Outcome::Abandoned) => {}
            None if interrupted => {}
            _ => failed = true,
        }
    }
    fetch.setbacks += if failed { FAILURE } else { 0 };
}
