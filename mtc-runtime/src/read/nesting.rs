//! A call's place among nested reads: what it takes from the reads in its body, and what it passes on to the
//! body that it is part of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Body, Fetch, Mode, Route, Treatment, Waiter,
    body::{Gathered, Load, OwnKeys},
    fetch::Stage,
    inputs::{Inputs, MOST_DEPENDENCIES},
};
use crate::{
    local::SharedRow,
    protocol::{Dependency, Id, Moment},
};

/// Each row of a batch depends on all that the batch's body read. This bounds rows times dependencies.
const MOST_IN_BATCH: usize = 100_000;

#[derive(Default)]
pub(super) struct Nesting {
    /// The body that the call is part of, until the call has reported to it.
    parent: Option<Arc<Body>>,
    /// Whether the call bypasses the cache, and is here only to report.
    pub bypasses: bool,
    /// Whether no entry may be built from its answer.
    pub is_uncacheable: bool,
    /// A cached answer that has less time left is of no use to its parent.
    pub least_life: Duration,
    waiter: Option<Arc<Waiter>>,
    /// Its own body, while that runs.
    body: Option<Arc<Body>>,
    /// What that has read, once it has ended.
    inputs: Option<Arc<Inputs>>,
    /// For a batch: the answers that it has read for its own keys, each with all that its row would depend on.
    own_keys: BTreeMap<Id, (SharedRow, Inputs)>,
}

impl Nesting {
    pub fn new(route: Route) -> Self {
        let Route::Nested { bypasses } = route else { return Self::default() };
        let parent = Mode::current().body;
        let load = parent.as_ref().and_then(|parent| parent.load.as_ref());
        let least_life = load.map_or(Duration::ZERO, |load| load.least_life);
        Self { parent, bypasses, least_life, ..Self::default() }
    }

    pub fn is_nested(&self) -> bool {
        self.parent.is_some()
    }

    pub fn waiter(&mut self) -> &Arc<Waiter> {
        let parent = self.parent.as_ref().and_then(|parent| parent.load.as_ref());
        self.waiter.get_or_insert_with(|| Waiter::new(parent.map(|load| Arc::clone(&load.waiter))))
    }
}

/// A key that an enclosing body is loading can be neither waited for nor taken from the cache, as its entry is
/// the very one that is being replaced.
pub(super) fn must_bypass(fetch: &Fetch, key: Id) -> bool {
    let mut enclosing = fetch.nesting.parent.iter().flat_map(|parent| parent.chain());
    fetch.nesting.bypasses
        || enclosing
            .any(|body| body.loads(&fetch.reader, fetch.region.id, key) && body.is_running())
}

/// The mode for the reads in the call's body.
pub(super) fn begin_body(fetch: &mut Fetch) -> Mode {
    let (mut is_audit, mut least_life) = (fetch.verifies, fetch.nesting.least_life);
    let mut keys = smallvec::SmallVec::new();
    for wanted in fetch.wanted.iter().filter(|wanted| !matches!(wanted.stage, Stage::Answered(_))) {
        keys.push(wanted.id);
        match (&wanted.stage, &wanted.fallback) {
            (Stage::Check, Some(_)) => is_audit = true,
            // A refresh from parts that are about to end would gain no time.
            (_, Some(_)) => least_life = least_life.max(2 * fetch.region.settings.refresh_ahead),
            _ => {}
        }
    }
    keys.sort_unstable();
    if fetch.options.min_version.is_some() {
        // Only the database is sure to have that version.
        least_life = Duration::MAX;
    }
    let (reader, waiter) = (Arc::clone(&fetch.reader), Arc::clone(fetch.nesting.waiter()));
    let load = Load { reader, region: fetch.region.id, keys, waiter, least_life };
    let body = Body::new(fetch.nesting.parent.clone(), Some(load));
    let bypasses = is_audit || fetch.nesting.bypasses;
    Mode {
        treatment: if bypasses { Treatment::Bypass } else { Treatment::Ordinary },
        body: Some(Arc::clone(fetch.nesting.body.insert(body))),
    }
}

