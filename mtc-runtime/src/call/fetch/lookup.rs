//! A leader's dealings with L2 before the body: hits, leases, and waits for their holders.

use std::{sync::Arc, time::Duration};

use super::{Fetch, Stage};
use crate::{
    clock::{Moment, millis},
    l1::{Held, Row},
    l2::Reply,
    node::{Link, Outcome, stripes},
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

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    pub(super) async fn look_up(&mut self) -> Lookup {
        let node = Arc::clone(&self.node);
        if let Some(link) = node.link.as_ref().filter(|_| self.region.sealer.is_some()) {
            let outcome = self.ask_until_settled(link).await;
            if outcome == Some(Lookup::Yielded) {
                return Lookup::Yielded;
            }
            let failed = outcome.is_none();
            let unanswered = self.places(|stage| {
                matches!(stage, Stage::Open | Stage::Blocked(_) | Stage::Load(Some(_)))
            });
            let counters = &self.state.counters;
            if failed { &counters.l2_read_failures } else { &counters.l2_misses }
                .add(unanswered.len() as u64);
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

    /// Asks until each key is answered or leased to this call, or its patience ends. `None` if L2
    /// fails.
    async fn ask_until_settled(&mut self, link: &Link) -> Option<Lookup> {
        let own_rank = rank(self.node.token()).max(1);
        let (mut pause, mut yielding, mut last_round) = (FIRST_PAUSE, false, false);
        loop {
            self.bypass_pending();
            let asking = self.places(|stage| match stage {
                Stage::Open => !yielding,
                other => matches!(other, Stage::Blocked(_)),
            });
            let budget = self.budget;
            if !asking.is_empty() && self.ask(link, &asking, own_rank, yielding).await.is_none() {
                return yielding.then_some(Lookup::Yielded);
            }
            let blockers = self.wanted.iter().filter_map(|wanted| match wanted.stage {
                Stage::Blocked(lease) => Some(rank(lease)),
                _ => None,
            });
            let Some(first_blocker) = blockers.min().filter(|_| self.is_patient()) else {
                if yielding {
                    self.budget = budget;
                    return Some(Lookup::Yielded);
                }
                // A key is still open if its entry was of no use. Asking again gets its lease.
                if last_round || self.places(|stage| matches!(stage, Stage::Open)).is_empty() {
                    return Some(Lookup::Done);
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
            // That was a wait for a load, and not for L2.
            self.budget = budget;
        }
    }

    /// L2 may still hold what this node has overwritten.
    fn bypass_pending(&mut self) {
        let pending = &self.node.pending;
        let all = pending.covers(self.state.id)
            || self.tags.iter().flatten().any(|tag| pending.covers(*tag));
        for wanted in &mut self.wanted {
            if matches!(wanted.stage, Stage::Open | Stage::Blocked(_))
                && (all || pending.covers(wanted.id))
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
    async fn ask(
        &mut self,
        link: &Link,
        places: &[usize],
        own_rank: u64,
        yielding: bool,
    ) -> Option<()> {
        let (node, state) = (Arc::clone(&self.node), Arc::clone(&self.state));
        // A token is asked for once, or a late request could bring back a lease that a write revoked.
        let lease = Token(own_rank << 32 | node.token().0 >> 32);
        let lease_for = if yielding { 0 } else { millis(node.settings.lease) };
        let generation = state.generation().map_or(Token::NONE, |known| known.token);
        let mut tags = self.tags.clone().unwrap_or_default();
        let mut commands = vec![node.generation_command(link, &state)];
        commands.extend(tags.iter().map(|tag| node.tag_command(link, *tag, self.tag_life())));
        if self.options.late_tags {
            tags.push(Id::any_tag(&node.app));
            commands.push(node.any_tag_command(link));
        }
        for wanted in places.iter().map(|place| &self.wanted[*place]) {
            let read = Op::Read { lease, lease_for, generation, unusable: wanted.unusable };
            commands.push(link.on_entry(wanted.id, read));
        }
        // Noted first, so that they are released if the call is dropped while it waits for the reply.
        self.note_leases(places, |_| (!yielding).then_some(lease));
        let (asked, era) = (node.now(), state.local.era());
        let mut replies = node.ask(commands, &mut self.budget).await?;
        let entries = replies.split_off(1 + tags.len());
        self.note_leases(places, |at| (entries[at].granted && !yielding).then_some(lease));
        state.learn(&replies[0], era, node.now());
        let ids = std::iter::once(state.id).chain(tags);
        self.generations = ids.zip(replies.iter().map(|reply| reply.record.generation)).collect();
        self.ask_for_listed_tags(link, &entries).await?;

        let mut holder_failed = false;
        for (&place, reply) in places.iter().zip(&entries) {
            holder_failed |= self.sort(place, reply, asked, yielding);
        }
        self.failures_seen += u32::from(holder_failed);
        Some(())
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

    async fn ask_for_listed_tags(&mut self, link: &Link, entries: &[Reply]) -> Option<()> {
        let envelopes = entries.iter().filter_map(|reply| Envelope::open(&reply.record.body));
        let listed = envelopes.filter_map(|(envelope, _)| envelope.tags).flatten();
        let tags = self.unknown(listed.map(|(tag, _)| tag));
        if !tags.is_empty() {
            let commands =
                tags.iter().map(|tag| self.node.tag_command(link, *tag, self.tag_life())).collect();
            let replies = self.node.ask(commands, &mut self.budget).await?;
            self.generations
                .extend(tags.into_iter().zip(replies.iter().map(|reply| reply.record.generation)));
        }
        Some(())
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
        if !record.state.answers() || !current(self.state.id, record.generation) {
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
        let held = Held {
            timed: not_after.is_some(),
            claim: wanted.flight.as_ref()?.claim.clone(),
            expires: until.min(self.node.now() + self.state.settings.l1_ttl),
            state: record.state,
            version: record.version,
            row: Arc::new(Row { key: wanted.key.clone(), value }),
            tags: tags.map(|tags| stripes(tags.into_iter().map(|(tag, _)| tag))),
        };
        self.options.accepts(&held).then_some(held)
    }
}
