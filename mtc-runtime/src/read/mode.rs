//! How the reads in a task are to treat the cache, and which body they are part of.

use std::sync::Arc;

use super::Body;

tokio::task_local! {
    /// Not set for ordinary reads outside any body, so a hit has one test to make.
    pub(crate) static MODE: Mode;
}

#[derive(Clone, Default)]
pub(crate) struct Mode {
    pub treatment: Treatment,
    /// The innermost one that gathers its reads.
    pub(super) body: Option<Arc<Body>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Treatment {
    #[default]
    Ordinary,
    /// The reads ask the database: in a transaction, which sees rows that nobody else may, and in the body of
    /// a write, of an audit, or of a read that bypasses the cache itself.
    Bypass,
    /// Every answer is checked against the body.
    Verify,
}

impl Mode {
    /// A task may outlive the body that it inherited.
    pub fn current() -> Self {
        let Self { treatment, body } = MODE.try_with(Self::clone).unwrap_or_default();
        Self { treatment, body: body.filter(|body| body.is_running()) }
    }

    pub fn verifying() -> Self {
        Self { treatment: Treatment::Verify, body: None }
    }

    pub(super) fn bypassing() -> Self {
        Self { treatment: Treatment::Bypass, ..Self::current() }
    }
}

/// Cached reads in `work` ask the database.
pub fn bypass<F: Future>(work: F) -> impl Future<Output = F::Output> {
    MODE.scope(Mode::bypassing(), work)
}

/// [`bypass`], for code that is not async.
pub fn bypass_blocking<R>(work: impl FnOnce() -> R) -> R {
    MODE.sync_scope(Mode::bypassing(), work)
}