pub(super) fn end_body(nesting: &mut Nesting) {
    let Some(body) = nesting.body.take() else { return };
    let Gathered { mut inputs, own_keys: OwnKeys { all, each, is_irregular } } = body.end();
    if inputs.is_empty() && all.is_empty() {
        return;
    }
    let rows = body.load.as_ref().map_or(1, |load| load.keys.len().max(1));
    let most = MOST_DEPENDENCIES.min(MOST_IN_BATCH / rows);
    inputs.narrow(most);
    nesting.own_keys = if is_irregular { BTreeMap::new() } else { each };
    nesting.own_keys.values_mut().for_each(|(_, own)| own.merge(&inputs));
    inputs.merge(&all);
    inputs.narrow(most);
    nesting.inputs = Some(Arc::new(inputs));
}

/// What the body's `row` for a key was built from. If a batch has only handed on another read's answer for
/// the same key, the row does not depend on the batch's other keys.
pub(super) fn inputs_of(fetch: &mut Fetch, place: usize, row: &SharedRow) -> Option<Arc<Inputs>> {
    match fetch.nesting.own_keys.remove(&fetch.wanted[place].id) {
        Some((read, mut inputs)) if fetch.rows.equal(&read, row) == Some(true) => {
            inputs.narrow(MOST_DEPENDENCIES);
            Some(Arc::new(inputs))
        }
        _ => fetch.nesting.inputs.clone(),
    }
}

/// Tells the enclosing body what the call has used, however the call has ended.
pub(super) fn report(fetch: &mut Fetch) {
    end_body(&mut fetch.nesting);
    let Some(parent) = fetch.nesting.parent.take() else { return };
    let (fetch, cache) = (&*fetch, &fetch.reader.cache);
    parent.gather(|all| {
        all.inputs.is_uncacheable |= fetch.nesting.is_uncacheable || fetch.has_uncached_key;
        // The reads in its own body count once for each place that they go to.
        let mut bodies = [fetch.nesting.inputs.as_deref(); 2];
        for (place, wanted) in fetch.wanted.iter().enumerate() {
            if let Some(answer) = &wanted.provenance {
                all.inputs.add_answer(cache, fetch.region.target(wanted.id), answer);
                continue;
            }
            let is_own = parent.loads(&fetch.reader, fetch.region.id, wanted.id);
            let is_in_batch =
                is_own && parent.load.as_ref().is_some_and(|load| load.keys.len() > 1);
            if is_in_batch {
                report_to_batch(fetch, place, &mut all.own_keys);
            }
            let inputs = if is_in_batch { &mut all.own_keys.all } else { &mut all.inputs };
            // The parent's own lease and ticket cover its only key.
            add_uncached(fetch, place, inputs, is_in_batch || !is_own);
            bodies[usize::from(is_in_batch)].take().inspect(|body| inputs.merge(body));
        }
    });
}

fn report_to_batch(fetch: &Fetch, place: usize, own_keys: &mut OwnKeys) {
    let Some(unstored) = fetch.wanted[place].unstored.as_deref() else {
        own_keys.is_irregular = true;
        return;
    };
    let mut inputs = unstored.inputs.as_deref().cloned().unwrap_or_default();
    add_uncached(fetch, place, &mut inputs, false);
    let earlier = own_keys.each.insert(fetch.id(place), (Arc::clone(&unstored.row), inputs));
    own_keys.is_irregular |= earlier.is_some();
}

/// For a key whose answer is not from an entry, or that has none. A failure may say something of its row too.
fn add_uncached(fetch: &Fetch, place: usize, inputs: &mut Inputs, with_key: bool) {
    let (unstored, settings) = (fetch.wanted[place].unstored.as_deref(), &fetch.region.settings);
    let mut targets =
        unstored.map_or_else(|| fetch.early_tags(place).collect(), |it| it.tags.clone());
    let ends = if with_key {
        targets.push(fetch.region.target(fetch.id(place)));
        let until = unstored.map_or(fetch.began + settings.missing_ttl, |it| it.until);
        until.min(fetch.now() + settings.l1_ttl)
    } else {
        unstored.filter(|it| it.timed).map_or(Moment::NEVER, |it| it.until)
    };
    let mut began = fetch.began;
    // The answer may be a filter's, which is only as recent as the feed.
    if fetch.region.is_followed {
        began =
            began.min(fetch.reader.local.trust().feed_until - fetch.reader.settings.max_staleness);
    }
    inputs.add(&fetch.reader.cache, targets.into_iter().map(Dependency::unshared), began, ends);
}
