//! Running the body: in sight of its waiters, and until its deadline if the call has other answers.

use futures_util::FutureExt;
use pin_project_lite::pin_project;
use std::{
    any::Any,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use super::{
    Fetch, LeaderLiveness, LoadOutcome, MODE, Mode, fetch::Stage, l1, lookup, nesting, policy,
};
use crate::{
    local::SharedRow,
    protocol::{Moment, nanos},
    telemetry::Tier,
};

/// A load that nobody waits for may take this long, or as long as its value has left.
const LEAST_BACKGROUND_TIME: Duration = Duration::from_secs(10);

/// Runs the body. `None` if the deadline has passed, and every key is answered without it. Without a
/// fetch, the read bypasses the cache.
pub(crate) fn load<F: Future>(
    mut fetch: Option<&mut Fetch>,
    loader: F,
) -> impl Future<Output = Option<F::Output>> {
    if let Some(fetch) = &mut fetch {
        set_timer(fetch);
    }
    let mode = fetch.as_deref_mut().map_or_else(Mode::bypassing, nesting::begin_body);
    Loading { fetch, body: MODE.scope(mode, loader) }
}

/// [`load`], for a method that is not async.
pub(crate) fn blocking<R>(fetch: Option<&mut Fetch>, loader: impl FnOnce() -> R) -> R {
    MODE.sync_scope(fetch.map_or_else(Mode::bypassing, nesting::begin_body), loader)
}

pin_project! {
    struct Loading<'a, F> {
        fetch: Option<&'a mut Fetch>,
        #[pin]
        body: F,
    }
}

impl<F: Future> Future for Loading<'_, F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(fetch) = this.fetch else { return this.body.poll(context).map(Some) };
        let liveness = fetch.lead.as_ref().map(|lead| &*lead.group.liveness);
        let poll = fetch
            .trace
            .span
            .in_scope(|| pin!(LeaderLiveness::watch(liveness, this.body)).poll(context));
        let is_overdue = poll.is_pending()
            && fetch.timer.take_if(|timer| timer.poll_unpin(context).is_ready()).is_some();
        if is_overdue && gives_up(fetch) { Poll::Ready(None) } else { poll.map(Some) }
    }
}

/// After a failure, the keys are answered if they all have something to fall back on.
pub(crate) fn ended(fetch: &mut Fetch, failed: bool) {
    (fetch.load_ended, fetch.load_guard, fetch.timer) = (fetch.now(), None, None);
    nesting::end_body(&mut fetch.nesting);
    if fetch.bypasses() {
        return;
    }
    let took = fetch.load_ended.since(fetch.load_began);
    fetch.region.load_nanos.add(nanos(took));
    fetch.region.histograms.load(took);
    if failed {
        fetch.region.counters.loads_error.bump();
        if !fall_back(fetch) {
            fetch.trace.answered_by(Tier::Load);
            fetch.fail_flights();
        }
    }
}

/// Readies the call for a task of its own, and gives the time that it has there.
pub(crate) fn detach(fetch: &mut Fetch) -> Duration {
    fetch.detached = true;
    nesting::report(fetch);
    fetch.lead.iter().for_each(|lead| lead.group.liveness.park());
    deadline(fetch).since(fetch.now())
}

/// Whether any key is left for the body. A method that cannot say "no row" runs it for an absence too.
pub(crate) fn is_needed(fetch: &mut Fetch) -> bool {
    for wanted in fetch.wanted.iter_mut().filter(|_| !fetch.can_say_none) {
        if matches!(&wanted.stage, Stage::Answered(row) if !row.has_value()) {
            (wanted.stage, wanted.fallback, wanted.provenance) = (Stage::Check, None, None);
        }
    }
    !fetch.unanswered().is_empty()
}

/// For a policy that holds the body back: waits for `ready`, up to `until` or the deadline. Then it takes
/// the answers that have come meanwhile, or those that the call falls back on.
pub(crate) async fn wait<T>(
    fetch: &mut Fetch,
    until: Moment,
    ready: impl Future<Output = T>,
) -> Option<T> {
    let (now, liveness) = (fetch.now(), fetch.liveness());
    let waiting =
        fetch.reader.runtime.within(until.min(deadline_after(fetch, now)).since(now), ready);
    let outcome = LeaderLiveness::watch(liveness.as_deref(), waiting).await;
    l1::recheck(fetch);
    if outcome.is_some() && !fetch.is_patient() {
        LeaderLiveness::watch(liveness.as_deref(), lookup::ask_again(fetch)).await;
    }
    gives_up(fetch);
    outcome
}

pub(crate) fn hold_until_ended(fetch: &mut Fetch, guard: impl Any + Send + Sync) {
    fetch.load_guard = Some(Box::new(guard));
}

/// The time spent on L2 must not leave a sound database none.
fn deadline(fetch: &Fetch) -> Moment {
    let settings = &fetch.region.settings;
    match settings.load_deadline {
        _ if fetch.detached => fetch.began + LEAST_BACKGROUND_TIME.max(settings.refresh_ahead),
        Duration::ZERO => Moment::NEVER,
        span => fetch.began + span + fetch.l2.spent,
    }
}

/// When a wait has to stop for the deadline: never, if that has passed with nothing to fall back on.
pub(super) fn deadline_after(fetch: &Fetch, now: Moment) -> Moment {
    Some(deadline(fetch)).filter(|at| now < *at).unwrap_or(Moment::NEVER)
}

fn set_timer(fetch: &mut Fetch) {
    let at = deadline(fetch);
    if at != Moment::NEVER && replacements(fetch).is_some() {
        fetch.timer = Some(fetch.reader.runtime.timer(at.since(fetch.now())));
    }
}

/// Whether the deadline has passed, and the call has fallen back for that.
pub(super) fn gives_up(fetch: &mut Fetch) -> bool {
    let gives_up = deadline(fetch) <= fetch.now() && fall_back(fetch);
    fetch.region.counters.loads_overdue.add(gives_up.into());
    gives_up
}

/// What a policy would answer the key with, should its load fail now.
pub(super) fn stand_in(fetch: &Fetch, place: usize) -> Option<SharedRow> {
    fetch.policies.iter().flatten().find_map(|policy| policy.on_failure(fetch, place))
}

/// The keys that are left with an answer for each, if there are any and each has one.
fn replacements(fetch: &Fetch) -> Option<Vec<(usize, SharedRow)>> {
    let replacement = |place: usize| {
        let wanted = &fetch.wanted[place];
        let written = matches!(wanted.stage, Stage::Load(_))
            && wanted.flight.as_ref().is_some_and(|flight| !flight.claim.ticket.stands());
        // The cache has answered a key that is being checked, so any older value has been replaced.
        let older = || stand_in(fetch, place).filter(|_| !fetch.is_checking(place));
        let row = wanted.fallback.clone().or_else(older)?;
        (!written && (fetch.can_say_none || row.has_value())).then_some((place, row))
    };
    let rows: Option<Vec<_>> = fetch.unanswered().into_iter().map(replacement).collect();
    rows.filter(|rows| !rows.is_empty() && !fetch.has_uncached_key)
}

/// Answers every key that is left without its load, if it can.
fn fall_back(fetch: &mut Fetch) -> bool {
    let Some(rows) = replacements(fetch) else { return false };
    // First, so that the waiters find what the policies note when they wake.
    for (place, _) in &rows {
        policy::each(fetch, |policy, fetch| {
            policy.after_load(fetch, *place, &LoadOutcome::Replaced);
        });
    }
    for (place, row) in rows {
        fetch.wanted[place].fallback = None;
        fetch.answer_alone(place, row);
    }
    true
}
