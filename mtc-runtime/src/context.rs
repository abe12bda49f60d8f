//! What a call learns from its surroundings: which cache to use, and whether it may use one.

use arc_swap::ArcSwapOption;
use futures_util::future::Either;
use parking_lot::Mutex;
use std::{
    cell::Cell,
    sync::{Arc, Once, OnceLock},
};

use crate::{
    BuildError,
    cache::Handle,
    node::{Node, Verdicts},
};

static INSTALLED: ArcSwapOption<Handle> = ArcSwapOption::const_empty();
/// The first cache that was installed, which in most processes is the only one. It is never let go
/// of, so a hit needs no guard to use it.
static FIRST: OnceLock<Arc<Handle>> = OnceLock::new();

tokio::task_local! {
    /// Set by `Cache::scope`.
    pub(crate) static SCOPE: Arc<Handle>;
    /// Not set for ordinary reads, so a hit has one test to make.
    pub(crate) static MODE: Mode;
    static STALE: Cell<bool>;
}

pub(crate) enum Mode {
    /// In a transaction, or the body of a cached read or write.
    Bypass,
    /// In a reconciliation.
    Audit(Arc<Mutex<Verdicts>>),
}

/// Runs `future`, and also tells whether a cached read in it answered with a value that had expired,
/// under [`stale_if_error`](crate::Builder::stale_if_error). Tasks that it spawns are outside it.
///
/// ```
/// # async fn price(id: i64) -> std::io::Result<u32> { Ok(3000) }
/// # mtc_runtime::block_on(async {
/// let (cents, stale) = mtc_runtime::detect_stale(price(7)).await;
/// # assert!(!stale) });
/// ```
pub async fn detect_stale<F: Future>(future: F) -> (F::Output, bool) {
    let (output, stale) =
        STALE.scope(Cell::new(false), async { (future.await, STALE.with(Cell::get)) }).await;
    if stale {
        note_stale();
    }
    (output, stale)
}

pub(crate) fn note_stale() {
    let _ = STALE.try_with(|stale| stale.set(true));
}

pub(crate) fn install(handle: &Arc<Handle>) -> Result<(), BuildError> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _alone = INSTALLING.lock();
    if installed().is_some() {
        return Err(BuildError::AlreadyInstalled);
    }
    FIRST.get_or_init(|| Arc::clone(handle));
    INSTALLED.store(Some(Arc::clone(handle)));
    Ok(())
}

pub(crate) fn uninstall(handle: &Arc<Handle>) {
    INSTALLED.compare_and_swap(&Some(Arc::clone(handle)), None);
}

pub(crate) fn installed() -> Option<Arc<Handle>> {
    INSTALLED.load_full().filter(|handle| !handle.node.is_closed())
}

/// Takes the caller's scope, if it has one, along to another task.
pub(crate) fn keep_scope<F: Future>(future: F) -> impl Future<Output = F::Output> {
    match SCOPE.try_with(Arc::clone) {
        Ok(handle) => Either::Left(SCOPE.scope(handle, future)),
        Err(_) => Either::Right(future),
    }
}

/// Runs `call` with the cache that was named, or else the scope's, or else the installed one.
#[inline]
pub(crate) fn with_node<T>(
    named: Option<&Handle>,
    mut call: impl FnMut(&Arc<Node>) -> T,
) -> Option<T> {
    let mut open = |handle: &Handle| (!handle.node.is_closed()).then(|| call(&handle.node));
    let first =
        || FIRST.get().filter(|first| !first.node.is_closed() && SCOPE.try_with(|_| ()).is_err());
    let outcome = match named.or_else(|| first().map(|first| &**first)) {
        Some(handle) => open(handle),
        None => SCOPE
            .try_with(|handle| open(handle))
            .unwrap_or_else(|_| INSTALLED.load().as_deref().and_then(open)),
    };
    if outcome.is_none() {
        warn_of_no_cache();
    }
    outcome
}

#[cold]
fn warn_of_no_cache() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "no cache is installed, or it has been shut down: cached methods just run their \
             bodies, and their writes invalidate nothing on other nodes"
        );
    });
}

/// A transaction sees rows that nobody else may. And what a body returns ends up in L2 with a full
/// TTL, so it must come from the database: a cached answer may be a moment behind, in either tier.
pub(crate) fn reads_bypass() -> bool {
    MODE.try_with(|mode| matches!(mode, Mode::Bypass)).unwrap_or(false)
}

#[inline]
pub(crate) fn is_ordinary() -> bool {
    MODE.try_with(|_| ()).is_err()
}

pub(crate) fn reconciliation() -> Option<Arc<Mutex<Verdicts>>> {
    let verdicts = |mode: &Mode| match mode {
        Mode::Audit(verdicts) => Some(Arc::clone(verdicts)),
        Mode::Bypass => None,
    };
    MODE.try_with(verdicts).ok()?
}
