//! What a call learns from its surroundings: which cache to use, and whether it may use one.

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use std::sync::{Arc, Once};

use crate::{BuildError, cache::Handle, node::Node};

static INSTALLED: ArcSwapOption<Handle> = ArcSwapOption::const_empty();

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
pub(crate) fn with_node<T>(named: Option<&Handle>, call: impl Fn(&Arc<Node>) -> T) -> Option<T> {
    let open = |handle: &Handle| (!handle.node.is_closed()).then(|| call(&handle.node));
    let outcome = match named {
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
