//! `max_loads`: a bound on the loads that one region runs at once.
//!
//! A nested read needs room too, unless a running load is waiting for it. The cache cannot see that of a read
//! in a task that a body has spawned without `inherit`. So when no load can start for `load_wait`,
//! the newest waiting read runs as an extra. When that ends, its place goes to the newest read that came
//! while a running load ran, as such a read does. A database that hangs ends no load, and so gets only
//! one more for each `load_wait`.

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::sync::SetOnce;

use crate::{
    protocol::Moment,
    read::{Fetch, Policy, Waiter, load},
};

pub(super) struct LoadLimit {
    most: usize,
    queue: Mutex<Queue>,
    /// Queued calls wait for it, and it waits for the running loads.
    waiter: Arc<Waiter>,
}

/// Each arrival and each start takes the next number.
#[derive(Default)]
struct Queue {
    last_number: u64,
    /// By the number of their arrival. Each is told its place when it has one.
    waiting: BTreeMap<u64, Arc<SetOnce<Place>>>,
    /// The numbers of the starts of the loads that are within the limit.
    running: BTreeSet<u64>,
    /// Extra places that no load has now. They lapse as soon as a regular one is free.
    idle_extras: usize,
    last_start: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Regular(u64),
    Extra,
}

/// A call's turn, from its arrival until its load ends.
struct Turn {
    limit: Arc<LoadLimit>,
    number: u64,
    place: Arc<SetOnce<Place>>,
}

impl LoadLimit {
    pub fn new(loads: u32) -> Self {
        Self { most: loads as usize, queue: Mutex::default(), waiter: Arc::default() }
    }

    fn arrive(self: &Arc<Self>) -> Turn {
        let (mut queue, place) = (self.queue.lock(), Arc::<SetOnce<_>>::default());
        let number = queue.next_number();
        queue.waiting.insert(number, Arc::clone(&place));
        queue.admit(self.most);
        Turn { limit: Arc::clone(self), number, place }
    }

    fn note_start(&self, now: Moment) {
        let mut queue = self.queue.lock();
        queue.last_start = queue.last_start.max(now);
    }

    /// When a call that has waited `since` then may take the running loads to be stuck.
    fn stuck_at(&self, since: Moment, patience: Duration) -> Moment {
        since.max(self.queue.lock().last_start) + patience
    }

    /// Of the calls that find the loads stuck, one adds an extra place.
    fn add_extra_if_stuck(&self, now: Moment, patience: Duration) {
        let mut queue = self.queue.lock();
        if queue.last_start + patience <= now
            && let Some((_, place)) = queue.waiting.pop_last()
        {
            queue.last_start = now;
            let _ = place.set(Place::Extra);
        }
    }
}

impl Queue {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn admit(&mut self, most: usize) {
        while self.running.len() < most
            && let Some((_, place)) = self.waiting.pop_first()
        {
            let start = self.next_number();
            self.running.insert(start);
            let _ = place.set(Place::Regular(start));
        }
        while self.idle_extras > 0
            && let Some(newest) =
                self.waiting.last_entry().filter(|newest| self.running.first() < Some(newest.key()))
        {
            self.idle_extras -= 1;
            let _ = newest.remove().set(Place::Extra);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut queue = self.limit.queue.lock();
        match self.place.get() {
            None => _ = queue.waiting.remove(&self.number),
            Some(Place::Regular(start)) => _ = queue.running.remove(start),
            Some(Place::Extra) => queue.idle_extras += 1,
        }
        queue.admit(self.limit.most);
        if queue.running.len() < self.limit.most {
            queue.idle_extras = 0;
        }
    }
}

impl Policy for Arc<LoadLimit> {
    fn before_load<'a>(&'a mut self, fetch: &'a mut Fetch) -> Option<BoxFuture<'a, ()>> {
        load::is_needed(fetch).then(|| Box::pin(wait_for_room(self, fetch)) as _)
    }
}

/// Waits until the body may run, or is no longer needed.
async fn wait_for_room(limit: &Arc<LoadLimit>, fetch: &mut Fetch) {
    let (turn, since) = (limit.arrive(), fetch.now());
    let (region, patience) = (Arc::clone(&fetch.region), fetch.region.settings.load_wait);
    if !turn.place.initialized() {
        for place in fetch.unanswered().into_iter().filter(|_| !fetch.verifies).collect::<Vec<_>>()
        {
            fetch.take_fallback(place);
        }
        if !load::is_needed(fetch) {
            return;
        }
        let Some(_waits) = fetch.waiter().wait_for([&limit.waiter].into_iter()) else { return };
        region.counters.loads_queued.bump();
        // The loads that it would wait for cannot go on while it blocks their thread.
        if fetch.blocking && fetch.reader.flights.would_block_a_leader(region.id) {
            return region.counters.loads_over_limit.bump();
        }
        while load::wait(fetch, limit.stuck_at(since, patience), turn.place.wait()).await.is_none()
        {
            if !load::is_needed(fetch) {
                return;
            }
            if fetch.reader.runtime.is_closed() || !fetch.reader.runtime.can_be_awaited() {
                return region.counters.loads_over_limit.bump();
            }
            if since + patience <= fetch.now() {
                limit.add_extra_if_stuck(fetch.now(), patience);
            }
        }
    }
    if load::is_needed(fetch) {
        region.counters.loads_over_limit.add((turn.place.get() == Some(&Place::Extra)).into());
        limit.note_start(fetch.now());
        let wait = limit.waiter.follow(fetch.waiter());
        load::hold_until_ended(fetch, (wait, turn));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extra_place_goes_to_the_newest_call_that_a_running_load_may_be_waiting_for() {
        let (limit, patience) = (Arc::new(LoadLimit::new(1)), Duration::from_secs(1));
        let is_extra = |turn: &Turn| turn.place.get() == Some(&Place::Extra);
        let [first, second, third, nested] = [(); 4].map(|()| limit.arrive());
        limit.add_extra_if_stuck(Moment(0) + patience, patience);
        limit.add_extra_if_stuck(Moment(0) + patience, patience);
        assert!(is_extra(&nested) && !second.place.initialized() && !third.place.initialized());
        drop((first, nested));
        assert!(second.place.initialized() && !third.place.initialized());
        assert!(is_extra(&limit.arrive()));

        drop((second, third));
        let [_running, waiting] = [(); 2].map(|()| limit.arrive());
        assert!(!waiting.place.initialized(), "the extra place has lapsed");
    }
}
