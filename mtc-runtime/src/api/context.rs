//! Which cache a call uses.

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use std::sync::{Arc, Once, OnceLock};

use crate::{BuildError, engine::Engine};

/// It stays after its shutdown, for the writes that come later.
static INSTALLED: ArcSwapOption<Engine> = ArcSwapOption::const_empty();
/// The first cache that was installed, which in most processes is the only one. It is never let go
/// of, so a hit needs no guard to use it.
static FIRST: OnceLock<Arc<Engine>> = OnceLock::new();

tokio::task_local! {
    /// Set by `Cache::scope`.
    pub(crate) static SCOPE: Arc<Engine>;
}

pub(crate) fn install(engine: &Arc<Engine>) -> Result<(), BuildError> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _alone = INSTALLING.lock();
    if installed().is_some() {
        return Err(BuildError::AlreadyInstalled);
    }
    FIRST.get_or_init(|| Arc::clone(engine));
    INSTALLED.store(Some(Arc::clone(engine)));
    Ok(())
}

pub(crate) fn installed() -> Option<Arc<Engine>> {
    INSTALLED.load_full().filter(|engine| !engine.reader.runtime.is_closed())
}

/// Runs `call` with the cache that was named, or else the scope's, or else the installed one.
#[inline]
pub(crate) fn with_engine<T>(
    named: Option<&Engine>,
    mut call: impl FnMut(&Engine) -> T,
) -> Option<T> {
    let mut open = |engine: &Engine| (!engine.reader.runtime.is_closed()).then(|| call(engine));
    let first = || {
        FIRST
            .get()
            .filter(|first| !first.reader.runtime.is_closed() && SCOPE.try_with(|_| ()).is_err())
    };
    let outcome = match named.or_else(|| first().map(|first| &**first)) {
        Some(engine) => open(engine),
        None => SCOPE
            .try_with(|engine| open(engine))
            .unwrap_or_else(|_| INSTALLED.load().as_deref().and_then(open)),
    };
    if outcome.is_none() {
        warn_of_no_cache();
    }
    outcome
}

/// Likewise, but also one that has been shut down: its peers still have to hear of writes.
pub(crate) fn engine_for_write(named: Option<&Arc<Engine>>) -> Option<Arc<Engine>> {
    let engine = named
        .cloned()
        .or_else(|| SCOPE.try_with(Arc::clone).ok())
        .or_else(|| INSTALLED.load_full());
    if engine.is_none() {
        warn_of_no_cache();
    }
    engine
}

#[cold]
fn warn_of_no_cache() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "no cache is installed, or it has been shut down: cached reads just run their bodies, \
             and without a cache writes invalidate nothing on other nodes"
        );
    });
}
