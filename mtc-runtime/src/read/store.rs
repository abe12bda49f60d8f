//! What becomes of the answers that a read's body found.

use bytes::Bytes;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    Fetch, LeaderLiveness, LoadOutcome, Options, Places,
    fetch::Stage,
    found,
    inputs::{Inputs, is_covered},
    load,
    lookup::tag_life,
    nesting, policy,
    round::MOST_KEYS,
    validate,
};
use crate::{
    codec::{Measure, Sealed, Unstorable},
    local::{Entry, SharedRow, Size},
    protocol::{Answer, Dependency, Envelope, Etag, Id, Moment, Op, State, Target, Token, millis},
    shared::{Lane, SharedCache},
    store::{Command, Reply},
    telemetry::Tier,
};

/// A larger batch is stored in parts, so that few leases are renewed which have ended already.
const MOST_BYTES: usize = 8 << 20;

/// One key's answer from the body.
pub(crate) struct Loaded {
    pub row: SharedRow,
    pub version: Option<i64>,
    pub measure: Measure,
    /// The call's options, with those that depend on the value.
    pub options: Options,
}

/// Such an answer, until it is stored.
pub(super) struct Unstored {
    pub row: SharedRow,
    version: Option<i64>,
    pub until: Moment,
    /// Whether the attribute gives it a `ttl`.
    pub timed: bool,
    /// Its own, sorted.
    pub tags: Vec<Target>,
    pub inputs: Option<Arc<Inputs>>,
    bytes: usize,
    fate: Fate,
}

impl Unstored {
    fn state(&self) -> State {
        if self.row.has_value() { State::Value } else { State::Missing }
    }
}

#[derive(Clone)]
enum Fate {
    /// For L2, as these bytes, if there is a lease.
    Send(Bytes),
    /// L2 has no say, so the claim alone decides about L1.
    Keep,
    /// For the key's waiters, but for neither tier.
    Share,
    /// For this call alone.
    Withhold,
    /// Older than the caller knows the row to be, and so from a replica that is behind.
    Behind,
}

/// Takes what the body found for a key, and decides where it goes.
pub(crate) fn loaded(fetch: &mut Fetch, place: usize, loaded: Loaded) {
    let Loaded { row, version, measure, mut options } = loaded;
    options.start_ttl(fetch.load_ended);
    let is_stored = matches!(fetch.wanted[place].stage, Stage::Load(_));
    policy::each(fetch, |policy, fetch| {
        policy.after_load(fetch, place, &LoadOutcome::Loaded { row: &row, version });
    });
    let reloaded = is_stored && fetch.wanted[place].fallback.take().is_some();
    if fetch.answer(place).is_none() {
        fetch.trace.answered_by(Tier::Load);
    }
    let inputs = nesting::inputs_of(fetch, place, &row);
    let (region, now, found) = (&fetch.region, fetch.now(), row.has_value());
    let ttl = options.ttl_left(now).unwrap_or(region.settings.ttl);
    let ttl = if found {
        fetch.reader.runtime.random().jittered(ttl, region.settings.ttl_jitter)
    } else {
        ttl.min(region.settings.missing_ttl)
    };
    let tags = fetch.reader.local.tags(region, fetch.early_tags(place), &options.tags);
    let until = inputs.iter().map(|it| it.ends(&fetch.reader.cache)).fold(now + ttl, Moment::min);
    let is_unwanted = !(options.when || fetch.nesting.bypasses)
        // It may have ended long before, and so before a waiter came.
        || (found && ttl.is_zero())
        || tags.is_none()
        || !(found || options.stores_absence());
    let is_uncacheable = inputs.as_ref().is_some_and(|inputs| inputs.is_uncacheable);
    let tags = tags.unwrap_or_default();
    let fate = if version.is_some() && is_stored && !options.reaches(version) {
        Fate::Behind
    } else if !is_stored || is_unwanted || is_uncacheable {
        Fate::Withhold
    } else if until <= now {
        Fate::Share
    } else if inputs.as_ref().is_some_and(|inputs| !note_inputs(fetch, inputs, &tags)) {
        Fate::Keep
    } else {
        seal(fetch, place, &row, measure).map_or(Fate::Keep, Fate::Send)
    };
    if !matches!(fetch.wanted[place].stage, Stage::Bypass) {
        if found { &region.counters.loads_value } else { &region.counters.loads_none }.bump();
    }
    // An answer from stale parts says nothing of the value that it was to replace.
    if is_stored && !is_uncacheable {
        supersede(fetch, place, &fate, reloaded);
    }
    if fetch.answer(place).is_none()
        && (is_unwanted || is_uncacheable || matches!(fate, Fate::Behind))
    {
        fetch.keep_out_of_entries();
    }
    let (timed, bytes) = (options.ttl_left(now).is_some(), measure.bytes);
    fetch.wanted[place].unstored =
        Some(Box::new(Unstored { row, version, until, timed, tags, inputs, bytes, fate }));
}

