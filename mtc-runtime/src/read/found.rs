//! What a record from L2 is worth to a call.

use std::{sync::Arc, time::Duration};

use super::{
    Fetch,
    validate::{self, Outdated},
};
use crate::{
    codec::Shape,
    local::{Claim, Entry, Size, Standing},
    protocol::{Envelope, Etag, Moment, Origin, State, millis},
    store::Reply,
};

pub(super) struct FromL2 {
    /// As L1 would hold it. One that has expired ends when it was asked for.
    pub entry: Entry,
    pub expired: bool,
    /// The grace that its record has, in milliseconds.
    pub stored_grace: u64,
    pub has_deadline: bool,
}

pub(super) enum Unusable {
    /// It is no answer, or not one from since the last write of its region, or this build cannot read it.
    Void,
    Outdated(Outdated),
    /// The feed that would have invalidated it is behind.
    FeedBehind,
    /// Its build is not trusted yet. It may be compared with a load.
    Unverified(Origin, Option<Shape>),
}

pub(super) fn open(
    fetch: &Fetch,
    place: usize,
    reply: &Reply,
    asked: Moment,
) -> Result<FromL2, Unusable> {
    let record = &reply.record;
    let is_current = fetch.l2.token(fetch.part(place)) == Some(record.generation);
    let opened = (record.state.answers() && is_current).then(|| Envelope::open(&record.body));
    let (envelope, sealed) = opened.flatten().ok_or(Unusable::Void)?;
    match fetch.wanted[place].outdated.as_deref() {
        Some(&(serial, outdated)) if serial == record.serial => Err(outdated),
        _ => validate::check(fetch, &envelope.dependencies),
    }
    .map_err(Unusable::Outdated)?;
    let origin = envelope.origin;
    let (mut found, shape) =
        read(fetch, place, reply, asked, envelope, sealed).ok_or(Unusable::Void)?;
    if fetch.region.own(found.entry.stamp()).is_followed {
        if fetch.feed_until <= fetch.began {
            return Err(Unusable::FeedBehind);
        }
        let began = &mut found.entry.claim.began;
        *began = (fetch.feed_until - fetch.reader.settings.max_staleness).min(*began);
    }
    match fetch.region.origins.standing(origin, shape) {
        Standing::Trusted => Ok(found),
        Standing::Unverified => Err(Unusable::Unverified(origin, shape)),
        Standing::Refused => Err(Unusable::Void),
    }
}

/// The record's answer, if it has not expired and will do for the call's options.
pub(super) fn usable(fetch: &Fetch, place: usize, reply: &Reply, asked: Moment) -> Option<Entry> {
    let found = open(fetch, place, reply, asked).ok().filter(|found| !found.expired)?;
    fetch.accepts(&found.entry).then_some(found.entry)
}

fn read(
    fetch: &Fetch,
    place: usize,
    reply: &Reply,
    asked: Moment,
    envelope: Envelope,
    sealed: &[u8],
) -> Option<(FromL2, Option<Shape>)> {
    let (record, wanted, region) = (&reply.record, &fetch.wanted[place], &fetch.region);
    let Envelope {
        origin,
        not_after,
        timed,
        is_from_a_write,
        grace: stored_grace,
        dependencies,
        kinds,
    } = envelope;
    // Its build may have had another `Eq` for the key.
    let has_equals = wanted.equals.as_ref().is_none_or(|equals| {
        dependencies.iter().any(|dependency| dependency.target.region() == equals.region())
    });
    (has_equals && region.origins.may_share(origin)).then_some(())?;
    (!(is_from_a_write && region.is_composed())).then_some(())?;
    (!fetch.l2.may_span_a_resumption(asked)).then_some(())?;

    let mut left = record.answers_until.saturating_sub(reply.now);
    if let Some(not_after) = not_after {
        let end = not_after.saturating_add(stored_grace);
        left = left.min(end.checked_sub(fetch.reader.runtime.wall() + 1)?);
    }
    let expired = stored_grace > 0 && left <= stored_grace;
    let mut grace = millis(region.settings.grace(record.state));
    if expired {
        grace =
            grace.min(stored_grace).checked_sub(stored_grace - left).filter(|grace| *grace > 0)?;
    }
    let ends = asked + Duration::from_millis(left.saturating_sub(stored_grace));

    let (row, shape) = match record.state {
        State::Value => fetch
            .rows
            .open(&fetch.reader.codec, &wanted.key, sealed)
            .map(|(row, shape)| (row, Some(shape)))?,
        _ => (Arc::clone(&wanted.key), None),
    };
    let size = if region.l1.entries().is_some() { fetch.rows.measure_row(&row)?.bytes } else { 0 };
    let claim = wanted
        .flight
        .as_ref()
        .map_or_else(|| region.l1.claim(wanted.id, asked), |flight| flight.claim.clone());
    if dependencies.iter().any(|dependency| dependency.is_on_a_key()) {
        region.note_composed();
    }
    let dependencies = fetch.reader.local.depend(dependencies, Vec::new(), claim.since);
    let entry = Entry {
        claim: Claim { began: claim.began.min(fetch.l2.as_of()), ..claim },
        expires: ends.min(fetch.now() + region.settings.l1_ttl),
        ends,
        etag: Etag::new(record.token(), record.generation).with_body_len(record.body.len()),
        grace: Duration::from_millis(grace),
        state: record.state,
        version: record.version,
        row,
        size: Size::new(wanted.key_size, size, dependencies.as_deref()),
        dependencies,
        tag_kinds: kinds,
        timed,
    };
    Some((FromL2 { entry, expired, stored_grace, has_deadline: not_after.is_some() }, shape))
}
