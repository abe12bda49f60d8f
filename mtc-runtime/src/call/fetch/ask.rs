//! One round of a lookup: what L2 is asked, and what its replies mean.

use std::{sync::Arc, time::Duration};

use super::{Fetch, Stage, Wanted};
use crate::{
    call::weigh,
    clock::{Moment, millis},
    l1::{Claim, Held, Row},
    l2::{Command, Glance, Reply},
    node::{Few, Link, Replies, stripes},
    protocol::{Envelope, Id, Op, State, Token},
};

fn listed_tags(reply: &Reply) -> impl Iterator<Item = Id> + use<> {
    let tags = Envelope::open(&reply.record.body).and_then(|(envelope, _)| envelope.tags);
    tags.into_iter().flatten().map(|(tag, _)| tag)
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    /// One round trip for the entries and the generations that they depend on, and one more if they
    /// have tags that the call did not know of. A call that is `yielding` takes no lease.
    pub(super) async fn ask(
        &mut self,
        link: &Link,
        places: &[usize],
        own_rank: u64,
        yielding: bool,
    ) {
        // A token is asked for once, or a late request could bring back a lease that a write revoked.
        let lease = (!yielding).then(|| Token(own_rank << 32 | self.node.token().0 >> 32));
        let mut partitions: Few<_> = places.iter().map(|place| self.partition(*place)).collect();
        partitions.sort_unstable();
        partitions.dedup();
        let (ids, mut commands) = self.generation_commands(link, &partitions, places.len());
        self.add_reads(link, places, lease, &mut commands);
        let keys = places.iter().map(|place| self.wanted[*place].id);
        let foreseeable = self.generations.is_empty() && !self.state.forecast.take_written(keys);
        if let Some(glance) = self.state.forecast.glance(places.len()).filter(|_| foreseeable) {
            for (at, command) in commands.iter_mut().enumerate() {
                command.glance = Some(if at < ids.len() { Glance::Get } else { glance });
            }
        }

        // Noted first, so that they are released if the call is dropped while it waits for the reply.
        self.note_leases(places, |_| lease);
        let (asked, era) = (self.node.now(), self.state.local.era());
        let replies = self.send(commands).await;
        let ((generations, entries), now) = (replies.split_at(ids.len()), self.node.now());
        self.note_leases(places, |at| {
            lease.filter(|_| entries[at].as_ref().is_none_or(|reply| reply.granted))
        });
        for (partition, reply) in partitions.into_iter().zip(generations) {
            reply.as_ref().map(|reply| self.state.learn(partition, reply, era, now));
        }
        // A key that was leased in an earlier round still needs its part's generation.
        self.generations.retain(|id, _| id.short() == self.state.id.short() && !ids.contains(id));
        self.note_generations(&ids, generations);
        let out_of_reach = self.ask_for_listed_tags(link, entries).await;

        let mut holder_failed = false;
        for (&place, reply) in places.iter().zip(entries) {
            let mut needed = self.tags.iter().flatten().copied().chain([self.part(place)]);
            let reached = needed.all(|id| self.generations.contains_key(&id));
            let lost_tag = |reply: &Reply| {
                !out_of_reach.is_empty()
                    && listed_tags(reply).any(|tag| out_of_reach.contains(&tag))
            };
            match reply.as_ref().filter(|reply| reached && !lost_tag(reply)) {
                Some(reply) => holder_failed |= self.sort(place, reply, (asked, now), yielding),
                None => self.do_without_l2(place, reply.is_some()),
            }
        }
        self.failures_seen += u32::from(holder_failed);
        if foreseeable {
            let mut leased = entries.iter().flatten().filter(|reply| reply.granted).peekable();
            let missed = leased.peek().is_some();
            self.state
                .forecast
                .note_lookup(missed, leased.any(|reply| reply.record.state != State::Absent));
        }
    }

    fn partition(&self, place: usize) -> usize {
        self.node.partitions.of(self.wanted[place].id)
    }

    /// For the region's parts in `partitions`, and then for tags. With their ids, and room for `reads`.
    fn generation_commands(
        &self,
        link: &Link,
        partitions: &[usize],
        reads: usize,
    ) -> (Few<Id>, Vec<Command>) {
        let (node, mut ids, mut commands) =
            (&self.node, Few::new(), Vec::with_capacity(partitions.len() + reads));
        for &partition in partitions {
            ids.push(node.partitions.nth_part(self.state.id, partition));
            commands.push(node.generation_command(link, &self.state, partition));
        }
        for &tag in self.tags.iter().flatten() {
            ids.push(tag);
            commands.push(node.tag_command(link, tag, self.tag_life()));
        }
        for &partition in partitions.iter().filter(|_| self.options.late_tags) {
            ids.push(node.any_tag(partition));
            commands.push(node.any_tag_command(link, partition));
        }
        (ids, commands)
    }

    fn add_reads(
        &self,
        link: &Link,
        places: &[usize],
        lease: Option<Token>,
        commands: &mut Vec<Command>,
    ) {
        let lease_for = lease.map_or(0, |_| millis(self.node.settings.lease));
        let (lease, known) = (lease.unwrap_or_default(), self.state.generations());
        for &place in places {
            let Wanted { id, unusable, .. } = self.wanted[place];
            let generation =
                known.get(&self.partition(place)).map_or(Token::NONE, |known| known.token);
            commands.push(link.on_entry(id, Op::Read { lease, lease_for, generation, unusable }));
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

    fn note_generations(&mut self, ids: &[Id], replies: &[Option<Reply>]) {
        let generation =
            |(id, reply): (Id, &Option<Reply>)| Some((id, reply.as_ref()?.record.generation));
        self.generations.extend(ids.iter().copied().zip(replies).filter_map(generation));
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
    async fn ask_for_listed_tags(&mut self, link: &Link, entries: &[Option<Reply>]) -> Vec<Id> {
        let mut tags = self.unknown(entries.iter().flatten().flat_map(listed_tags));
        if !tags.is_empty() {
            let commands =
                tags.iter().map(|tag| self.node.tag_command(link, *tag, self.tag_life())).collect();
            let replies = Box::pin(self.send(commands)).await;
            self.note_generations(&tags, &replies);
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
    fn sort(
        &mut self,
        place: usize,
        reply: &Reply,
        times: (Moment, Moment),
        yielding: bool,
    ) -> bool {
        if let Some(held) = self.open(place, reply, times) {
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
    /// its tags, that this build can read. It was `asked` for at one moment, and had come by `now`.
    pub(super) fn open(
        &self,
        place: usize,
        reply: &Reply,
        (asked, now): (Moment, Moment),
    ) -> Option<Held> {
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
            expires: until.min(now + self.state.settings.l1_ttl),
            state: record.state,
            version: record.version,
            row: Arc::new(Row { key: wanted.key.clone(), value }),
            tags: tags.map(|tags| stripes(tags.into_iter().map(|(tag, _)| tag))),
        };
        self.options.accepts(held.traits()).then_some(held)
    }
}
