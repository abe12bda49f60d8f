//! A write, from before its body to the point where it is delivered.

use bytes::Bytes;
use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    Options, key_id,
    options::AsValue,
    probe::{Ending, Infallible, Probe},
    seal,
};
use crate::{
    AsKey, Cache, Region, Returns,
    clock::{Moment, millis},
    context,
    l1::{Claim, Held, Row},
    node::{Bound, Intent, Node},
    protocol::{Answer, Change, Id, State, Target, Token},
};

/// What a write does if its body succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Stores the value, if it has a version.
    Update {
        /// Whether the attribute gives the version, which the region then need not.
        versioned: bool,
    },
    /// Leaves a tombstone.
    Delete,
    /// Leaves a fence.
    Invalidate,
    /// Voids the whole region.
    Clear,
}

/// One attribute's write. From `begin` to `end`, dropping it invalidates.
pub struct Write<K: 'static, V: 'static> {
    region: &'static Region<K, V>,
    plan: Plan,
    cache: Option<Cache>,
    key: Option<K>,
    value: Option<V>,
    /// Set by the attribute's `when`, `ttl` and `version`.
    pub options: Options,
    wrote: bool,
    new_row: bool,
    open: Option<Open>,
}

/// What was true before the database was written.
struct Open {
    node: Arc<Node>,
    bound: Bound,
    id: Option<Id>,
    era: u64,
    began: Moment,
    /// `None` if the write may not store an answer.
    generation: Option<Token>,
    budget: Duration,
    token: TaskTrackerToken,
}

/// A write whose body has returned.
pub struct Ended(Option<(Arc<Node>, Intent, Duration)>);

impl<K, V> Write<K, V> {
    /// A write that has not begun.
    #[must_use]
    pub fn new(region: &'static Region<K, V>, plan: Plan) -> Self {
        let (cache, key, value, open) = (None, None, None, None);
        let options = Options::new();
        Self { region, plan, cache, key, value, options, wrote: false, new_row: false, open }
    }

    /// `cache = ..`
    pub fn cache(&mut self, cache: &Cache) {
        self.cache = Some(cache.clone());
    }

    /// `key = ..`
    pub fn key<Via>(&mut self, key: &(impl AsKey<K, Via> + ?Sized)) {
        self.owned_key(key.to_key());
    }

    /// A key that the expansion put together from parts.
    pub fn owned_key(&mut self, key: K) {
        if let Some(open) = &mut self.open {
            open.id = key_id(&open.node, &open.bound.state, self.region, &key);
        }
        self.key = Some(key);
    }

    /// `new_row`
    pub fn new_row(&mut self) {
        self.new_row = true;
    }

    /// Whether the body's outcome says that it wrote a row.
    pub fn wrote(&mut self, wrote: bool) {
        self.wrote = wrote;
    }

    /// The value that the body returned, if it did.
    pub fn returned<'a>(&mut self, outcome: &'a impl Returns<V>) -> Option<&'a V>
    where
        V: Clone,
    {
        let value = outcome.value()?;
        self.value(value);
        self.wrote = true;
        Some(value)
    }

    /// `value = ..`
    pub fn value<Via>(&mut self, value: &impl AsValue<V, Via>)
    where
        V: Clone,
    {
        self.value = self.may_store().then(|| value.as_value().clone());
    }

    pub(crate) fn owned_value(&mut self, value: V) {
        self.value = Some(value);
    }

    fn may_store(&self) -> bool {
        match self.plan {
            Plan::Update { versioned } => versioned || self.region.version.is_some(),
            Plan::Delete => true,
            Plan::Invalidate | Plan::Clear => false,
        }
    }

    /// `None` if there is nothing to tell the cache: the key is unknown, or one that is never cached.
    fn target(&self, open: &Open) -> Option<Target> {
        let region = open.bound.state.id;
        match self.plan {
            Plan::Clear => Some(Target::Region(region)),
            _ => open.id.map(|key| Target::Key { region, key }),
        }
    }
}

impl<K: Clone + Eq + Hash + Send + Sync, V: Send + Sync> Write<K, V> {
    /// Notes what must be known from before the body: a clear while the body runs has to void the
    /// write's answer.
    pub async fn begin(&mut self) {
        self.open_up();
        Box::pin(self.take_generation(false)).await;
    }

    /// The whole write, for one that the caller has made already.
    pub(crate) async fn report(mut self) {
        self.open_up();
        self.take_generation(true).await;
        self.wrote = true;
        if let Continue(delivery) = finish(&Probe(&()).ending(), (), || [self.end()]) {
            delivery.await;
        }
    }

    fn open_up(&mut self) {
        self.open = context::with_node(self.cache.as_ref().map(|cache| &*cache.0), |node| {
            let bound = node.regions.with(&self.region.spec, Bound::clone);
            Open {
                id: self.key.as_ref().and_then(|key| key_id(node, &bound.state, self.region, key)),
                era: bound.state.local.era(),
                began: node.now(),
                generation: None,
                budget: node.settings.l2_timeout,
                token: node.writes.token(),
                node: Arc::clone(node),
                bound,
            }
        });
    }

