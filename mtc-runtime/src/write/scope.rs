//! Transaction scopes: the writes in one wait for its end.

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::Arc;

use super::{
    OpenIntent, WriteQueue,
    outgoing::{self, Outgoing},
};
use crate::{
    outbox::{self, Outbox},
    protocol::{Change, Target},
};

/// A scope with more writes than this clears their regions instead of keeping each.
const MOST_HELD: usize = 10_000;

/// Past this many targets a scope's intents name whole regions, so that its further writes need no round trip.
const MOST_DECLARED: usize = 16;

tokio::task_local! {
    pub(crate) static CURRENT: Arc<Scope>;
}

pub(crate) struct Scope {
    parent: Option<Arc<Self>>,
    /// `None` once the scope has ended.
    held: Mutex<Option<Held>>,
}

#[derive(Default)]
struct Held {
    writes: Vec<Outgoing>,
    /// Each with the address of its queue.
    intents: Vec<(usize, OpenIntent)>,
    /// What they name, likewise.
    declared: HashSet<(usize, Target)>,
    /// Whether `committed` has come after the last of them.
    committed: bool,
    /// Something has failed or was rolled back, and may have taken the rest with it.
    in_doubt: bool,
    /// The rows that a durable outbox has of them, in the transaction.
    recorded: Vec<Recorded>,
}

/// A scope, which ends as a failed one if this is dropped.
pub(crate) struct OpenScope(Arc<Scope>);

impl OpenScope {
    pub fn new() -> Self {
        Self(Arc::new(Scope { parent: Scope::current(), held: Mutex::new(Some(Held::default())) }))
    }

    pub fn enter<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(Arc::clone(&self.0), work)
    }

    pub fn enter_blocking<R>(&self, work: impl FnOnce() -> R) -> R {
        CURRENT.sync_scope(Arc::clone(&self.0), work)
    }

    pub async fn end(self, succeeded: bool) {
        let Held { writes, recorded, .. } = self.0.close(succeeded);
        outgoing::send(writes, false).await;
        recorded.into_iter().for_each(Recorded::acknowledge);
    }
}

/// The rows that a durable outbox has of a scope's writes.
struct Recorded {
    queue: Arc<WriteQueue>,
    outbox: Box<dyn Outbox>,
    rows: Vec<u64>,
}

impl Recorded {
    /// The rows are done with once L2 has had the writes. If that is unsure, a replay removes them.
    fn acknowledge(self) {
        let Self { queue, outbox, rows } = self;
        if queue.pending() == 0 {
            let open = queue.open.token();
            queue.runtime.spawn(async move {
                let _ = outbox::bounded(outbox::deadline(), outbox.acknowledge(&rows)).await;
                drop(open);
            });
        }
    }
}

impl Drop for OpenScope {
    fn drop(&mut self) {
        outgoing::send_unawaited(self.0.close(false).writes);
    }
}

impl Scope {
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Leaves in `targets` what the scope has no intent for yet, or a whole that stands for it. False if the
    /// scope has ended.
    pub(super) fn narrow(
        &self,
        queue: &Arc<WriteQueue>,
        targets: &mut SmallVec<[Target; 1]>,
    ) -> bool {
        let (mut held, queue) = (self.held.lock(), address(queue));
        let Some(Held { declared, .. }) = &mut *held else { return false };
        let is_wide = declared.len() + targets.len() > MOST_DECLARED;
        targets.retain(|target| {
            let is_covered =
                [*target, target.whole()].iter().any(|it| declared.contains(&(queue, *it)));
            if is_wide {
                *target = target.whole();
            }
            !is_covered && declared.insert((queue, *target))
        });
        true
    }

    pub(super) fn keep(&self, queue: &Arc<WriteQueue>, intent: OpenIntent) {
        if let Some(held) = &mut *self.held.lock() {
            held.intents.push((address(queue), intent));
        }
    }

