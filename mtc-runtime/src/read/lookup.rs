//! A leader's dealings with L2 before the body: hits, leases, and waits for their holders.

use smallvec::SmallVec;
use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Fetch, Places, cycles::Notes, fetch::Stage, flights, found, load, policy, round::Round,
    validate,
};
use crate::{
    protocol::{Id, Op, Token, millis},
    shared::{Lane, Replies, SharedCache},
    store::{Command, PlainLookup},
    telemetry::Tier,
};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A batch that has waited about this long lets others have the keys that it could not load yet.
const YIELDING_PAUSE: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Each key is answered, or ready for the body.
    Done,
    /// The call has given up its flights while it waited, and has to join or lead again.
    Yielded,
}

/// The high half of a lease's token, which is the same for all of one call's leases.
fn rank(lease: Token) -> u64 {
    lease.0 >> 32
}

pub(super) async fn ask_l2(fetch: &mut Fetch) -> Outcome {
    if let Some(shared) = fetch.reader.shared.clone().filter(|_| fetch.rows.is_shared()) {
        fetch.l2.was_sent =
            fetch.lead.as_ref().map(|lead| Arc::clone(&lead.group.liveness.was_sent));
        if ask_until_settled(fetch, &shared).await == Outcome::Yielded {
            return Outcome::Yielded;
        }
        for place in fetch.places(|stage| matches!(stage, Stage::Open | Stage::Load(None))) {
            // Without the lease, every node would reload it.
            fetch.take_fallback(place);
        }
        for wanted in fetch.wanted.iter().filter(|wanted| wanted.fallback.is_none()) {
            match wanted.stage {
                Stage::Load(None) if wanted.unreached => {
                    fetch.region.counters.l2_read_failures.bump();
                }
                Stage::Load(None) | Stage::Bypass | Stage::Answered(_) => {}
                _ => fetch.region.counters.l2_misses.bump(),
            }
        }
    }
    for wanted in &mut fetch.wanted {
        wanted.stage = match wanted.stage {
            Stage::Open => Stage::Load(None),
            // The holder's lease serves for this load too, and the first to finish stores.
            Stage::Blocked(lease) => Stage::Load(Some(lease)),
            _ => continue,
        };
    }
    Outcome::Done
}

