//! A value that is fetched again and again in the background, so that no connection waits for it twice.

use futures_util::future::BoxFuture;
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use crate::runtime::Watch;

const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

type Fetch<T> = Box<dyn Fn() -> BoxFuture<'static, Result<T, String>> + Send + Sync>;

pub(crate) struct Refreshed<T> {
    /// For errors.
    what: &'static str,
    fetch: Fetch<T>,
    every: Duration,
    state: Watch<State<T>>,
    /// That of the first call, which is the cache's own. A caller's may be blocked.
    runtime: OnceLock<Handle>,
}

struct State<T> {
    /// A failure does not replace a value.
    latest: Option<Result<T, String>>,
    is_fetching: bool,
    /// Whether the last fetch failed.
    is_failing: bool,
    /// When the last fetch ended, and how long its outcome stands.
    fetched: Option<(Instant, Duration)>,
}

/// Ends a fetch, also one that panics or loses its runtime.
struct Fetching<T>(Arc<Refreshed<T>>);

impl<T> Drop for Fetching<T> {
    fn drop(&mut self) {
        self.0.state.modify(|state| state.is_fetching = false);
    }
}

impl<T: Clone + Send + Sync + 'static> Refreshed<T> {
    pub fn new(what: &'static str, every: Duration, fetch: Fetch<T>) -> Arc<Self> {
        let state = Watch::new(State {
            latest: None,
            is_fetching: false,
            is_failing: false,
            fetched: None,
        });
        Arc::new(Self { what, fetch, every, state, runtime: OnceLock::new() })
    }

    /// Starts a fetch if one is due, and waits for it only while there is no value. The fetch goes on if this
    /// is dropped.
    pub async fn get(self: &Arc<Self>) -> Result<T, String> {
        let is_due = self.state.modify(|state| {
            let is_fresh = state.fetched.is_some_and(|(at, stands)| at.elapsed() < stands);
            !is_fresh && !std::mem::replace(&mut state.is_fetching, true)
        });
        if is_due {
            self.runtime.get_or_init(Handle::current).spawn(Fetching(Arc::clone(self)).run());
        }
        self.state
            .wait_for(|state| !state.is_fetching || matches!(state.latest, Some(Ok(_))))
            .await;
        let latest = self.state.borrow().latest.clone();
        latest.unwrap_or_else(|| Err(format!("{} has panicked", self.what)))
    }

    /// The value has been turned down, so the next fetch comes soon.
    #[cfg(feature = "credentials")]
    pub fn doubt(&self) {
        self.state
            .modify(|state| state.fetched.iter_mut().for_each(|it| it.1 = it.1.min(RETRY_AFTER)));
    }
}

impl<T> Fetching<T> {
    async fn run(self) {
        let Refreshed { what, fetch, every, state, .. } = &*self.0;
        let outcome = timeout(PATIENCE, fetch()).await.unwrap_or(Err("no answer".into()));
        let outcome = outcome.map_err(|cause| format!("{what} has failed: {cause}"));
        state.modify(|state| {
            let stands = if outcome.is_ok() { *every } else { RETRY_AFTER };
            state.fetched = Some((Instant::now(), stands));
            if let Some(cause) = state.take_outcome(outcome) {
                tracing::warn!("{cause}");
            }
        });
    }
}

impl<T> State<T> {
    /// Gives the first of a row of failures that no caller sees, because an earlier value stands in.
    fn take_outcome(&mut self, outcome: Result<T, String>) -> Option<String> {
        let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
        match (&self.latest, outcome) {
            (Some(Ok(_)), Err(cause)) => (!was_failing).then_some(cause),
            (_, outcome) => self.latest.replace(outcome).and(None),
        }
    }
}

#[test]
fn a_row_of_failures_is_logged_once_and_leaves_the_value() {
    let mut state = State { latest: None, is_fetching: false, is_failing: false, fetched: None };
    let outcomes = [Err("a"), Ok(1), Err("b"), Err("c"), Ok(2), Err("d")];
    let logged =
        outcomes.into_iter().filter_map(|it| state.take_outcome(it.map_err(str::to_owned)));
    assert_eq!(logged.collect::<Vec<_>>(), ["b", "d"]);
    assert_eq!(state.latest, Some(Ok(2)));
}
