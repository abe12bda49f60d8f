//! `stale_if_error`: an expired value stands in for a load that fails, or that has failed a moment ago.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::Turns;
use crate::{
    local::{Entry, SharedRow},
    read::{Fetch, LoadOutcome, Policy},
    telemetry::Tier,
};

tokio::task_local! {
    pub(crate) static STALE: Arc<AtomicBool>;
}

/// Runs `future`, and also tells whether a cached read in it answered with a value that had expired,
/// under [`stale_if_error`](crate::Builder::stale_if_error). Tasks that it spawns are outside it, unless
/// they [`inherit`](crate::inherit) it.
///
/// ```
/// # async fn price(id: i64) -> std::io::Result<u32> { Ok(3000) }
/// # mtc_runtime::block_on(async {
/// let (cents, stale) = mtc_runtime::detect_stale(price(7)).await;
/// # assert!(!stale) });
/// ```
pub async fn detect_stale<F: Future>(future: F) -> (F::Output, bool) {
    let flag = Arc::<AtomicBool>::default();
    let (output, stale) = (STALE.scope(Arc::clone(&flag), future).await, flag.load(Relaxed));
    if stale {
        note_stale();
    }
    (output, stale)
}

fn note_stale() {
    let _ = STALE.try_with(|stale| stale.store(true, Relaxed));
}

pub(super) struct StaleAnswers(pub Turns);

impl Policy for StaleAnswers {
    fn on_miss(&mut self, fetch: &mut Fetch, place: usize) {
        if fetch.fallback(place).is_none()
            && !fetch.is_checking(place)
            && let Some(row) = self.on_failure(fetch, place)
            && !self.0.may_load(fetch, place)
        {
            count(fetch);
            fetch.answer_alone(place, row);
        }
    }

    /// The key's expired value, unless a write of it has been heard of by now.
    fn on_failure(&self, fetch: &Fetch, place: usize) -> Option<SharedRow> {
        let now = fetch.now();
        let stands = |entry: &&Entry| {
            now < entry.expires + entry.grace
                && entry.claim.ticket.stands()
                && fetch.region.is_current(entry.stamp())
        };
        let from_l2 = fetch.expired(place).filter(stands).map(|entry| Arc::clone(&entry.row));
        fetch
            .in_l1(place, |meta, copy, ends| (Some(now) < meta.stale_until(ends)).then(copy))
            .or(from_l2)
    }

    fn after_load(&mut self, fetch: &mut Fetch, place: usize, outcome: &LoadOutcome) {
        self.0.note(fetch, place, outcome);
        if matches!(outcome, LoadOutcome::Replaced) && fetch.fallback(place).is_none() {
            count(fetch);
        }
    }
}

fn count(fetch: &mut Fetch) {
    fetch.region.counters.stale_answers.bump();
    fetch.trace.answered_by(Tier::Stale);
    fetch.keep_out_of_entries();
    note_stale();
}