/// Counts an answer that is built from other reads, and tells whether it can go to L2.
fn note_inputs(fetch: &Fetch, inputs: &Inputs, tags: &[Target]) -> bool {
    let (region, can_be_shared) = (&fetch.region, inputs.can_be_shared(&fetch.reader.cache, tags));
    if inputs.all().any(Dependency::is_on_a_key) {
        region.note_composed();
    }
    if !can_be_shared && fetch.reader.shared.is_some() && fetch.rows.is_shared() {
        region.counters.unshared_loads.bump();
    }
    let is_coarse = inputs.all().any(|it| it.target == it.target.whole());
    if is_coarse && region.counters.dependency_overflows.add(1) == 0 {
        tracing::warn!(
            region = region.name,
            "an entry is built from too many cached reads, so it stays out of Redis and any write \
             of their region invalidates it; read them with one query, and give the entry a tag"
        );
    }
    can_be_shared
}

/// The body found a value that is too deeply nested to clone. It stays with the caller, and the key unanswered.
pub(crate) fn too_deep(fetch: &mut Fetch, place: usize) {
    fetch.keep_out_of_entries();
    fetch.region.count_unstorable(Unstorable::TooDeep);
    fetch.region.counters.loads_value.bump();
    fetch.trace.answered_by(Tier::Load);
    supersede(fetch, place, &Fate::Withhold, fetch.fallback(place).is_some());
}

/// The answer's bytes for L2, if it can go there. They show whether another build agrees with this one.
fn seal(fetch: &Fetch, place: usize, row: &SharedRow, measure: Measure) -> Option<Bytes> {
    let (region, mut sealed) = (&fetch.region, None);
    if row.has_value() && fetch.reader.shared.is_some() && fetch.rows.is_shared() {
        let most = region.settings.max_value_size;
        sealed =
            Some(region.count_sealed(fetch.rows.seal(&fetch.reader.codec, row, measure, most))?);
    }
    if let Some(&(origin, stored)) = fetch.wanted[place].unverified.as_deref() {
        region.origins.compare(origin, stored, sealed.as_ref().map(|sealed| sealed.shape));
    }
    Some(sealed.unwrap_or(Sealed::EMPTY).bytes)
}

/// A load that stores nothing still shows that the value which it was to replace is out of date.
fn supersede(fetch: &Fetch, place: usize, fate: &Fate, reloaded: bool) {
    let leaves_it = match fate {
        Fate::Send(_) | Fate::Behind => false,
        // It replaces what L1 has.
        Fate::Keep => fetch.wanted[place].unusable != Token::NONE,
        Fate::Share | Fate::Withhold => true,
    };
    if leaves_it && (reloaded || load::stand_in(fetch, place).is_some()) {
        fetch.reader.writes.invalidate([(Arc::clone(&fetch.region), fetch.id(place))]);
    }
}

