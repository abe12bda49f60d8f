//! The points at which a policy takes part in a read.

use futures_util::future::BoxFuture;
use std::sync::Arc;

use super::Fetch;
use crate::{
    local::{Dependencies, EntryMeta, SharedRow},
    protocol::{Moment, Stamp},
    store::Reply,
};

/// One policy's part in one call. A key is named by its place in the fetch.
#[expect(unused_variables, reason = "the names say what a policy is given")]
pub(crate) trait Policy: Send + Sync {
    /// May answer keys before any flight or lease is taken.
    fn before_lookup<'a>(&'a mut self, fetch: &'a mut Fetch) -> Option<BoxFuture<'a, ()>> {
        None
    }

    /// A tier has a valid answer. The first policy that wants more than to serve it has its way.
    fn on_hit(&mut self, fetch: &Fetch, place: usize, hit: &Hit) -> Next {
        Next::Serve
    }

    /// The key has no answer, and the call is about to wait for one. May answer it.
    fn on_miss(&mut self, fetch: &mut Fetch, place: usize) {}

    /// May hold the body back.
    fn before_load<'a>(&'a mut self, fetch: &'a mut Fetch) -> Option<BoxFuture<'a, ()>> {
        None
    }

    /// What could answer the key, should its load fail now.
    fn on_failure(&self, fetch: &Fetch, place: usize) -> Option<SharedRow> {
        None
    }

    /// The key's load has ended, and the key is still in the stage that it was loaded in.
    fn after_load(&mut self, fetch: &mut Fetch, place: usize, outcome: &LoadOutcome) {}
}

pub(crate) struct Hit<'a> {
    pub version: Option<i64>,
    pub stamp: Stamp<'a>,
    pub dependencies: Option<&'a Arc<Dependencies>>,
    pub source: Source<'a>,
}

pub(crate) enum Source<'a> {
    L1 { meta: &'a EntryMeta, now: Moment },
    L2(L2Hit<'a>),
}

pub(crate) struct L2Hit<'a> {
    pub reply: &'a Reply,
    pub asked: Moment,
    /// When the answer ends in L2, and for how many milliseconds its record then stays.
    pub ends: Moment,
    pub grace: u64,
    /// Whether an attribute's own `ttl` or a nested read has set its end.
    pub has_deadline: bool,
    /// Whether this call could take the key's lease.
    pub may_reload: bool,
}

/// What becomes of a hit. Either way the answer is kept at hand, as the key's fallback.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Serve,
    /// The body runs, and what it finds is stored.
    Reload,
    /// The body runs, and what it finds is not stored.
    Check,
}

pub(crate) enum LoadOutcome<'a> {
    Loaded {
        row: &'a SharedRow,
        version: Option<i64>,
    },
    /// It has failed or is overdue, and the key gets its fallback, or else what `on_failure` gave.
    Replaced,
}

/// Lends the fetch to each policy in turn.
pub(super) fn each(fetch: &mut Fetch, mut hook: impl FnMut(&mut dyn Policy, &mut Fetch)) {
    for at in 0..fetch.policies.len() {
        if let Some(mut policy) = fetch.policies[at].take() {
            hook(&mut *policy, fetch);
            fetch.policies[at] = Some(policy);
        }
    }
}

type Waiting = for<'a> fn(&'a mut dyn Policy, &'a mut Fetch) -> Option<BoxFuture<'a, ()>>;

/// [`each`], for a hook that may wait.
pub(super) async fn wait_for(fetch: &mut Fetch, hook: Waiting) {
    for at in 0..fetch.policies.len() {
        if let Some(mut policy) = fetch.policies[at].take() {
            if let Some(waiting) = hook(&mut *policy, fetch) {
                waiting.await;
            }
            fetch.policies[at] = Some(policy);
        }
    }
}

pub(super) fn on_hit(
    policies: &mut [Option<Box<dyn Policy>>],
    fetch: &Fetch,
    place: usize,
    hit: &Hit,
) -> Next {
    let mut wishes = policies.iter_mut().flatten().map(|policy| policy.on_hit(fetch, place, hit));
    wishes.find(|next| *next != Next::Serve).unwrap_or(Next::Serve)
}

/// Offers the policies each key that has no answer, and then stops waiting if the deadline has passed.
pub(super) fn on_misses(fetch: &mut Fetch) {
    if fetch.policies.is_empty() {
        return;
    }
    for place in fetch.unanswered() {
        each(fetch, |policy, fetch| policy.on_miss(fetch, place));
    }
    super::load::gives_up(fetch);
}
