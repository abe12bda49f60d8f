//! One round of a lookup: what L2 is asked, and what its replies mean.

use std::{sync::Arc, time::Duration};

use super::{
    Fetch, Hit, L2Hit, Next, Source,
    fetch::{FAILURE, Stage},
    flights::Lease,
    found::{self, FromL2, Unusable},
    lookup::Request,
    policy,
    validate::{self, Outdated},
};
use crate::{
    local::Entry,
    protocol::{Dependency, Id, Moment, State, Token},
    runtime::let_others_run,
    shared::{Lane, SharedCache},
    store::{PlainLookup, Reply},
    telemetry::Tier,
};

/// A batch's lease has gone to another. It may have failed, but more likely it has yielded.
const BATCH_LEFT: u32 = 1;

/// A larger batch asks in parts. So it holds few replies at a time.
pub(super) const MOST_KEYS: usize = 1_000;
/// A larger batch decodes a few entries at a stretch, so that it does not hold up its runtime's other tasks.
const SMALL_BATCH: usize = 128;
const KEYS_AT_A_STRETCH: usize = 2;

/// A lease's token ends in whether a batch holds it.
fn is_batch(lease: Token) -> bool {
    lease.0 & 1 == 1
}

pub(super) struct Round<'a> {
    fetch: &'a mut Fetch,
    asked: Moment,
    /// False for a call that is yielding.
    takes_leases: bool,
    /// The ids of the dependencies that L2 did not answer for.
    out_of_reach: Vec<Id>,
}

impl<'a> Round<'a> {
    /// Asks for the entries and the generations that they depend on, and once more if they have dependencies that
    /// the call did not know of. Without a `rank`, it takes no lease.
    pub async fn run(
        fetch: &mut Fetch,
        shared: &Arc<SharedCache>,
        places: &[usize],
        rank: Option<u64>,
    ) {
        let is_first = fetch.l2.is_new();
        fetch.l2.forget_all_but(fetch.region.id);
        for places in places.chunks(MOST_KEYS) {
            Round::ask(fetch, shared, places, rank, is_first).await;
        }
    }

    async fn ask(
        fetch: &'a mut Fetch,
        shared: &Arc<SharedCache>,
        places: &[usize],
        rank: Option<u64>,
        is_first: bool,
    ) {
        // A token is asked for once, or a late request could bring back a lease that a write revoked.
        let random = || fetch.reader.runtime.random().token().0 >> 33;
        let lease =
            rank.map(|rank| Token(rank << 32 | random() << 1 | u64::from(fetch.wanted.len() > 1)));
        let Request { partitions, generations, mut commands } =
            Request::new(fetch, shared, places, lease);
        let (hints, keys) = (&fetch.region.hints, places.iter().map(|place| fetch.id(*place)));
        let foreseeable = is_first && !hints.take_written(keys);
        if let Some(plain) = hints.plain_lookup(places.len()).filter(|_| foreseeable) {
            for (at, command) in commands.iter_mut().enumerate() {
                command.plain_lookup =
                    Some(if at < generations.len() { PlainLookup::Get } else { plain });
            }
        }

        // Noted first, so that they are released if the call is dropped while it waits for the reply.
        note_leases(fetch, places, |_| lease.map(|token| Lease { token, is_granted: false }));
        let (asked, ended) = (fetch.now(), fetch.region.epochs_ended());
        let lane = Lane::for_lookup(places.len());
        let replies = fetch.l2.send(shared, &fetch.region, lane, commands).await;
        let ((heard, entries), now) = (replies.split_at(generations.len()), fetch.now());
        note_leases(fetch, places, |at| {
            let granted = entries[at].as_ref().map(|reply| reply.granted);
            let token = lease.filter(|_| granted != Some(false))?;
            Some(Lease { token, is_granted: granted.is_some() })
        });
        for (partition, reply) in partitions.into_iter().zip(heard) {
            reply.as_ref().map(|reply| fetch.region.learn(partition, reply, ended, now));
        }
        generations
            .into_iter()
            .zip(heard)
            .for_each(|(id, reply)| fetch.l2.note(id, reply.as_ref()));
        let listed = places
            .iter()
            .zip(entries)
            .flat_map(|(place, reply)| to_check(fetch, *place, reply.as_ref()));
        let out_of_reach = validate::ask_for(fetch, shared, lane, listed.collect()).await;

        let mut round = Self { fetch, asked, takes_leases: lease.is_some(), out_of_reach };
        let mut setback = 0;
        for (at, (place, reply)) in places.iter().zip(entries).enumerate() {
            if at % KEYS_AT_A_STRETCH == KEYS_AT_A_STRETCH - 1 && places.len() > SMALL_BATCH {
                let_others_run().await;
            }
            setback = round.take(*place, reply.as_ref()).max(setback);
        }
        round.fetch.setbacks += setback;
        if foreseeable {
            let mut leased = entries.iter().flatten().filter(|reply| reply.granted).peekable();
            let missed = leased.peek().is_some();
            round
                .fetch
                .region
                .hints
                .note_lookup(missed, leased.any(|reply| reply.record.state != State::Absent));
        }
    }

