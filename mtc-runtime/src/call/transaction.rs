//! Transaction scopes: reads in one bypass the cache, and writes wait for its end.

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};

use super::{
    body, body_blocking,
    outgoing::{self, Outgoing},
};
use crate::{
    block_on,
    protocol::{Change, Target},
};

/// A scope with more writes than this clears their regions instead of keeping each.
const MOST_HELD: usize = 10_000;

tokio::task_local! {
    static CURRENT: Arc<Scope>;
}

/// Runs one database transaction, from its beginning to its commit or rollback.
///
/// Inside, cached reads go to the database and store nothing, and cached writes are held. When the
/// scope ends, the writes that [`committed`] has vouched for are applied, in order. All others become
/// invalidations, at once and again later, whether the scope returned, panicked or was dropped.
///
/// Scopes nest, as savepoints do: the outermost one decides. Tasks that `body` spawns are outside it.
///
/// ```
/// # use mtc_runtime::{Region, cache_evict, committed, transaction};
/// # struct Tx; impl Tx { async fn commit(self) -> std::io::Result<()> { Ok(()) } }
/// # async fn begin() -> std::io::Result<Tx> { Ok(Tx) }
/// static BALANCES: Region<i64, i64> = Region::new("balance");
///
/// #[cache_evict(BALANCES, key = account, transactional(tx))]
/// async fn add(tx: &mut Tx, account: i64, cents: i64) -> std::io::Result<()> {
///     Ok(()) // UPDATE ..
/// }
///
/// # mtc_runtime::block_on(async {
/// transaction(async {
///     let mut tx = begin().await?;
///     add(&mut tx, 1, -500).await?;
///     add(&mut tx, 2, 500).await?;
///     committed(tx.commit().await)
/// })
/// .await
/// # }).unwrap();
/// ```
pub async fn transaction<F: Future>(body_of_scope: F) -> F::Output {
    let open = Open::new();
    let outcome = CURRENT.scope(Arc::clone(&open.0), body(body_of_scope)).await;
    outgoing::send(open.0.close(), Duration::ZERO).await;
    outcome
}

/// [`transaction`], for code that is not async.
pub fn transaction_blocking<R>(body_of_scope: impl FnOnce() -> R) -> R {
    let open = Open::new();
    let outcome = CURRENT.sync_scope(Arc::clone(&open.0), || body_blocking(body_of_scope));
    block_on(async { outgoing::send(open.0.close(), Duration::ZERO).await });
    outcome
}

/// Passes on the outcome of a commit, and tells the enclosing [`transaction`] scope.
///
/// `Ok` vouches for every write that the scope holds so far, so each attempt at a transaction, and
/// each savepoint that may be rolled back, needs a scope of its own. Outside a scope it does nothing.
///
/// # Errors
///
/// The one that it is given.
pub fn committed<T, E>(outcome: Result<T, E>) -> Result<T, E> {
    let fate = if outcome.is_ok() { Fate::Committed } else { Fate::InDoubt };
    if let Some(scope) = Scope::current() {
        let mut held = scope.held.lock();
        for write in held.iter_mut().flatten().filter(|write| write.0 == Fate::Uncommitted) {
            write.0 = fate;
        }
    }
    outcome
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Uncommitted,
    Committed,
    /// It failed, was rolled back, or nobody can tell.
    InDoubt,
}

pub(super) struct Scope {
    parent: Option<Arc<Self>>,
    /// `None` once the scope has ended.
    held: Mutex<Option<Vec<(Fate, Outgoing)>>>,
}

/// Ends a scope that panics or is dropped.
struct Open(Arc<Scope>);

impl Open {
    fn new() -> Self {
        Self(Arc::new(Scope { parent: Scope::current(), held: Mutex::new(Some(Vec::new())) }))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        outgoing::send_unawaited(self.0.close());
    }
}

impl Scope {
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    pub fn hold(&self, writes: impl IntoIterator<Item = (Fate, Outgoing)>) {
        let mut held = self.held.lock();
        let Some(held) = &mut *held else {
            // The write's future has outlived the scope that it began in.
            return outgoing::send_in_doubt(writes.into_iter().map(|(_, write)| write).collect());
        };
        held.extend(writes);
        if held.len() > MOST_HELD {
            let mut seen = HashSet::default();
            held.retain_mut(|(fate, write)| {
                (*fate, write.intent.target) = (Fate::InDoubt, write.intent.target.whole());
                seen.insert(identity(write))
            });
        }
    }

    /// Gives the writes to send now. An inner scope has none, as its commit is only a savepoint's.
    fn close(&self) -> Vec<Outgoing> {
        let held = self.held.lock().take().unwrap_or_default();
        let Some(parent) = &self.parent else { return resolve(held) };
        let demote = |fate| if fate == Fate::Committed { Fate::Uncommitted } else { Fate::InDoubt };
        parent.hold(held.into_iter().map(|(fate, write)| (demote(fate), write)));
        Vec::new()
    }
}

fn identity(write: &Outgoing) -> (usize, Target) {
    (Arc::as_ptr(&write.node).addr(), write.intent.target)
}

/// One write for each target, to the effect of all of them in order. A row's states in between were
/// never there for others to see, so they are not shown now.
fn resolve(held: Vec<(Fate, Outgoing)>) -> Vec<Outgoing> {
    let (mut writes, mut places) = (Vec::<Outgoing>::new(), HashMap::default());
    for (fate, mut write) in held {
        if fate != Fate::Committed {
            write.node.doubt(&mut write.intent);
        }
        let place = *places.entry(identity(&write)).or_insert(writes.len());
        let Some(earlier) = writes.get_mut(place) else {
            writes.push(write);
            continue;
        };
        let (old, new) = (&earlier.intent.change, &write.intent.change);
        if !matches!(old, Change::Put(_)) || new.floor() <= old.floor() {
            let floor = old.floor().max(new.floor());
            write.intent.only_invalidate();
            write.intent.change = Change::Invalidate { floor };
        }
        *earlier = write;
    }
    // For the same reason, a clear goes ahead of the values that it voids.
    writes.sort_by_key(|write| matches!(write.intent.target, Target::Key { .. }));
    writes
}