/// Leaves every key that was loaded answered, and ends the flights.
pub(crate) async fn store(fetch: &mut Fetch) {
    let shared = fetch.reader.shared.clone().filter(|_| fetch.rows.is_shared());
    if let (Some(shared), Some(liveness)) = (&shared, fetch.liveness()) {
        LeaderLiveness::watch(Some(&liveness), send_fills(fetch, shared)).await;
        fetch.region.counters.l2_stores_failed.add(sendable(fetch).count() as u64);
    }
    for wanted in fetch.wanted.iter_mut().filter(|wanted| matches!(wanted.stage, Stage::Bypass)) {
        if let Some(unstored) = &wanted.unstored {
            wanted.stage = Stage::Answered(Arc::clone(&unstored.row));
        }
    }
    for place in fetch.places(|stage| matches!(stage, Stage::Load(_))) {
        let Some(fate) = fetch.wanted[place].unstored.as_ref().map(|it| it.fate.clone()) else {
            continue;
        };
        // L2 has had no chance to refuse a row from a lagging replica.
        let limit = match (&fate, &fetch.wanted[place].stage) {
            _ if shared.is_none() => Some(Moment::NEVER),
            (Fate::Keep, Stage::Load(Some(_))) => floor_limit(fetch, place),
            (Fate::Keep | Fate::Send(_), _) => Some(fetch.now() + fetch.reader.settings.settle),
            _ => Some(Moment::NEVER),
        };
        let Some(entry) = limit.and_then(|limit| own(fetch, place, limit)) else {
            rejected(fetch, place, None);
            continue;
        };
        match fate {
            Fate::Send(_) | Fate::Keep => fetch.keep(place, entry),
            Fate::Share => fetch.share(place, entry),
            Fate::Withhold => fetch.wanted[place].stage = Stage::Answered(entry.row),
            Fate::Behind => {
                let skipped = fetch.wanted[place].skipped.take().map(|skipped| *skipped);
                fetch.wanted[place].stage = Stage::Answered(newer(entry, skipped).row);
            }
        }
    }
    fetch.fail_flights();
}

/// A load's `own` answer, unless the `other` has the later version.
fn newer(own: Entry, other: Option<Entry>) -> Entry {
    let is_later = |other: &Entry| match other.state {
        State::Tombstone => other.version >= own.version,
        _ => other.version > own.version,
    };
    other.filter(|other| own.version.is_some() && is_later(other)).unwrap_or(own)
}

/// The body's answer for a key, as L1 would hold it until `limit` at the latest, if L2 does not have it.
fn own(fetch: &Fetch, place: usize, limit: Moment) -> Option<Entry> {
    let (wanted, settings, cache) =
        (&fetch.wanted[place], &fetch.region.settings, &fetch.reader.cache);
    let (unstored, mut claim) =
        (wanted.unstored.as_deref()?, wanted.flight.as_ref()?.claim.clone());
    let mut expires = limit.min(unstored.until).min(fetch.now() + settings.l1_ttl);
    let mut foreign = Vec::new();
    if let Some(inputs) = &unstored.inputs {
        claim.began = claim.began.min(inputs.began(cache));
        match inputs.register_foreign(cache, claim.since) {
            Some(registered) => foreign = registered,
            None => expires = Moment::default(),
        }
    }
    let dependencies =
        fetch.reader.local.depend(dependencies(fetch, unstored), foreign, claim.since);
    Some(Entry {
        claim,
        expires,
        ends: expires,
        etag: Etag::NONE,
        grace: settings.grace(unstored.state()),
        state: unstored.state(),
        version: unstored.version,
        row: Arc::clone(&unstored.row),
        timed: unstored.timed,
        size: Size::new(wanted.key_size, unstored.bytes, dependencies.as_deref()),
        tag_kinds: fetch.options.tag_kinds(unstored.row.has_value()),
        dependencies,
    })
}

/// Those in the call's own cache, sorted.
fn dependencies(fetch: &Fetch, Unstored { tags, inputs, .. }: &Unstored) -> Vec<Dependency> {
    let own = tags
        .iter()
        .map(|&target| Dependency { target, etag: fetch.etag(target).unwrap_or_default() });
    let inherited = inputs.iter().flat_map(|inputs| inputs.in_cache(&fetch.reader.cache));
    let mut all: Vec<_> = inherited.filter(|it| !is_covered(*it, tags)).chain(own).collect();
    all.sort_unstable();
    all.dedup();
    all
}