    /// Moves a key on by its reply, and gives the setback that this is.
    fn take(&mut self, place: usize, reply: Option<&Reply>) -> u32 {
        let Some(reply) = reply.filter(|reply| self.has_generations(place, reply)) else {
            let wanted = &mut self.fetch.wanted[place];
            (wanted.stage, wanted.unreached) = (Stage::Load(None), true);
            // Its lease would keep others waiting for a load that stores nothing.
            if reply.is_some() {
                self.fetch.reader.flights.release_leases(wanted.flight.as_slice());
            }
            return 0;
        };
        let mut is_replaced = reply.record.state != State::Absent;
        let expired = match found::open(self.fetch, place, reply, self.asked) {
            Ok(FromL2 { entry, expired, .. }) if !self.fetch.accepts(&entry) => {
                self.fetch.wanted[place].skipped = (!expired).then(|| Box::new(entry));
                None
            }
            Ok(FromL2 { entry, expired: true, .. }) => Some(entry),
            Ok(found) => {
                self.hit(place, reply, found);
                return 0;
            }
            Err(Unusable::Unverified(origin, shape)) => {
                self.fetch.wanted[place].unverified = Some(Box::new((origin, shape)));
                None
            }
            Err(Unusable::Outdated(outdated)) => {
                self.outdated(place, reply, outdated);
                is_replaced = !outdated.is_lost;
                None
            }
            Err(Unusable::FeedBehind) => {
                // Whatever a lease's holder stored would be of no use either.
                let wanted = &mut self.fetch.wanted[place];
                wanted.stage = Stage::Load(None);
                self.fetch.reader.flights.release_leases(wanted.flight.as_slice());
                return 0;
            }
            Err(Unusable::Void) => None,
        };
        self.note_expired(place, expired, is_replaced);
        self.miss(place, reply)
    }

    fn has_generations(&self, place: usize, reply: &Reply) -> bool {
        let is_known = |id| self.fetch.l2.token(id).is_some();
        let listed = || validate::listed(reply).into_iter().map(|dependency| dependency.target);
        let is_in_reach = |id: &Id| self.out_of_reach.binary_search(id).is_err();
        is_known(self.fetch.part(place))
            && self.fetch.ids_of(self.fetch.early_tags(place)).into_iter().all(is_known)
            && (self.out_of_reach.is_empty() || self.fetch.ids_of(listed()).iter().all(is_in_reach))
    }

    fn outdated(&mut self, place: usize, reply: &Reply, outdated: Outdated) {
        let (fetch, serial) = (&mut *self.fetch, reply.record.serial);
        let known = fetch.wanted[place].outdated.replace(Box::new((serial, outdated)));
        if known.is_some_and(|known| known.0 == serial) {
            return;
        }
        fetch.trace_cause(outdated.cause);
        // The entry's own copy in L1 would go too, and may yet be needed as a stale answer.
        if !outdated.is_lost || fetch.region.settings.stale_if_error.is_zero() {
            validate::drop_outdated_copies(fetch, reply);
        }
    }

