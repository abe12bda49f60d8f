//! Going over many keys: to warm them, or to check them against the database.

use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use std::{collections::VecDeque, pin::pin, sync::Arc};

use super::{EntryState, Keys};
use crate::{
    Key, Region, Returns,
    context::{self, Mode},
    node::{Node, RegionState, Verdict, Verdicts},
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
async fn survey<K, T, F: Future<Output = Option<T>>>(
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

async fn succeeds<V>(read: impl Future<Output: Returns<V>>) -> Option<()> {
    read.await.into_answer().ok().map(drop)
}

impl<K: Key, V: Clone + Send + Sync + 'static> Region<K, V> {
    /// Calls `read`, which is the region's cached method, for each key, `concurrency` at a time.
    /// `progress` hears of each key that is done. A read that fails does not stop the others.
    pub async fn warm<Via, F>(
        &'static self,
        keys: impl Keys<K, Via>,
        concurrency: usize,
        read: impl Fn(K) -> F,
        mut progress: impl FnMut(Progress),
    ) -> Progress
    where
        F: Future<Output: Returns<V>>,
    {
        let visit = |key| succeeds(read(key));
        survey(keys.into_keys(), concurrency, visit, |so_far, _| progress(*so_far)).await
    }

    /// Audits each of the keys that is cached, through `read`, which is the region's cached method.
    /// `on_mismatch` gets each key whose entry was wrong. Other keys cost no load.
    ///
    /// If an entry differs from the database, it returns only once a write would have been heard of,
    /// a little over `settle` later.
    pub async fn reconcile<Via, F>(
        &'static self,
        keys: impl Keys<K, Via>,
        concurrency: usize,
        read: impl Fn(K) -> F,
        mut on_mismatch: impl FnMut(K),
    ) -> Progress
    where
        F: Future<Output: Returns<V>>,
    {
        let mut suspects = VecDeque::<(K, Verdict)>::new();
        let mut conclude = |so_far: &mut Progress, (key, verdict): (K, Verdict)| {
            if verdict.get() == Some(&true) {
                so_far.mismatches += 1;
                on_mismatch(key);
            } else {
                so_far.inconclusive += 1;
            }
        };
        let visit = |key| self.audit_key(key, &read);
        let mut so_far = survey(keys.into_keys(), concurrency, visit, |so_far, found| {
            suspects.extend(found.into_iter().flatten());
            while let Some(judged) = suspects.pop_front_if(|(_, verdict)| verdict.initialized()) {
                conclude(so_far, judged);
            }
        })
        .await;
        for (key, verdict) in suspects {
            verdict.wait().await;
            conclude(&mut so_far, (key, verdict));
        }
        so_far
    }

    /// Gives the verdicts that are still to come. `None` if the key could not be checked.
    async fn audit_key<F: Future>(
        &'static self,
        key: K,
        read: &impl Fn(K) -> F,
    ) -> Option<Vec<(K, Verdict)>> {
        let found = self.inspect(key.clone()).await?;
        if !found.has_answer() {
            return (found.l2.state != EntryState::Unknown).then(Vec::new);
        }
        self.equal.filter(|_| !context::reads_bypass())?;
        let verdicts = Arc::new(Mutex::new(Verdicts::default()));
        let auditing = async { drop(read(key.clone()).await) };
        context::MODE.scope(Mode::Audit(Arc::clone(&verdicts)), auditing).await;
        let Verdicts { compared, awaited } = std::mem::take(&mut *verdicts.lock());
        compared.then(|| awaited.into_iter().map(|verdict| (key.clone(), verdict)).collect())
    }

    /// The `count` keys whose values this node's L1 has served most often of late, the hottest first.
    /// It needs [`track_hot_keys`](Self::track_hot_keys), and gives none without.
    #[must_use]
    pub fn hot_keys(&'static self, count: usize) -> Vec<K> {
        let Some((node, state)) = self.on_node() else { return Vec::new() };
        if !state.settings.track_hot_keys {
            tracing::warn!(region = state.name, "`hot_keys` needs the setting `track_hot_keys`");
        }
        state
            .local
            .shelf
            .as_ref()
            .map(|shelf| shelf.hottest::<K, V>(count, node.now()))
            .unwrap_or_default()
    }

    /// The scope's or the installed cache, and its part of the region.
    pub(super) fn on_node(&self) -> Option<(Arc<Node>, Arc<RegionState>)> {
        context::with_node(None, |node| {
            (Arc::clone(node), Arc::clone(&node.regions.bound(&self.spec).state))
        })
    }
}
