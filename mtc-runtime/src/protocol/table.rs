//! The transition table. `redis/transition.lua` is its twin, function for function.

use bytes::Bytes;

use super::{Answer, Change, Mark, Marks, Op, Record, Since, State, Token, suspension};

/// How long the fence lasts that stands in for a record that cannot be read.
const UNREADABLE_FENCE_MS: u64 = 300_000;

/// The outcome of one operation.
pub(crate) struct Step {
    /// The key's record from now on.
    pub record: Record,
    /// Whether `record` has to be written back.
    pub changed: bool,
    /// Whether the caller got what it came for: the lease, or its answer or fence stored.
    pub granted: bool,
}

impl Step {
    fn granted(record: Record) -> Self {
        Self { record, changed: true, granted: true }
    }

    fn refused(record: Record) -> Self {
        Self { record, changed: true, granted: false }
    }

    fn unchanged(record: Record) -> Self {
        Self { record, changed: false, granted: false }
    }
}

pub(crate) fn step(stored: Option<Bytes>, op: &Op, now: u64) -> Step {
    let held = aged(open(stored, op, now), now);
    let is_marked = held.marks.is_some();
    let marks = held.marks.unwrap_or(Marks::new(op.token(), now));
    let mut step = match *op {
        Op::Read { lease, lease_for, generation, unusable } => {
            let current = generation == Token::NONE || generation == held.generation;
            let usable = held.state.answers() && current && held.serial != unusable;
            if usable || held.is_leased(now) {
                Step::unchanged(held)
            } else {
                Step::granted(leased(held, lease, lease_for, now))
            }
        }
        Op::Renew { lease, .. } | Op::Fill { lease, .. } if held.lease != lease => {
            Step::unchanged(held)
        }
        Op::Renew { lease, lease_for } => Step::granted(leased(held, lease, lease_for, now)),
        Op::Fill { found, ref answer, settle, .. } => fill(held, found, answer, settle, now),
        Op::Begin { keep_for, .. } if is_marked || keep_for == 0 => Step::unchanged(held),
        Op::Begin { keep_for, .. } => {
            Step::granted(Record { expires_at: held.expires_at.max(now + keep_for), ..held })
        }
        Op::Write { id, ref change, fence_for, settle } => {
            let (mut step, casts_doubt) = write(held, marks, change, fence_for, settle, now);
            let write = Mark { token: id, at: now };
            step.record.marks =
                Some(Marks { doubt: if casts_doubt { write } else { marks.doubt }, write });
            return step;
        }
        Op::Extend { serial, ttl } => {
            let until = now + ttl;
            if held.state == State::Value && held.serial == serial && held.answers_until < until {
                let expires_at = held.expires_at.max(until);
                Step::granted(Record { answers_until: until, expires_at, ..held })
            } else {
                Step::unchanged(held)
            }
        }
        Op::Generation { fresh, keep_for } => {
            if held.state != State::Generation {
                Step::granted(generation(fresh, 0, keep_for, now))
            } else if held.expires_at < now + keep_for {
                Step::granted(Record { expires_at: now + 2 * keep_for, ..held })
            } else {
                Step::unchanged(held)
            }
        }
        Op::Rotate { fresh, keep_for, settle } => {
            Step::granted(generation(fresh, now + settle, keep_for, now))
        }
        Op::Suspend { fresh, keep_for, settle } => {
            let rotated = generation(fresh, now + settle, keep_for, now);
            Step::granted(suspension::begin(&held, rotated, now))
        }
        Op::Resume { holder } => {
            suspension::end(&held, holder, now).map_or_else(|| Step::unchanged(held), Step::granted)
        }
        Op::Ping { .. } | Op::Announce | Op::Intents(_) => Step::unchanged(held),
    };
    if step.changed && step.record.state != State::Generation {
        step.record.marks = Some(marks);
    }
    step
}

/// What cannot be read may be a newer build's record of a write, so it counts as a fence.
fn open(stored: Option<Bytes>, op: &Op, now: u64) -> Record {
    let Some(stored) = stored else { return Record::default() };
    let wants_generation = matches!(
        op,
        Op::Generation { .. } | Op::Rotate { .. } | Op::Suspend { .. } | Op::Resume { .. }
    );
    Record::decode(stored)
        .filter(|record| (record.state == State::Generation) == wants_generation)
        .unwrap_or_else(|| fence(None, 0, now + UNREADABLE_FENCE_MS))
}

/// Applies everything that the passing of time does to a record.
fn aged(held: Record, now: u64) -> Record {
    let (lease, lease_until) = if held.lease_stands_until() > now {
        (held.lease, held.lease_until)
    } else {
        (Token::NONE, 0)
    };
    let marks = held.marks.filter(|_| held.kept_until() > now);
    let record = if held.expires_at <= now {
        Record::default()
    } else if held.state == State::Fence || (held.state.answers() && held.answers_until <= now) {
        fence(live_floor(&held, now), held.settles_at, held.expires_at)
    } else {
        held
    };
    Record { lease_until, lease, marks, ..record }
}