    /// Answers a key, and its waiters. To reload it, the call declares the entry of no use to itself.
    /// That gets it the lease, in this round or the next, and leaves the entry to other readers.
    fn hit(&mut self, place: usize, reply: &Reply, found: FromL2) {
        let (fetch, record) = (&mut *self.fetch, &reply.record);
        let FromL2 { entry, stored_grace: grace, has_deadline, .. } = found;
        let asked_before = fetch.wanted[place].unusable == record.serial;
        if asked_before && reply.granted && self.takes_leases && fetch.fallback(place).is_some() {
            fetch.wanted[place].stage = Stage::Load(Some(record.lease));
            return;
        }
        fetch.region.counters.l2_hits.add((!asked_before).into());
        fetch.trace.answered_by(Tier::L2);
        let may_reload =
            self.takes_leases && !asked_before && (reply.granted || !record.is_leased(reply.now));
        let source = Source::L2(L2Hit {
            reply,
            asked: self.asked,
            ends: entry.ends,
            grace,
            has_deadline,
            may_reload,
        });
        let mut policies = std::mem::take(&mut fetch.policies);
        let next = policy::on_hit(
            &mut policies,
            fetch,
            place,
            &Hit {
                version: entry.version,
                stamp: entry.stamp(),
                dependencies: entry.dependencies.as_ref(),
                source,
            },
        );
        fetch.policies = policies;

        let fallback = (next != Next::Serve).then(|| Arc::clone(&entry.row));
        fetch.keep(place, entry);
        let wanted = &mut fetch.wanted[place];
        wanted.stage = match next {
            Next::Serve => return,
            Next::Check => Stage::Check,
            Next::Reload => {
                wanted.unusable = record.serial;
                if reply.granted { Stage::Load(Some(record.lease)) } else { Stage::Open }
            }
        };
        wanted.fallback = fallback;
    }

    /// Keeps an expired value at hand. Without one, a copy in L1 goes if L2 shows that it `is_replaced`.
    fn note_expired(&mut self, place: usize, expired: Option<Entry>, is_replaced: bool) {
        let (region, now) = (&self.fetch.region, self.fetch.now());
        if region.settings.grace(State::Value).is_zero() {
            return;
        }
        let wanted = &mut self.fetch.wanted[place];
        match &expired {
            Some(entry) => _ = region.l1.fill(wanted.slot, entry, now),
            None if !is_replaced => {}
            None => _ = region.l1.entries().map(|entries| entries.remove(wanted.id.short())),
        }
        wanted.expired = expired.map(Arc::new);
        if let Some(flight) = &wanted.flight {
            flight.expired.lock().clone_from(&wanted.expired);
        }
    }

    /// Moves a key on whose entry is of no use. Gives the setback if a load has come to nothing:
    /// one holder has left its lease to another, or one answer of no use has replaced another.
    fn miss(&mut self, place: usize, reply: &Reply) -> u32 {
        let (record, wanted) = (&reply.record, &mut self.fetch.wanted[place]);
        let replaced =
            record.state.answers() && ![Token::NONE, record.serial].contains(&wanted.unusable);
        if record.state.answers() {
            wanted.unusable = record.serial;
        }
        let unsettled = record.settles_at.checked_sub(reply.now + 1).map(Duration::from_millis);
        wanted.floor = record.floor().zip(unsettled.map(|left| self.asked + left));
        let next = match record.lease {
            _ if !record.is_leased(reply.now) => Stage::Open,
            lease if reply.granted && self.takes_leases => Stage::Load(Some(lease)),
            lease => Stage::Blocked(lease),
        };
        match (std::mem::replace(&mut wanted.stage, next), &wanted.stage) {
            _ if replaced => FAILURE,
            (Stage::Blocked(old), Stage::Blocked(new)) if old != *new => {
                if is_batch(old) {
                    BATCH_LEFT
                } else {
                    FAILURE
                }
            }
            _ => 0,
        }
    }
}

/// An entry that is known to be outdated needs no second check. Its tags are likely to be the new entry's too,
/// and their generations are safest to use from before the body.
fn to_check(fetch: &Fetch, place: usize, reply: Option<&Reply>) -> Vec<Dependency> {
    let Some(reply) = reply else { return Vec::new() };
    let mut listed = validate::listed(reply);
    if fetch.wanted[place].outdated.as_ref().is_some_and(|it| it.0 == reply.record.serial) {
        listed.retain(|dependency| fetch.options.has_late_tags() && !dependency.is_on_a_key());
    }
    listed
}

fn note_leases(fetch: &Fetch, places: &[usize], lease: impl Fn(usize) -> Option<Lease>) {
    for (at, place) in places.iter().enumerate() {
        if let Some(flight) = &fetch.wanted[*place].flight {
            *flight.lease.lock() = lease(at);
        }
    }
}
