//! A leader's dealings with L2 before it loads: a hit, the lease, or a wait for its holder.

use std::{sync::Arc, time::Duration};

use super::read::Call;
use crate::{
    clock::{Moment, millis},
    l1::{Held, Row, SharedRow},
    l2::Reply,
    node::{Flight, Link},
    protocol::{Op, Record, State, Target, Token},
};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) enum Found {
    Answer(SharedRow),
    /// The call has to load. Without a lease, it bypasses L2.
    Nothing(Option<Lease>),
}

/// The right to store a load that begins after it was seen to stand.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub token: Token,
    pub generation: Token,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Call<K, V> {
    pub async fn look_up(&mut self, flight: &Flight) -> Found {
        let node = Arc::clone(&self.node);
        let Some(link) = &node.link else { return Found::Nothing(None) };
        let (mut unusable, mut holder, mut pause) = (Token::NONE, Token::NONE, FIRST_PAUSE);
        let found = loop {
            if node.pending.covers(Target::Key { region: self.state.id, key: self.id }) {
                return Found::Nothing(None);
            }
            let (asked, budget) = (node.now(), self.budget);
            let Some((reply, generation)) = self.ask(link, flight, unusable).await else {
                self.state.counters.l2_read_failures.bump();
                return Found::Nothing(None);
            };
            let record = &reply.record;
            if let Some(row) = self.open(record, generation) {
                self.state.counters.l2_hits.bump();
                self.fill_from(&reply, asked, flight, &row);
                return Found::Answer(row);
            }
            let lease =
                (record.lease != Token::NONE).then_some(Lease { token: record.lease, generation });
            if reply.granted {
                break lease;
            }
            // A holder that came and went without an answer has failed, as far as this call can see.
            let replaced =
                record.state.answers() && ![Token::NONE, record.serial].contains(&unusable);
            let next_holder = ![Token::NONE, record.lease].contains(&holder);
            self.failures_seen += u32::from(replaced || next_holder);
            holder = record.lease;
            let first_sight = unusable == Token::NONE && lease.is_none();
            if record.state.answers() {
                unusable = record.serial;
            }
            if !first_sight && !self.is_patient() {
                // The holder's lease serves for this load too, and the first to finish stores.
                break lease;
            }
            if lease.is_some() {
                node.executor.sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
                // That was a wait for a load, and not for L2.
                self.budget = budget;
            }
        };
        self.state.counters.l2_misses.bump();
        Found::Nothing(found)
    }

    /// Gives the entry, and the region's generation.
    async fn ask(
        &mut self,
        link: &Link,
        flight: &Flight,
        unusable: Token,
    ) -> Option<(Reply, Token)> {
        let (node, state) = (&self.node, &self.state);
        // A token is asked for once, or a late request could bring back a lease that a write revoked.
        let lease = node.token();
        let generation = state.generation().map_or(Token::NONE, |known| known.token);
        let read = Op::Read { lease, lease_for: millis(node.settings.lease), generation, unusable };
        let commands = vec![node.generation_command(link, state), link.on_entry(self.id, read)];
        // Noted first, so that it is released if the call is dropped while it waits for the reply.
        *flight.lease.lock() = Some(lease);
        let era = state.local.era();
        let replies = node.ask(commands, &mut self.budget).await;
        let replies = replies.and_then(|replies| <[Reply; 2]>::try_from(replies).ok());
        *flight.lease.lock() = replies.as_ref().filter(|[_, entry]| entry.granted).map(|_| lease);
        let [generation, entry] = replies?;
        Some((entry, state.learn(&generation, era, node.now()).token))
    }

    /// `None` unless the record is an answer, from since the last clear, that this build can read.
    pub fn open(&self, record: &Record, generation: Token) -> Option<SharedRow> {
        if !record.state.answers() || record.generation != generation {
            return None;
        }
        let value = match record.state {
            State::Value => Some((self.region.sealer.open)(&self.node.codec, &record.body)?),
            _ => None,
        };
        Some(Arc::new(Row { key: self.key.clone(), value }))
    }

    /// Fills L1 with an answer that L2 holds, for no longer than L2 does.
    pub fn fill_from(&self, reply: &Reply, asked: Moment, flight: &Flight, row: &SharedRow) {
        let Record { state, version, answers_until, .. } = reply.record;
        let left = Duration::from_millis(answers_until.saturating_sub(reply.now));
        self.fill(flight, row, (state, version), asked + left);
    }

    pub fn fill(
        &self,
        flight: &Flight,
        row: &SharedRow,
        cell: (State, Option<i64>),
        until: Moment,
    ) {
        let (state, version) = cell;
        let expires = until.min(self.node.now() + self.state.settings.l1_ttl);
        let held =
            Held { claim: flight.claim.clone(), expires, state, version, row: Arc::clone(row) };
        self.state.count_fill(self.state.local.fill(self.slot, held));
    }
}
