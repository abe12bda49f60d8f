//! A leader's dealings with L2 before the body: hits, leases, and waits for their holders.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{Fetch, Stage, Wanted};
use crate::{
    call::weigh,
    clock::{Moment, millis},
    l1::{Claim, Held, Row},
    l2::{Command, Glance, Reply},
    node::{Link, Node, Outcome, Replies, stripes},
    protocol::{Envelope, Id, Op, State, Token},
};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A batch that has waited about this long lets others have the keys that it could not load yet.
const YIELDING_PAUSE: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lookup {
    /// Each key is answered, or ready for the body.
    Done,
    /// The call has given up its flights while it waited, and has to board again.
    Yielded,
}

/// The high half of a lease's token, which is the same for all of one call's leases.
fn rank(lease: Token) -> u64 {
    lease.0 >> 32
}

fn listed_tags(reply: &Reply) -> impl Iterator<Item = Id> + use<> {
    let tags = Envelope::open(&reply.record.body).and_then(|(envelope, _)| envelope.tags);
    tags.into_iter().flatten().map(|(tag, _)| tag)
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    pub(super) async fn look_up(&mut self) -> Lookup {
        let node = Arc::clone(&self.node);
        if let Some(link) = node.link.as_ref().filter(|_| self.region.sealer.is_some()) {
            if self.ask_until_settled(link).await == Lookup::Yielded {
                return Lookup::Yielded;
            }
            for wanted in &self.wanted {
                match wanted.stage {
                    Stage::Load(None) if wanted.unreached => {
                        self.state.counters.l2_read_failures.bump();
                    }
                    Stage::Load(None) | Stage::Answered(_) => {}
                    _ => self.state.counters.l2_misses.bump(),
                }
            }
        }
        for wanted in &mut self.wanted {
            wanted.stage = match wanted.stage {
                Stage::Open => Stage::Load(None),
                // The holder's lease serves for this load too, and the first to finish stores.
                Stage::Blocked(lease) => Stage::Load(Some(lease)),
                _ => continue,
            };
        }
        Lookup::Done
    }

    /// Asks until each key is answered, leased to this call or out of reach, or its patience ends.
    async fn ask_until_settled(&mut self, link: &Link) -> Lookup {
        let own_rank = rank(self.node.token()).max(1);
        let (mut pause, mut yielding, mut last_round) = (FIRST_PAUSE, false, false);
        loop {
            self.bypass_pending();
            let asking = self.places(|stage| match stage {
                Stage::Open => !yielding,
                other => matches!(other, Stage::Blocked(_)),
            });
            let budget = self.budget;
            if !asking.is_empty() {
                self.ask(link, &asking, own_rank, yielding).await;
            }
            let in_time = !self.wanted.iter().any(|wanted| wanted.unreached);
            // A wait for a load is not a wait for L2.
            let budget = if in_time { budget } else { self.budget };
            let blockers = self.wanted.iter().filter_map(|wanted| match wanted.stage {
                Stage::Blocked(lease) => Some(rank(lease)),
                _ => None,
            });
            let Some(first_blocker) = blockers.min().filter(|_| self.is_patient()) else {
                if yielding {
                    self.budget = budget;
                    return Lookup::Yielded;
                }
                // A key is still open if its entry was of no use. Asking again gets its lease.
                if last_round || self.places(|stage| matches!(stage, Stage::Open)).is_empty() {
                    return Lookup::Done;
                }
                last_round = !self.is_patient();
                continue;
            };
            // Two batches may each hold what the other waits for. The lower rank keeps its leases.
            if yielding || first_blocker <= own_rank || pause >= YIELDING_PAUSE {
                yielding |= self.yield_unblocked(yielding);
            }
            self.node.executor.sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            self.budget = budget;
        }
    }

    /// L2 may still hold what this node has overwritten.
    fn bypass_pending(&mut self) {
        let Node { pending, partitions, .. } = &*self.node;
        let all = self.tags.iter().flatten().any(|tag| pending.covers(*tag));
        for wanted in &mut self.wanted {
            let ids = [wanted.id, partitions.part(self.state.id, wanted.id)];
            if matches!(wanted.stage, Stage::Open | Stage::Blocked(_))
                && (all || ids.into_iter().any(|id| pending.covers(id)))
            {
                wanted.stage = Stage::Load(None);
            }
        }
    }

    /// Gives up the flights and leases of the keys that are ready for the body, and with `open_too` of
    /// those that could be. Tells whether there were any.
    fn yield_unblocked(&mut self, open_too: bool) -> bool {
        let places = self.places(|stage| {
            matches!(stage, Stage::Load(_)) || (open_too && matches!(stage, Stage::Open))
        });
        let mut flights = Vec::new();
        for &place in &places {
            self.wanted[place].stage = Stage::Open;
            flights.extend(self.wanted[place].flight.take());
        }
        self.node.end_flights(&flights, &Outcome::Abandoned);
        !places.is_empty()
    }

    /// One round trip for the entries and the generations that they depend on, and one more if they
    /// have tags that the call did not know of. A call that is `yielding` takes no lease.
    async fn ask(&mut self, link: &Link, places: &[usize], own_rank: u64, yielding: bool) {
        let (node, state) = (Arc::clone(&self.node), Arc::clone(&self.state));
        // A token is asked for once, or a late request could bring back a lease that a write revoked.
        let lease = Token(own_rank << 32 | node.token().0 >> 32);
        let lease_for = if yielding { 0 } else { millis(node.settings.lease) };
        let partition = |place: &usize| node.partitions.of(self.wanted[*place].id);
        let partitions: BTreeSet<_> = places.iter().map(partition).collect();
        let (mut ids, mut commands): (Vec<_>, Vec<_>) = partitions
            .iter()
            .map(|at| {
                (
                    node.partitions.nth_part(state.id, *at),
                    node.generation_command(link, &state, *at),
                )
            })
            .unzip();
        for tag in self.tags.iter().flatten() {
            ids.push(*tag);
            commands.push(node.tag_command(link, *tag, self.tag_life()));
        }
        for partition in partitions.iter().filter(|_| self.options.late_tags) {
            ids.push(node.any_tag(*partition));
            commands.push(node.any_tag_command(link, *partition));
        }
        for place in places {
            let Wanted { id, unusable, .. } = self.wanted[*place];
            let generation =
                state.generation(partition(place)).map_or(Token::NONE, |known| known.token);
            commands.push(link.on_entry(id, Op::Read { lease, lease_for, generation, unusable }));
        }
        let first_round = self.generations.is_empty();
        let written = first_round
            && state.forecast.take_written(places.iter().map(|place| self.wanted[*place].id));
        if let Some(glance) =
            state.forecast.glance(places.len()).filter(|_| first_round && !written)
        {
            for (at, command) in commands.iter_mut().enumerate() {
                command.glance = Some(if at < ids.len() { Glance::Get } else { glance });
            }
        }
        // Noted first, so that they are released if the call is dropped while it waits for the reply.
        self.note_leases(places, |_| (!yielding).then_some(lease));
        let (asked, era) = (node.now(), state.local.era());
        let mut replies = self.send(commands).await;
        let entries = replies.split_off(ids.len());
        let may_hold = |at: usize| entries[at].as_ref().is_none_or(|reply| reply.granted);
        self.note_leases(places, |at| (may_hold(at) && !yielding).then_some(lease));
        for (partition, reply) in partitions.into_iter().zip(&replies) {
            reply.as_ref().map(|reply| state.learn(partition, reply, era, node.now()));
        }
        // A key that was leased in an earlier round still needs its part's generation.
        self.generations.retain(|id, _| id.short() == state.id.short() && !ids.contains(id));
        self.note_generations(ids, &replies);
        let out_of_reach = self.ask_for_listed_tags(link, &entries).await;

        let mut holder_failed = false;
        for (&place, reply) in places.iter().zip(&entries) {
            let mut needed = self.tags.iter().flatten().copied().chain([self.part(place)]);
            let reached = needed.all(|id| self.generations.contains_key(&id));
            let lost_tag = |reply: &Reply| {
                !out_of_reach.is_empty()
                    && listed_tags(reply).any(|tag| out_of_reach.contains(&tag))
            };
            match reply.as_ref().filter(|reply| reached && !lost_tag(reply)) {
                Some(reply) => holder_failed |= self.sort(place, reply, asked, yielding),
                None => self.do_without_l2(place, reply.is_some()),
            }
        }
        self.failures_seen += u32::from(holder_failed);
        if first_round && !written {
            let leased = entries.iter().flatten().filter(|reply| reply.granted);
            let occupied = leased.clone().any(|reply| reply.record.state != State::Absent);
            state.forecast.note_lookup(leased.count() > 0, occupied);
        }
    }

    /// If its own server `answered`, its lease would keep others waiting for a load that stores nothing.
    fn do_without_l2(&mut self, place: usize, answered: bool) {
        let wanted = &mut self.wanted[place];
        (wanted.stage, wanted.unreached) = (Stage::Load(None), true);
        if answered {
            self.node.release_leases(wanted.flight.as_slice());
        }
    }

    /// One round trip, from the time that the call has left.
    pub(super) async fn send(&mut self, commands: Vec<Command>) -> Replies {
        let replies = self.node.ask(commands, self.began, &mut self.budget).await;
        self.as_of =
            replies.iter().flatten().map(|reply| reply.as_of).fold(self.as_of, Moment::min);
        replies
    }

    fn note_generations(&mut self, ids: Vec<Id>, replies: &Replies) {
        let generation =
            |(id, reply): (Id, &Option<Reply>)| Some((id, reply.as_ref()?.record.generation));
        self.generations.extend(ids.into_iter().zip(replies).filter_map(generation));
    }

    fn note_leases(&self, places: &[usize], lease: impl Fn(usize) -> Option<Token>) {
        for (at, place) in places.iter().enumerate() {
            if let Some(flight) = &self.wanted[*place].flight {
                *flight.lease.lock() = lease(at);
            }
        }
    }

    /// Those of `tags` whose generation the call has yet to ask for. One whose write is pending here
    /// is left out, so that no entry with it counts as valid.
    pub(super) fn unknown(&self, tags: impl Iterator<Item = Id>) -> Vec<Id> {
        let mut tags: Vec<_> = tags.filter(|tag| !self.generations.contains_key(tag)).collect();
        tags.sort_unstable();
        tags.dedup();
        tags.retain(|tag| !self.node.pending.covers(*tag));
        tags
    }

    /// Gives those that L2 did not answer for.
    async fn ask_for_listed_tags(&mut self, link: &Link, entries: &Replies) -> Vec<Id> {
        let mut tags = self.unknown(entries.iter().flatten().flat_map(listed_tags));
        if !tags.is_empty() {
            let commands =
                tags.iter().map(|tag| self.node.tag_command(link, *tag, self.tag_life())).collect();
            let replies = self.send(commands).await;
            self.note_generations(tags.clone(), &replies);
        }
        tags.retain(|tag| !self.generations.contains_key(tag));
        tags
    }

    /// How long a tag's generation has to last, as far as the call knows.
    pub(super) fn tag_life(&self) -> Duration {
        self.options.ttl_left(self.began).unwrap_or_default().max(self.state.settings.ttl)
    }

    /// Moves a key on by its entry. Tells whether a load has come to nothing for this call: one holder
    /// has left its lease to another, or one answer of no use has replaced another.
    fn sort(&mut self, place: usize, reply: &Reply, asked: Moment, yielding: bool) -> bool {
        if let Some(held) = self.open(place, reply, asked) {
            self.state.counters.l2_hits.bump();
            self.keep(place, held);
            return false;
        }
        let (record, wanted) = (&reply.record, &mut self.wanted[place]);
        let replaced =
            record.state.answers() && ![Token::NONE, record.serial].contains(&wanted.unusable);
        if record.state.answers() {
            wanted.unusable = record.serial;
        }
        let next = match record.lease {
            Token::NONE => Stage::Open,
            lease if reply.granted && !yielding => Stage::Load(Some(lease)),
            lease => Stage::Blocked(lease),
        };
        let before = std::mem::replace(&mut wanted.stage, next);
        replaced
            || matches!((before, &wanted.stage), (Stage::Blocked(old), Stage::Blocked(new)) if old != *new)
    }

    /// `None` unless the record is an answer from since the last write of its region and of each of
    /// its tags, that this build can read.
    pub(super) fn open(&self, place: usize, reply: &Reply, asked: Moment) -> Option<Held> {
        let record = &reply.record;
        let current = |id, generation| self.generations.get(&id) == Some(&generation);
        if !record.state.answers() || !current(self.part(place), record.generation) {
            return None;
        }
        let (Envelope { not_after, tags }, sealed) = Envelope::open(&record.body)?;
        let mut until =
            asked + Duration::from_millis(record.answers_until.saturating_sub(reply.now));
        if let Some(not_after) = not_after {
            let left = not_after.checked_sub(self.node.executor.clock.wall() + 1)?;
            until = until.min(self.node.now() + Duration::from_millis(left));
        }
        let valid = tags.iter().flatten().all(|&(tag, generation)| current(tag, generation));
        if !valid {
            return None;
        }
        let value = match record.state {
            State::Value => Some((self.region.sealer.as_ref()?.open)(&self.node.codec, sealed)?),
            _ => None,
        };
        let wanted = &self.wanted[place];
        let claim = wanted.flight.as_ref()?.claim.clone();
        let held = Held {
            bytes: weigh(&self.node, &self.state, self.region, value.as_ref(), sealed),
            timed: not_after.is_some(),
            claim: Claim { began: claim.began.min(self.as_of), ..claim },
            expires: until.min(self.node.now() + self.state.settings.l1_ttl),
            state: record.state,
            version: record.version,
            row: Arc::new(Row { key: wanted.key.clone(), value }),
            tags: tags.map(|tags| stripes(tags.into_iter().map(|(tag, _)| tag))),
        };
        self.options.accepts(&held).then_some(held)
    }
}