/// Asks until each key is answered, leased to this call or out of reach, or its patience ends.
async fn ask_until_settled(fetch: &mut Fetch, shared: &Arc<SharedCache>) -> Outcome {
    let own_rank = rank(fetch.reader.runtime.random().token()).max(1);
    let (mut pause, mut yielding, mut last_round) = (FIRST_PAUSE, false, false);
    let mut notes = Notes::default();
    fetch.waiter().set_leases((Arc::clone(shared), own_rank));
    loop {
        bypass_pending(fetch);
        let asking = fetch.places(|stage| match stage {
            Stage::Open => !yielding,
            other => matches!(other, Stage::Blocked(_)),
        });
        let spent = fetch.l2.spent;
        if !asking.is_empty() && has_room(fetch, shared, &asking).await {
            Round::run(fetch, shared, &asking, (!yielding).then_some(own_rank)).await;
        }
        for place in fetch.places(|stage| matches!(stage, Stage::Blocked(_))) {
            fetch.take_fallback(place);
        }
        policy::on_misses(fetch);
        let in_time = !fetch.wanted.iter().any(|wanted| wanted.unreached);
        // A wait for a load is not a wait for L2.
        let spent = if in_time { spent } else { fetch.l2.spent };
        let blockers = fetch.wanted.iter().filter_map(|wanted| match wanted.stage {
            Stage::Blocked(lease) => Some(rank(lease)),
            _ => None,
        });
        let blockers: BTreeSet<_> = blockers.collect();
        if !blockers.is_empty()
            && fetch.is_patient()
            && Box::pin(notes.find_cycle(fetch, shared, &blockers, pause >= YIELDING_PAUSE)).await
        {
            fetch.stop_waiting();
        }
        let Some(&first_blocker) = blockers.first().filter(|_| fetch.is_patient()) else {
            if yielding {
                fetch.l2.spent = spent;
                return Outcome::Yielded;
            }
            // A key is still open if its entry was of no use. Asking again gets its lease.
            if last_round || fetch.places(|stage| matches!(stage, Stage::Open)).is_empty() {
                return Outcome::Done;
            }
            last_round = !fetch.is_patient();
            continue;
        };
        // Two batches may each hold what the other waits for. The lower rank keeps its leases.
        if yielding || first_blocker <= own_rank || pause >= YIELDING_PAUSE {
            yielding |= yield_unblocked(fetch, yielding);
        }
        fetch.l2.spent = spent;
        let now = fetch.now();
        fetch.reader.runtime.sleep(pause.min(load::deadline_after(fetch, now).since(now))).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// False if the queue for L2 is full, and the keys are to be loaded without it.
async fn has_room(fetch: &mut Fetch, shared: &SharedCache, places: &[usize]) -> bool {
    if fetch.l2.overflow.is_none() {
        let ids: SmallVec<[_; 2]> = places.iter().map(|place| fetch.id(*place)).collect();
        let lane = Lane::for_lookup(places.len());
        fetch.l2.overflow = shared.wait_for_room(lane, &ids).await;
    }
    for place in places.iter().filter(|_| fetch.l2.overflow.is_some()) {
        fetch.wanted[*place].stage = Stage::Load(None);
        fetch.region.counters.l2_queue_overflows.bump();
    }
    fetch.l2.overflow.is_none()
}

/// L2 may still hold what this node has overwritten.
fn bypass_pending(fetch: &mut Fetch) {
    if fetch.reader.writes.pending() == 0 {
        return;
    }
    for place in fetch.places(|stage| matches!(stage, Stage::Open | Stage::Blocked(_))) {
        let own = [fetch.id(place), fetch.part(place)];
        let tags = fetch.ids_of(fetch.early_tags(place));
        if tags.into_iter().chain(own).any(|id| fetch.reader.writes.is_pending(id)) {
            fetch.wanted[place].stage = Stage::Load(None);
        }
    }
}

/// Gives up the flights and leases of the keys that are ready for the body, and with `open_too` of
/// those that could be. Tells whether there were any.
fn yield_unblocked(fetch: &mut Fetch, open_too: bool) -> bool {
    let places = fetch.places(|stage| {
        matches!(stage, Stage::Load(_)) || (open_too && matches!(stage, Stage::Open))
    });
    let mut flights = Vec::new();
    for &place in &places {
        fetch.wanted[place].stage = Stage::Open;
        flights.extend(fetch.wanted[place].flight.take());
    }
    fetch.reader.flights.end(&flights, &flights::Outcome::Abandoned);
    !places.is_empty()
}

/// For a call that has queued for so long that others have stopped waiting for its lease, or it for
/// theirs. One of them may have stored the key.
pub(super) async fn ask_again(fetch: &mut Fetch) {
    let places = fetch.places(|stage| matches!(stage, Stage::Load(Some(_))));
    let Some(shared) = fetch.reader.shared.clone().filter(|_| !places.is_empty()) else { return };
    let asked = fetch.now();
    let replies = peek(fetch, &shared, &places).await;
    validate::ask_for_listed(fetch, &shared, &replies).await;
    for (place, reply) in places.into_iter().zip(replies) {
        if let Some(entry) = reply.and_then(|reply| found::usable(fetch, place, &reply, asked)) {
            fetch.trace.answered_by(Tier::L2);
            fetch.note_use(place, || entry.provenance());
            fetch.answer_alone(place, entry.row);
        }
    }
}

/// The entries as they are, in one round trip with their generations.
pub(crate) async fn peek(
    fetch: &mut Fetch,
    shared: &Arc<SharedCache>,
    places: &[usize],
) -> Replies {
    let Request { generations, mut commands, .. } = Request::new(fetch, shared, places, None);
    for command in &mut commands {
        command.plain_lookup = Some(PlainLookup::Get);
    }
    let lane = Lane::for_lookup(places.len());
    let mut replies = fetch.l2.send(shared, &fetch.region, lane, commands).await;
    let entries = replies.split_off(generations.len());
    for (id, reply) in generations.into_iter().zip(replies).filter(|(_, reply)| reply.is_some()) {
        fetch.l2.note(id, reply.as_ref());
    }
    entries
}

/// The commands for some entries, after those for the generations that they are known to depend on.
pub(super) struct Request {
    /// The first commands are for the region's parts in these.
    pub partitions: Places,
    pub generations: SmallVec<[Id; 2]>,
    pub commands: Vec<Command>,
}

impl Request {
    pub fn new(
        fetch: &Fetch,
        shared: &SharedCache,
        places: &[usize],
        lease: Option<Token>,
    ) -> Self {
        let (make, region) = (shared.commands(), &fetch.region);
        let mut partitions: Places = places.iter().map(|place| fetch.partition(*place)).collect();
        partitions.sort_unstable();
        partitions.dedup();
        let (mut generations, mut commands) =
            (SmallVec::new(), Vec::with_capacity(partitions.len() + places.len()));
        for &partition in &partitions {
            generations.push(fetch.reader.local.partitions().nth_part(region.id, partition));
            commands.push(make.generation(region, partition));
        }
        for tag in fetch.ids_of(fetch.early_tags_of(places)) {
            generations.push(tag);
            commands.push(make.tag(tag, tag_life(fetch, Duration::ZERO)));
        }
        for &partition in partitions.iter().filter(|_| fetch.options.has_late_tags()) {
            generations.push(make.any_tag_id(partition));
            commands.push(make.any_tag(partition));
        }
        let lease_for = lease.map_or(0, |_| millis(fetch.reader.settings.lease));
        let (lease, known) = (lease.unwrap_or_default(), region.generations());
        for &place in places {
            let generation =
                known.get(&fetch.partition(place)).map_or(Token::NONE, |known| known.token);
            let unusable = fetch.wanted[place].unusable;
            commands.push(
                make.on_entry(fetch.id(place), Op::Read { lease, lease_for, generation, unusable }),
            );
        }
        Self { partitions, generations, commands }
    }
}

/// How long a tag's generation has to last, for an entry that lives for `least` or as the call expects.
pub(super) fn tag_life(fetch: &Fetch, least: Duration) -> Duration {
    let (settings, own) = (&fetch.region.settings, fetch.options.ttl_left(fetch.began));
    own.unwrap_or_default().max(settings.ttl).max(least) + settings.stale_if_error
}
