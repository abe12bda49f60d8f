//! The handle that users hold.

use std::{fmt, sync::Arc};

use super::context;
use crate::{Builder, Health, Stats, engine::Engine};

/// A running cache: one node of an application. Clones are the same cache.
///
/// Call [`shutdown`](Self::shutdown) before the process ends. Dropping the last clone of a cache
/// that is not installed does the same, but nothing waits for it.
#[derive(Clone)]
pub struct Cache(pub(crate) Arc<Engine>);

impl Cache {
    /// Starts configuring a cache. Nodes share entries if they have the same application name and
    /// the same L2.
    pub fn builder(application: impl Into<String>) -> Builder {
        Builder::new(application.into())
    }

    /// The cache that [`Builder::install`] set, until it is shut down.
    #[must_use]
    pub fn installed() -> Option<Self> {
        context::installed().map(Self)
    }

    /// Makes this the cache of every call in `future` that names none. Tasks that `future` spawns
    /// are outside the scope, unless they [`inherit`](crate::inherit) it.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        context::SCOPE.scope(Arc::clone(&self.0), future)
    }

    /// A snapshot of the counters.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// How the cache is doing now. It asks no server.
    #[must_use]
    pub fn health(&self) -> Health {
        self.0.health()
    }

    /// Stops the cache, and leaves no task, thread or connection behind.
    ///
    /// It first waits, for [`shutdown_timeout`](Builder::shutdown_timeout) at most, until the writes
    /// under way and the replays have reached L2, and logs what has not.
    ///
    /// From then on, reads just run their bodies. Writes still invalidate on other nodes, through a
    /// connection that each opens and closes.
    pub async fn shutdown(&self) {
        self.0.reader.runtime.stopping().cancel();
        self.0.reader.runtime.gone().await;
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("application", &self.0.reader.local.app())
            .finish_non_exhaustive()
    }
}