fn live_floor(held: &Record, now: u64) -> Option<i64> {
    held.floor().filter(|_| held.settles_at > now)
}

/// A lease stands only on a key that gave its holder no answer, and no write has come since.
/// So whatever the key holds, unless that is no more than an absence, counts as a fence here.
fn fill(held: Record, found: bool, answer: &Answer, settle: u64, now: u64) -> Step {
    let floor = live_floor(&held, now);
    if found {
        let lagging = answer.version.is_some() && answer.version < floor;
        return if lagging {
            Step::refused(leased(held, Token::NONE, 0, now))
        } else {
            Step::granted(answered(State::Value, answer, settle, now))
        };
    }
    let mut record = answered(State::Missing, answer, 0, now);
    record.version = None;
    if !matches!(held.state, State::Absent | State::Missing) {
        record.state = State::Tombstone;
        record.expires_at = record.expires_at.max(held.expires_at);
        if let Some(floor) = floor {
            record.version = Some(floor.saturating_sub(1));
            record.settles_at = held.settles_at;
            // A lagging replica finds no row either, so ask again once it has caught up.
            record.answers_until = record.answers_until.min(held.settles_at);
        }
    }
    Step::granted(record)
}

/// Also tells whether the write casts doubt on the others that are under way.
///
/// Every other write of the key is either behind the marks that this one saw at its beginning, or moves them,
/// or has yet to arrive and will then find them moved by this one. So a write that finds the marks unmoved
/// may store its answer. Otherwise versions have to decide, and they cannot once the key was doubted.
fn write(
    held: Record,
    marks: Marks,
    change: &Change,
    fence_for: u64,
    settle: u64,
    now: u64,
) -> (Step, bool) {
    let held = leased(held, Token::NONE, 0, now);
    let comparable = held.state == State::Value && held.version.is_some();
    // A time may be a guess, so it is not trusted to overrule what another write has left.
    let may_replace = |since: &Since| {
        matches!(since, Since::Marks { .. }) || comparable || held.state == State::Missing
    };
    let mut casts_doubt = true;
    match change {
        Change::Put(new, since) if new.version.is_some() => {
            let (doubted, written) = marks.events(*since, now);
            let is_lower = comparable && new.version < held.version;
            if (is_lower && written)
                || (comparable && new.version == held.version && new.body == held.body)
            {
                return (Step::refused(held), false);
            }
            let is_above = held.floor().is_some() && new.version > held.floor();
            if !doubted && may_replace(since) && (is_above || !(written || comparable)) {
                return (Step::granted(answered(State::Value, new, settle, now)), false);
            }
            // Its floor keeps older updates out, so the next may be stored and a busy key recovers. That
            // holds only if no higher version has been forgotten, and the row has not begun again.
            casts_doubt = held.floor().is_none() || is_lower;
        }
        Change::Delete(new, since) if new.version.is_some() => {
            let (_, written) = marks.events(*since, now);
            if !written && may_replace(since) && new.version >= held.version {
                return (Step::granted(answered(State::Tombstone, new, settle, now)), true);
            }
        }
        _ => {}
    }
    let floor = held.floor().max(change.floor());
    let rose = held.state != State::Fence || floor > held.version;
    let settles_at = if rose { now + settle } else { held.settles_at };
    let record = fence(floor, settles_at, now + fence_for.max(settle));
    let granted = matches!(change, Change::Invalidate { .. });
    (Step { record, changed: true, granted }, casts_doubt)
}

fn leased(held: Record, lease: Token, lease_for: u64, now: u64) -> Record {
    let (lease, lease_until) =
        if lease_for == 0 { (Token::NONE, 0) } else { (lease, now + lease_for) };
    Record { lease_until, lease, ..held }
}

/// An answer with a short TTL stays on as a fence, to refuse an older write that is on its way.
fn answered(state: State, answer: &Answer, settle: u64, now: u64) -> Record {
    Record {
        state,
        version: answer.version,
        answers_until: now + answer.ttl,
        settles_at: now + settle,
        expires_at: now + answer.ttl.max(settle),
        serial: answer.serial,
        generation: answer.generation,
        body: answer.body.clone(),
        ..Record::default()
    }
}

pub(super) fn fence(floor: Option<i64>, settles_at: u64, expires_at: u64) -> Record {
    Record { state: State::Fence, version: floor, settles_at, expires_at, ..Record::default() }
}

fn generation(generation: Token, settles_at: u64, keep_for: u64, now: u64) -> Record {
    let expires_at = now + 2 * keep_for;
    Record {
        state: State::Generation,
        answers_until: now,
        settles_at,
        expires_at,
        generation,
        ..Record::default()
    }
}

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;