    /// A write that was `already_made` may be from before a recent clear, and so stores nothing.
    async fn take_generation(&mut self, already_made: bool) {
        let may_store = self.may_store();
        let Some(open) = self.open.as_mut().filter(|open| may_store && open.bound.enabled) else {
            return;
        };
        let (node, state) = (&open.node, &open.bound.state);
        let Some(link) = &node.link else {
            open.generation = Some(Token::NONE);
            return;
        };
        let mut generation = state.generation();
        if generation.is_none() {
            let replies =
                node.ask(vec![node.generation_command(link, state)], &mut open.budget).await;
            let reply = replies.and_then(|mut replies| replies.pop());
            generation = reply.map(|reply| state.learn(&reply, open.era, node.now()));
        }
        let usable = generation.filter(|known| !already_made || known.settles_at <= node.now());
        open.generation = usable.map(|known| known.token);
    }

    /// The body has succeeded.
    #[must_use]
    pub fn end(mut self) -> Ended {
        // A version or a codec is the user's code: should it panic, the write is still open.
        let intent = self.intent();
        Ended(self.open.take().zip(intent).map(|(open, intent)| (open.node, intent, open.budget)))
    }

    fn intent(&mut self) -> Option<Intent> {
        let open = self.open.as_ref()?;
        let (region, target, token) =
            (Arc::clone(&open.bound.state), self.target(open)?, open.token.clone());
        let version =
            self.options.version_of(self.region, self.value.as_ref()).filter(|_| self.wrote);
        let deleted = self.plan == Plan::Delete && self.options.when;
        let floor = version.map(|version| version.saturating_add(deleted.into()));
        let (change, own) = match version.and_then(|version| self.answer(version)) {
            Some((change, own)) => (change, Some(own)),
            None => (Change::Invalidate { floor }, None),
        };
        Some(Intent { region, target, change, own, _open: token })
    }

    /// What L2 and this node's L1 are to hold, unless the write can only invalidate.
    fn answer(&mut self, version: i64) -> Option<(Change, (u64, Held))> {
        let open = self.open.as_ref().filter(|_| self.options.when)?;
        let (node, region, generation) = (&open.node, &open.bound.state, open.generation?);
        let (state, ttl, body) = if self.plan == Plan::Delete {
            (State::Tombstone, region.settings.tombstone_ttl, Bytes::new())
        } else {
            let ttl =
                Some(node.value_ttl(region, self.options.ttl)).filter(|ttl| !ttl.is_zero())?;
            (State::Value, ttl, seal(node, region, self.region, self.value.as_ref()?).ok()?)
        };
        let version = Some(version);
        let answer = Answer { version, ttl: millis(ttl), serial: node.token(), generation, body };
        let change =
            if state == State::Value { Change::Put(answer) } else { Change::Delete(answer) };
        let row = Row { key: self.key.clone()?, value: self.value.take() };
        let slot = region.local.slot(&row.key);
        let claim = Claim { era: open.era, ..region.local.claim(open.id?, open.began) };
        let expires = node.now() + ttl.min(region.settings.l1_ttl);
        Some((change, (slot, Held { claim, expires, state, version, row: Arc::new(row) })))
    }
}

impl<K, V> Drop for Write<K, V> {
    /// The body failed, panicked or was cancelled, and the database may have changed all the same.
    fn drop(&mut self) {
        let Some(open) = self.open.take() else { return };
        let state = &open.bound.state;
        if let Some(target) = self.target(&open) {
            open.node.doubt(state, target);
        } else if self.key.is_none() && !self.new_row {
            if state.counters.keyless_failures.add(1) == 0 {
                tracing::warn!(
                    region = state.name,
                    "a write failed before `ret` could tell its key, so the region is cleared; take \
                     the key from the arguments, or mark an insert with `new_row`"
                );
            }
            open.node.doubt(state, Target::Region(state.id));
        }
    }
}

/// Gives a failed outcome back, and drops the writes. Otherwise starts their delivery, all in one
/// round trip, and gives a future of the outcome that waits for it.
pub fn finish<R, T, const N: usize, E: FnOnce() -> [Ended; N]>(
    ending: &Ending<R, T>,
    outcome: R,
    end: E,
) -> ControlFlow<R, impl Future<Output = R> + use<R, T, N, E>> {
    let Ending { split, join } = *ending;
    let success = match split(outcome) {
        Ok(success) => success,
        Err(failure) => return Break(failure),
    };
    let deliveries = submit(end().into());
    Continue(async move {
        for delivery in deliveries {
            let _ = delivery.await;
        }
        join(success)
    })
}

fn submit(writes: Vec<Ended>) -> Vec<tokio::task::JoinHandle<Option<()>>> {
    let mut batches: Vec<(Arc<Node>, Vec<Intent>, Duration)> = Vec::new();
    for (node, intent, left) in writes.into_iter().filter_map(|ended| ended.0) {
        match batches.iter_mut().find(|batch| Arc::ptr_eq(&batch.0, &node)) {
            Some((_, intents, budget)) => {
                intents.push(intent);
                *budget = budget.saturating_sub(node.settings.l2_timeout.saturating_sub(left));
            }
            None => batches.push((node, vec![intent], left)),
        }
    }
    batches.into_iter().filter_map(|(node, intents, budget)| node.submit(intents, budget)).collect()
}
