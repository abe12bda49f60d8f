//! Finds cycles of waits that pass through other nodes.
//!
//! A call that waits for a lease may hold up calls that have leases themselves. For each of those it leaves a
//! note in L2: a Bloom filter of the lease holders that they wait for, directly or not. If the note of the
//! holder that it waits for names one of them, the waits form a cycle. A false match costs one more load.

use foldhash::HashMap;
use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{Fetch, waiter::Leases};
use crate::{
    protocol::{Id, Moment, Token},
    shared::{Lane, SharedCache},
};

const NOTE_LIFE: Duration = Duration::from_secs(2);

/// The notes that one waiting call has left, by rank, and when each is to be left again.
#[derive(Default)]
pub(super) struct Notes(HashMap<u64, (u64, Moment)>);

impl Notes {
    /// Whether a holder of one of these ranks may be waiting for the call. It looks beyond this process only
    /// with `asks_l2`.
    pub async fn find_cycle(
        &mut self,
        fetch: &mut Fetch,
        shared: &Arc<SharedCache>,
        blockers: &BTreeSet<u64>,
        asks_l2: bool,
    ) -> bool {
        let Some(held_up) = fetch.nesting.waiter().held_up() else { return true };
        let holders: Vec<Leases> = held_up.iter().filter_map(|call| call.leases()).collect();
        if holders.iter().any(|(_, rank)| blockers.contains(rank)) {
            return true;
        }
        if holders.is_empty() || !asks_l2 {
            return false;
        }
        let ask = |rank: &u64| shared.commands().tag(note_id(shared, *rank), NOTE_LIFE);
        let commands = blockers.iter().map(ask).collect();
        let mut awaited = blockers.iter().fold(0, |filter, rank| filter | bits(*rank));
        for reply in fetch.l2.send(shared, &fetch.region, Lane::Lookups, commands).await {
            let Some(reply) = reply else { return true };
            let note =
                if reply.record.settles_at > reply.now { reply.record.generation.0 } else { 0 };
            if holders.iter().any(|(_, rank)| bits(*rank) & !note == 0) {
                return true;
            }
            awaited |= note;
        }
        let now = fetch.now();
        self.0.retain(|_, (note, due)| *note == awaited && now < *due);
        for (shared, rank) in holders {
            self.0.entry(rank).or_insert_with(|| {
                let note =
                    shared.commands().note(note_id(&shared, rank), Token(awaited), NOTE_LIFE);
                shared.send_unawaited(vec![note]);
                (awaited, now + NOTE_LIFE / 2)
            });
        }
        false
    }
}

fn note_id(shared: &SharedCache, rank: u64) -> Id {
    Id::tag(shared.app(), "mtc: waits", &rank.to_be_bytes())
}

/// A rank is random.
fn bits(rank: u64) -> u64 {
    [0, 6, 12].iter().fold(0, |bits, shift| bits | 1 << (rank >> shift & 63))
}