    pub(super) fn hold(&self, mut writes: Vec<Outgoing>, in_doubt: bool) {
        let mut held = self.held.lock();
        // The write's future may have outlived the scope that it began in.
        let Some(held) = &mut *held else { return outgoing::send_in_doubt(writes) };
        held.committed &= writes.is_empty();
        held.in_doubt |= in_doubt;
        for Outgoing { queue, report } in &mut writes {
            held.intents.extend(report.intents.drain(..).map(|intent| (address(queue), intent)));
        }
        held.writes.extend(writes);
        if held.writes.len() > MOST_HELD {
            let mut seen = HashSet::default();
            held.writes.retain_mut(|write| {
                write.report.target = write.report.target.whole();
                write.report.only_invalidate();
                seen.insert(identity(write))
            });
        }
    }

    pub fn note_commit(&self, succeeded: bool) {
        if let Some(held) = &mut *self.held.lock() {
            held.committed = true;
            held.in_doubt |= !succeeded;
        }
    }

    /// What to replay for the writes that are held for `application`, should this process die.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub fn to_record(&self, application: &str) -> Vec<crate::shared::Fence> {
        /// Each row is a statement in the user's transaction.
        const MOST_ROWS: usize = 100;
        let held = self.held.lock();
        let writes = held.iter().flat_map(|held| &held.writes);
        let writes = writes.filter(|write| write.queue.local.app() == application);
        let mut rows: std::collections::BTreeMap<_, _> =
            writes.map(|Outgoing { report, .. }| (report.target, report.change.floor())).collect();
        if rows.len() > MOST_ROWS {
            rows = rows.into_keys().map(|target| (target.whole(), None)).collect();
        }
        rows.into_iter().collect()
    }

    /// Notes the rows, so that they are removed once the writes have reached L2.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub fn recorded(&self, application: &str, outbox: Box<dyn Outbox>, rows: Vec<u64>) {
        let Some(held) = &mut *self.held.lock() else { return };
        let mut queues = held
            .writes
            .iter()
            .map(|write| &write.queue)
            .filter(|queue| queue.local.app() == application);
        if let Some(queue) =
            queues.next().filter(|first| queues.all(|queue| Arc::ptr_eq(queue, first)))
        {
            held.recorded.push(Recorded { queue: Arc::clone(queue), outbox, rows });
        }
    }

    /// Gives what to send now. An inner scope has nothing, as its commit is only a savepoint's.
    fn close(&self, succeeded: bool) -> Held {
        let Some(mut held) = self.held.lock().take() else { return Held::default() };
        let committed = succeeded && held.committed && !held.in_doubt;
        // The first write for a queue is never merged into another.
        for (queue, intent) in std::mem::take(&mut held.intents) {
            let first = held.writes.iter_mut().find(|write| address(&write.queue) == queue);
            first
                .into_iter()
                .zip([intent])
                .for_each(|(write, intent)| write.report.intents.push(intent));
        }
        if let Some(parent) = &self.parent {
            let in_doubt = held.in_doubt || !(committed || held.writes.is_empty());
            parent.hold(held.writes, in_doubt);
            return Held::default();
        }
        // After a rollback, the rows' numbers may be given to other rows.
        held.recorded.retain(|_| committed);
        Held { writes: resolve(held.writes, committed), ..held }
    }
}

fn address(queue: &Arc<WriteQueue>) -> usize {
    Arc::as_ptr(queue).addr()
}

fn identity(write: &Outgoing) -> (usize, Target) {
    (address(&write.queue), write.report.target)
}

/// One invalidation for each target. A version that was rolled back after all is a harmless floor: it
/// keeps loads from being stored for `settle`, and never becomes an answer.
fn resolve(mut held: Vec<Outgoing>, committed: bool) -> Vec<Outgoing> {
    let (mut writes, mut places) = (Vec::<Outgoing>::new(), HashMap::default());
    if !committed {
        outgoing::doubt(&mut held);
    }
    for write in held {
        let place = *places.entry(identity(&write)).or_insert(writes.len());
        match writes.get_mut(place) {
            Some(Outgoing { report, .. }) => {
                let floor = report.change.floor().max(write.report.change.floor());
                report.change = Change::Invalidate { floor };
            }
            None => writes.push(write),
        }
    }
    writes
}