fn sendable(fetch: &Fetch) -> impl Iterator<Item = (usize, &Unstored)> {
    fetch.wanted.iter().enumerate().filter_map(|(place, wanted)| {
        match (&wanted.stage, wanted.unstored.as_deref()) {
            (Stage::Load(Some(_)), Some(unstored @ Unstored { fate: Fate::Send(_), .. })) => {
                Some((place, unstored))
            }
            _ => None,
        }
    })
}

/// One round trip, and one before it if the values have tags that the call did not know of.
async fn send_fills(fetch: &mut Fetch, shared: &Arc<SharedCache>) {
    let out_of_reach = ask_for_late_tags(fetch, shared).await;
    let is_in_reach = |(_, unstored): &(usize, &Unstored)| {
        out_of_reach.is_empty()
            || fetch
                .ids_of(unstored.tags.iter().copied())
                .iter()
                .all(|id| out_of_reach.binary_search(id).is_err())
    };
    let all: Places = sendable(fetch).filter(is_in_reach).map(|(place, _)| place).collect();
    let mut all = all.into_iter().peekable();
    while all.peek().is_some() {
        let (mut places, mut commands, mut bytes) = (Places::new(), Vec::new(), 0);
        while let Some(place) = all.next_if(|_| places.len() < MOST_KEYS && bytes < MOST_BYTES) {
            let Some(command) = fill(fetch, shared, place) else {
                rejected(fetch, place, None);
                continue;
            };
            bytes += command.op.body_len();
            places.push(place);
            commands.push(command);
        }
        send_part(fetch, shared, places, commands).await;
    }
}

async fn send_part(
    fetch: &mut Fetch,
    shared: &Arc<SharedCache>,
    places: Places,
    commands: Vec<Command>,
) {
    let asked = fetch.now();
    let lengths: Places = commands.iter().map(|command| command.op.body_len()).collect();
    let replies = fetch.l2.send(shared, &fetch.region, Lane::Stores, commands).await;
    for ((place, reply), length) in places.into_iter().zip(replies).zip(lengths) {
        let (Some(reply), Some(flight)) = (reply, &fetch.wanted[place].flight) else { continue };
        // Stored or refused, the lease has ended.
        flight.lease.lock().take();
        let limit =
            asked + Duration::from_millis(reply.record.answers_until.saturating_sub(reply.now));
        if let Some(entry) = reply.granted.then(|| own(fetch, place, limit)).flatten() {
            fetch.region.counters.l2_stores_accepted.bump();
            let ends =
                fetch.wanted[place].unstored.iter().map(|it| it.until).fold(limit, Moment::min);
            let etag =
                Etag::new(reply.record.token(), reply.record.generation).with_body_len(length);
            fetch.keep(place, Entry { ends, etag, ..entry });
        } else {
            let instead = found::usable(fetch, place, &reply, asked);
            rejected(fetch, place, instead);
        }
    }
}

/// A rejected load fills no L1, and nothing that is built from it is stored. It answers with what L2 has `instead` only if that is newer by its
/// version: L2 may by now be a replica that has gone back in time.
fn rejected(fetch: &mut Fetch, place: usize, instead: Option<Entry>) {
    fetch.region.counters.l2_stores_rejected.bump();
    fetch.region.count_fill(false);
    if let Some(own) = own(fetch, place, Moment::NEVER) {
        fetch.share(place, newer(Entry { ends: fetch.now(), ..own }, instead));
    }
}

