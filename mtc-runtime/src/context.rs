//! What a call learns from its surroundings: which cache to use, and whether it may use one.

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use std::sync::{Arc, Once, OnceLock};

use crate::{BuildError, cache::Handle, node::Node};

static INSTALLED: ArcSwapOption<Handle> = ArcSwapOption::const_empty();
/// The first cache that was installed, which in most processes is the only one. It is never let go
/// of, so a hit needs no guard to use it.
static FIRST: OnceLock<Arc<Handle>> = OnceLock::new();

tokio::task_local! {
    /// Set by `Cache::scope`.
    pub(crate) static SCOPE: Arc<Handle>;
    /// Set while a transaction runs, or the body of a cached read or write.
    pub(crate) static BYPASS: ();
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
#[inline]
pub(crate) fn reads_bypass() -> bool {
    BYPASS.try_with(|()| ()).is_ok()
}
