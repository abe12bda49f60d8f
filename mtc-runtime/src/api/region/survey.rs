//! Going over many keys: to warm them, or to check them against the database.

use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use std::{collections::VecDeque, pin::pin};

use crate::{
    EntryState, Key, Region, Returns,
    policy::{self, Verdict, Verdicts},
    read::{Mode, Treatment},
};

/// How far [`Region::warm`] or [`Region::reconcile`] has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The keys that are done, failed or not.
    pub done: u64,
    /// The keys whose read or audit failed.
    pub failed: u64,
    /// The keys whose entries were wrong, and have been invalidated.
    pub mismatches: u64,
    /// The keys whose entries differed, perhaps for a write on its way. They have been replaced too.
    pub inconclusive: u64,
    /// Whether the stream of keys has given an error, which ends it.
    pub cut_short: bool,
}

/// Visits the keys, a few at a time, up to their first error. A visit gives `None` if it failed, and
/// `each` hears of every one.
pub(super) async fn survey<K, T, F: Future<Output = Option<T>>>(
    keys: impl Stream<Item = Option<K>>,
    concurrency: usize,
    visit: impl Fn(K) -> F,
    mut each: impl FnMut(&mut Progress, Option<T>),
) -> Progress {
    let (mut keys, mut visits) = (pin!(keys), FuturesUnordered::new());
    let (mut progress, mut more) = (Progress::default(), true);
    while more || !visits.is_empty() {
        tokio::select! {
            biased;
            Some(outcome) = visits.next() => {
                progress.done += 1;
                progress.failed += u64::from(Option::is_none(&outcome));
                each(&mut progress, outcome);
            }
            key = keys.next(), if more && visits.len() < concurrency.max(1) => match key {
                Some(Some(key)) => visits.push(visit(key)),
                end => (more, progress.cut_short) = (false, end.is_some()),
            },
        }
        // A long run of hits never waits for anything.
        tokio::task::coop::consume_budget().await;
    }
    progress
}

pub(super) async fn succeeds<V>(read: impl Future<Output: Returns<V>>) -> Option<()> {
    read.await.into_answer().ok().map(drop)
}

pub(super) async fn reconcile<K: Key, V: Clone + Send + Sync, F: Future>(
    region: &'static Region<K, V>,
    keys: impl Stream<Item = Option<K>>,
    concurrency: usize,
    read: impl Fn(K) -> F,
    mut on_mismatch: impl FnMut(K),
) -> Progress {
    let mut awaited = VecDeque::<(K, Verdict)>::new();
    let mut conclude = |so_far: &mut Progress, (key, verdict): (K, Verdict)| {
        if verdict.get() == Some(&true) {
            so_far.mismatches += 1;
            on_mismatch(key);
        } else {
            so_far.inconclusive += 1;
        }
    };
    let visit = |key| audit_key(region, key, &read);
    let mut so_far = survey(keys, concurrency, visit, |so_far, found| {
        awaited.extend(found.into_iter().flatten());
        while awaited.front().is_some_and(|(_, verdict)| verdict.initialized())
            && let Some(judged) = awaited.pop_front()
        {
            conclude(so_far, judged);
        }
    })
    .await;
    for (key, verdict) in awaited {
        verdict.wait().await;
        conclude(&mut so_far, (key, verdict));
    }
    so_far
}

/// Gives the verdicts that are still to come. `None` if the key could not be checked.
async fn audit_key<K: Key, V: Clone + Send + Sync, F: Future>(
    region: &'static Region<K, V>,
    key: K,
    read: &impl Fn(K) -> F,
) -> Option<Vec<(K, Verdict)>> {
    let found = region.inspect(key.clone()).await?;
    if !found.has_answer() {
        return (found.l2.state != EntryState::Unknown).then(Vec::new);
    }
    region.equal.filter(|_| Mode::current().treatment != Treatment::Bypass)?;
    let Verdicts { compared, awaited } =
        policy::reconcile(async { drop(read(key.clone()).await) }).await;
    compared.then(|| awaited.into_iter().map(|verdict| (key.clone(), verdict)).collect())
}
