//! A body that is running, and what the cached reads in it have used.

use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{MODE, Mode, Reader, Treatment, Waiter, inputs::Inputs};
use crate::{
    local::SharedRow,
    protocol::{Id, Target},
};

pub(super) struct Body {
    parent: Option<Arc<Self>>,
    /// `None` for the body of a write.
    pub load: Option<Load>,
    /// `None` once it has ended.
    gathered: Mutex<Option<Gathered>>,
}

/// The read whose body it is.
pub(super) struct Load {
    /// Only its address counts.
    pub reader: Arc<Reader>,
    pub region: Id,
    /// Sorted.
    pub keys: SmallVec<[Id; 1]>,
    pub waiter: Arc<Waiter>,
    /// A cached answer that has less time left is of no use to it.
    pub least_life: Duration,
}

#[derive(Default)]
pub(super) struct Gathered {
    pub inputs: Inputs,
    pub own_keys: OwnKeys,
}

/// The reads that a batch's body has made of the batch's own keys.
#[derive(Default)]
pub(super) struct OwnKeys {
    pub all: Inputs,
    /// Each key's answer, and what that was built from.
    pub each: BTreeMap<Id, (SharedRow, Inputs)>,
    /// Whether a key was read twice or in vain, and so for more than its own row.
    pub is_irregular: bool,
}

impl Body {
    pub fn new(parent: Option<Arc<Self>>, load: Option<Load>) -> Arc<Self> {
        Arc::new(Self { parent, load, gathered: Mutex::new(Some(Gathered::default())) })
    }

    pub fn is_running(&self) -> bool {
        self.gathered.lock().is_some()
    }

    pub fn gather(&self, add: impl FnOnce(&mut Gathered)) {
        self.gathered.lock().as_mut().map(add);
    }

    pub fn end(&self) -> Gathered {
        self.gathered.lock().take().unwrap_or_default()
    }

    pub fn loads(&self, reader: &Arc<Reader>, region: Id, key: Id) -> bool {
        self.load.as_ref().is_some_and(|load| {
            load.region == region
                && Arc::ptr_eq(&load.reader, reader)
                && load.keys.binary_search(&key).is_ok()
        })
    }

    /// Itself, and each body that it is nested in.
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |body| body.parent.as_deref())
    }
}

/// No entry may be built from the read that the caller is making.
pub(crate) fn note_uncacheable_read() {
    Mode::current().body.inspect(|body| body.gather(|all| all.inputs.is_uncacheable = true));
}

/// The body of a write that may store its value.
pub struct WriteBody(Arc<Body>);

impl WriteBody {
    /// One that has not begun.
    #[must_use]
    #[expect(clippy::new_without_default, reason = "only expansions make one")]
    pub fn new() -> Self {
        Self(Body::new(Mode::current().body, None))
    }

    fn mode(&self) -> Mode {
        Mode { treatment: Treatment::Bypass, body: Some(Arc::clone(&self.0)) }
    }

    /// Runs the body. Cached reads in it ask the database.
    pub fn run<F: Future>(&self, body: F) -> impl Future<Output = F::Output> + use<F> {
        MODE.scope(self.mode(), body)
    }

    /// [`run`](Self::run), for a method that is not async.
    pub fn run_blocking<R>(&self, body: impl FnOnce() -> R) -> R {
        MODE.sync_scope(self.mode(), body)
    }

    /// Whether its value may be built from a cached read of another key than `own`.
    pub(crate) fn has_read_others(&self, own: Option<Id>) -> bool {
        let is_other =
            |target: Target| !matches!(target, Target::Tag { .. }) && Some(target.id()) != own;
        self.0.gathered.lock().as_ref().is_some_and(|Gathered { inputs, .. }| {
            inputs.is_uncacheable || inputs.all().any(|dependency| is_other(dependency.target))
        })
    }
}

impl Drop for WriteBody {
    fn drop(&mut self) {
        let own = self.0.end().inputs;
        self.0.parent.as_ref().inspect(|parent| parent.gather(|all| all.inputs.merge(&own)));
    }
}
