//! What L1 has for a read: the hit path, and the closer looks that a fetch takes.

use super::{
    Fetch, Hit, MODE, Mode, Next, Options, Reader, Source, Treatment,
    fetch::{Stage, Wanted},
    policy,
};
use crate::{
    key::AsKey,
    local::{CopyRow, EntryMeta, EntryStore, RegionState, Row},
    protocol::{Moment, Trust},
    telemetry::{Tier, Trace},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Bypass,
    /// L1 first.
    Ordinary,
    /// Every answer is to be checked against the body.
    Verify,
    /// It is part of a body that has to learn what it uses, so even a hit or a bypass takes a fetch.
    Nested {
        bypasses: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Found {
    Hit,
    /// A hit that is to be checked against the body, and so has not been taken.
    Sampled,
    Miss,
}

#[inline]
pub(crate) fn route(region: &RegionState, cached: bool) -> Route {
    if cached && MODE.try_with(|_| ()).is_err() { Route::Ordinary } else { detour(region, cached) }
}

#[cold]
fn detour(region: &RegionState, cached: bool) -> Route {
    let Mode { treatment, body } = Mode::current();
    let bypasses = !cached || treatment == Treatment::Bypass;
    if bypasses {
        region.counters.bypassed.bump();
    }
    match treatment {
        _ if body.is_some() => Route::Nested { bypasses },
        _ if bypasses => Route::Bypass,
        Treatment::Verify => Route::Verify,
        _ => Route::Ordinary,
    }
}

/// On a hit, lends `take` the key's value, or the news that it has none. A key that is not read `alone` is
/// sampled and traced with its batch.
#[inline]
pub(crate) fn from_l1<K: 'static, V: 'static, Via>(
    reader: &Reader,
    region: &RegionState,
    key: &(impl AsKey<K, Via> + ?Sized),
    options: &Options,
    alone: bool,
    take: impl FnOnce(Option<&V>),
) -> Found {
    let Some(entries) = region.l1.entries() else { return Found::Miss };
    let (slot, trust) = (region.l1.slot(key), reader.local.trust());
    let look = |meta: &EntryMeta, row: &Row<K, V>| {
        let until = usable_until(region, meta, options, &trust)?;
        if !(key.is_key(&row.key) && reader.runtime.is_before(meta.hits_until().min(until))) {
            return None;
        }
        let found =
            if meta.is_watched() { look_closer(reader, region, meta, alone) } else { Found::Hit };
        if found == Found::Hit {
            take(row.value.as_ref());
        }
        Some(found)
    };
    let found = entries.peek(slot, look).unwrap_or(Found::Miss);
    count_read(region, entries, slot, found != Found::Miss);
    found
}

#[inline(always)]
#[expect(clippy::inline_always, reason = "the call is a measurable part of a hit")]
fn count_read(region: &RegionState, entries: &EntryStore, slot: u64, is_hit: bool) {
    entries.note_read(slot, is_hit);
    if is_hit {
        region.l1_hits.bump();
    } else {
        region.counters.l1_misses.bump();
    }
}

/// Until when the node vouches for the entry. `None` if it is void, or will not do for the read.
#[inline(always)]
#[expect(clippy::inline_always, reason = "the call is a measurable part of a hit")]
pub(super) fn usable_until(
    region: &RegionState,
    meta: &EntryMeta,
    options: &Options,
    trust: &Trust,
) -> Option<Moment> {
    options.accepts(meta.traits(), meta.version(), || meta.tag_kinds()).then_some(())?;
    region.valid_until(meta.stamp(), trust)
}

#[inline(never)]
fn look_closer(reader: &Reader, region: &RegionState, meta: &EntryMeta, alone: bool) -> Found {
    if !region.l1.keep_from_idling(meta, || reader.runtime.now()) {
        return Found::Miss;
    }
    if region.settings.track_hot_keys {
        meta.count_hit();
    }
    if alone && reader.samples(region) {
        return Found::Sampled;
    }
    if alone && region.settings.trace_hits {
        Trace::default().begin(region.name).answered_by(Tier::L1);
    }
    Found::Hit
}

impl Fetch {
    /// Lends the key's entry, with when it ends for this node, if no write has voided it.
    pub fn in_l1<T>(
        &self,
        place: usize,
        mut visit: impl FnMut(&EntryMeta, CopyRow, Moment) -> Option<T>,
    ) -> Option<T> {
        let (wanted, trust) = (&self.wanted[place], self.reader.local.trust());
        self.region.l1.entries()?.lend(wanted.slot, &*wanted.key, |meta, copy| {
            let until = usable_until(&self.region, meta, &self.options, &trust)?;
            (meta.ends >= self.least_end()).then_some(())?;
            visit(meta, copy, meta.expires().min(until))
        })
    }

    /// [`in_l1`](Self::in_l1), for an entry that has not ended. `visit` gets the time.
    fn alive_in_l1<T>(
        &self,
        place: usize,
        mut visit: impl FnMut(&EntryMeta, CopyRow, Moment) -> T,
    ) -> Option<T> {
        self.in_l1(place, |meta, copy, ends| {
            let now = self.now();
            (now < ends && self.region.l1.keep_from_idling(meta, || now))
                .then(|| visit(meta, copy, now))
        })
    }
}

/// A nested read takes its hits here. For any other, an entry that the hit path has passed over may be one
/// that a policy has a use for.
pub(super) fn offer_hits(fetch: &mut Fetch) {
    let is_nested = fetch.nesting.is_nested();
    if fetch.policies.is_empty() && !is_nested {
        return;
    }
    let mut policies = std::mem::take(&mut fetch.policies);
    for place in fetch.places(|stage| matches!(stage, Stage::Open)) {
        let found = fetch.alive_in_l1(place, |meta, copy, now| {
            if is_nested && fetch.region.settings.track_hot_keys {
                meta.count_hit();
            }
            let hit = Hit {
                version: meta.version(),
                stamp: meta.stamp(),
                dependencies: meta.dependencies(),
                source: Source::L1 { meta, now },
            };
            (copy(), meta.provenance(), policy::on_hit(&mut policies, fetch, place, &hit))
        });
        if let Some(entries) = fetch.region.l1.entries().filter(|_| is_nested) {
            count_read(&fetch.region, entries, fetch.wanted[place].slot, found.is_some());
        }
        let Some((row, provenance, next)) = found else { continue };
        fetch.note_use(place, || provenance);
        fetch.trace.answered_by(Tier::L1);
        let wanted = &mut fetch.wanted[place];
        match next {
            Next::Serve => wanted.stage = Stage::Answered(row),
            Next::Reload => wanted.fallback = Some(row),
            Next::Check => (wanted.fallback, wanted.stage) = (Some(row), Stage::Check),
        }
    }
    fetch.policies = policies;
}

/// A flight may have ended since this call's look at L1.
///
/// The entry may be one that a write is just removing, which has not revoked this call's newer
/// ticket. So it is not for those who join later, and they look for themselves.
pub(super) fn recheck(fetch: &mut Fetch) {
    for place in fetch.places(|stage| matches!(stage, Stage::Open | Stage::Load(_))) {
        if fetch.fallback(place).is_none()
            && let Some((row, provenance)) =
                fetch.alive_in_l1(place, |meta, copy, _| (copy(), meta.provenance()))
        {
            fetch.note_use(place, || provenance);
            fetch.count_shared();
            fetch.answer_alone(place, row);
        }
    }
}

/// Has the span say which dependency has voided an entry in L1.
pub(super) fn trace_causes(fetch: &Fetch) {
    let Some(entries) = fetch.region.l1.entries().filter(|_| !fetch.trace.span.is_disabled())
    else {
        return;
    };
    let cause = |wanted: &Wanted| {
        entries.lend(wanted.slot, &*wanted.key, |meta, _| meta.dependencies()?.cause())
    };
    if let Some(cause) = fetch.wanted.iter().find_map(cause) {
        fetch.trace_cause(cause);
    }
}