/// A generation that is asked for after the body counts only if it is from before the body: it
/// is older than the call, or else no tag of its partition has been written meanwhile. Gives the
/// tags that L2 did not answer for, in order.
async fn ask_for_late_tags(fetch: &mut Fetch, shared: &Arc<SharedCache>) -> Vec<Id> {
    let mut tags = fetch.ids_of(sendable(fetch).flat_map(|(_, unstored)| &unstored.tags).copied());
    tags.retain(|tag| validate::is_unknown(fetch, *tag));
    if tags.is_empty() {
        return tags;
    }
    let (make, partitions) = (shared.commands(), fetch.reader.local.partitions());
    let longest = sendable(fetch).map(|(_, unstored)| unstored.until.since(fetch.began)).max();
    let life = tag_life(fetch, longest.unwrap_or_default());
    let touched: BTreeSet<_> = tags.iter().map(|tag| partitions.of(*tag)).collect();
    let commands = tags
        .iter()
        .map(|tag| make.tag(*tag, life))
        .chain(touched.iter().map(|at| make.any_tag(*at)));
    let mut replies = fetch.l2.send(shared, &fetch.region, Lane::Stores, commands.collect()).await;
    // Both clocks are cut to whole milliseconds.
    let elapsed = millis(fetch.now().since(fetch.load_began)) + 2;
    let any_tag: BTreeMap<_, _> = touched.into_iter().zip(replies.split_off(tags.len())).collect();
    let mut out_of_reach = Vec::new();
    for (tag, reply) in tags.into_iter().zip(replies) {
        let partition = partitions.of(tag);
        let (Some(reply), Some(Some(any))) = (reply, any_tag.get(&partition)) else {
            out_of_reach.push(tag);
            continue;
        };
        // A step of the server's clock fools one of these tests, depending on its direction.
        let began = shared.router().time_before(partition, fetch.load_began);
        let older = |Reply { now, record, .. }: &Reply| {
            now.saturating_sub(record.answers_until) > elapsed && Some(record.answers_until) < began
        };
        let unchanged = fetch.l2.token(make.any_tag_id(partition)) == Some(any.record.generation);
        if unchanged || older(any) || older(&reply) {
            fetch.l2.note(tag, Some(&reply));
        }
    }
    out_of_reach
}

/// Until when the floor that L2 had lets the body's answer stand. `None` if the answer is below it.
fn floor_limit(fetch: &Fetch, place: usize) -> Option<Moment> {
    let unstored = fetch.wanted[place].unstored.as_deref()?;
    match fetch.wanted[place].floor {
        Some((floor, _)) if unstored.version.is_some_and(|version| version < floor) => None,
        Some((_, lapses)) if !unstored.row.has_value() => Some(lapses),
        _ => Some(Moment::NEVER),
    }
}

/// `None` if one of the answer's tags may have been written while the body ran, or it is below the floor.
fn fill(fetch: &Fetch, shared: &SharedCache, place: usize) -> Option<Command> {
    let unstored = fetch.wanted[place].unstored.as_deref()?;
    let (Stage::Load(Some(lease)), Fate::Send(sealed)) =
        (&fetch.wanted[place].stage, &unstored.fate)
    else {
        return None;
    };
    let dependencies = dependencies(fetch, unstored);
    dependencies.iter().all(|dependency| dependency.etag != Etag::NONE).then_some(())?;
    let inherits_end =
        unstored.inputs.as_ref().is_some_and(|it| it.ends(&fetch.reader.cache) != Moment::NEVER);
    let (found, until) = (unstored.row.has_value(), unstored.until.min(floor_limit(fetch, place)?));
    let ttl = millis(until.since(fetch.now()));
    let envelope = Envelope {
        origin: fetch.region.origins.own,
        not_after: (unstored.timed || inherits_end).then(|| fetch.reader.runtime.wall() + ttl),
        timed: unstored.timed,
        is_from_a_write: false,
        grace: millis(fetch.region.settings.grace(unstored.state())),
        dependencies,
        kinds: fetch.options.tag_kinds(found),
    };
    let answer = Answer {
        version: unstored.version,
        ttl: ttl + envelope.grace,
        serial: *lease,
        generation: fetch.l2.token(fetch.part(place))?,
        body: envelope.around(sealed),
    };
    let settle = millis(fetch.reader.settings.settle);
    Some(
        shared
            .commands()
            .on_entry(fetch.id(place), Op::Fill { lease: *lease, found, answer, settle }),
    )
}
