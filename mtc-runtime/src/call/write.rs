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
    outgoing::{self, Outgoing},
    probe::{Ending, Infallible, Probe},
    seal,
    transaction::Scope,
};
use crate::{
    AsKey, Cache, Region, Returns,
    clock::{Moment, millis},
    context,
    l1::{Claim, Held, Row},
    node::{Bound, Intent, Node},
    protocol::{Answer, Change, Envelope, Id, State, Token},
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
    /// `None` until they are known.
    keys: Option<Vec<K>>,
    value: Option<V>,
    /// Set by the attribute's `when`, `ttl` and `version`.
    pub options: Options,
    wrote: bool,
    new_row: bool,
    transactional: bool,
    open: Option<Open>,
}

/// What was true before the database was written.
struct Open {
    node: Arc<Node>,
    bound: Bound,
    scope: Option<Arc<Scope>>,
    /// Those of the keys that can be cached.
    ids: Vec<Id>,
    era: u64,
    began: Moment,
    /// `None` if the write may not store an answer.
    generation: Option<Token>,
    budget: Duration,
    token: TaskTrackerToken,
}

/// A write whose body has returned.
#[derive(Default)]
pub struct Ended {
    writes: Vec<Outgoing>,
    /// The time that it has had from L2 so far.
    spent: Duration,
}

impl Drop for Ended {
    /// A later write of the same method has panicked before they could go out together.
    fn drop(&mut self) {
        outgoing::send_in_doubt(std::mem::take(&mut self.writes));
    }
}

impl<K, V> Write<K, V> {
    /// A write that has not begun.
    #[must_use]
    pub fn new(region: &'static Region<K, V>, plan: Plan) -> Self {
        let (cache, keys, value, open, wrote, new_row, transactional) = Default::default();
        let options = Options::new();
        Self { region, plan, cache, keys, value, options, wrote, new_row, transactional, open }
    }

    /// `cache = ..`
    pub fn cache(&mut self, cache: &Cache) {
        self.cache = Some(cache.clone());
    }

    /// `key = ..`. If it is given again and differs, both keys are invalidated.
    pub fn key<Via>(&mut self, key: &(impl AsKey<K, Via> + ?Sized))
    where
        K: Eq,
    {
        self.owned_key(key.to_key());
    }

    /// A key that the expansion put together from parts.
    pub fn owned_key(&mut self, key: K)
    where
        K: Eq,
    {
        let keys = self.keys.get_or_insert_default();
        if keys.first() != Some(&key) {
            keys.push(key);
            self.identify();
        }
    }

    /// `keys = ..`
    pub fn keys<Via>(&mut self, keys: impl IntoIterator<Item: AsKey<K, Via>>) {
        let keys: Vec<_> = keys.into_iter().map(|key| key.to_key()).collect();
        self.keys.get_or_insert_default().extend(keys);
        self.identify();
    }

    fn identify(&mut self) {
        if let (Some(open), Some(keys)) = (&mut self.open, &self.keys) {
            let id = |key| key_id(&open.node, &open.bound.state, self.region, key);
            open.ids = keys.iter().filter_map(id).collect();
            open.ids.sort_unstable();
            open.ids.dedup();
        }
    }

    /// `transactional(..)`
    pub fn transactional(&mut self) {
        self.transactional = true;
    }

    /// `new_row`
    pub fn new_row(&mut self) {
        self.new_row = true;
    }

    /// The body has ended, and the options that use `ret` come next.
    pub fn with_ret(&mut self, set: impl FnOnce(&mut Self)) {
        let now = self.open.as_ref().map(|open| open.node.now()).unwrap_or_default();
        set(self);
        self.options.start_ttl(now);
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

    /// An invalidation of each key, or with `whole`, of the region.
    fn invalidations(open: &Open, whole: bool) -> Vec<Outgoing> {
        let state = &open.bound.state;
        let keys = open.ids.iter().map(|id| state.target(*id));
        let targets = keys.chain(whole.then(|| state.whole()));
        let intents = targets
            .map(|target| Intent::invalidation(Arc::clone(state), target, open.token.clone()));
        intents.map(|intent| Outgoing { node: Arc::clone(&open.node), intent }).collect()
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
                scope: Scope::current(),
                ids: Vec::new(),
                era: bound.state.local.era(),
                began: node.now(),
                generation: None,
                budget: node.settings.l2_timeout,
                token: node.writes.token(),
                node: Arc::clone(node),
                bound,
            }
        });
        self.options.start_ttl(self.open.as_ref().map(|open| open.began).unwrap_or_default());
        self.identify();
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
        if self.region.sealer.is_none() {
            return;
        }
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
        let (change, own) = self.change();
        let Some(open) = self.open.take() else { return Ended::default() };
        let mut writes = Self::invalidations(&open, self.plan == Plan::Clear);
        if let [only] = &mut writes[..] {
            (only.intent.change, only.intent.own) = (change, own);
        }
        let Open { node, bound, scope, budget, .. } = open;
        if let Some(scope) = scope {
            scope.hold(std::mem::take(&mut writes), false);
        } else if self.transactional {
            if bound.state.counters.unscoped_writes.add(1) == 0 {
                tracing::warn!(
                    region = bound.state.name,
                    "a `transactional` write ran outside a `transaction` scope, so the cache cannot \
                     tell when it commits; it invalidates now, and again after `settle`"
                );
            }
            for write in &mut writes {
                node.doubt(&mut write.intent);
            }
        }
        Ended { writes, spent: node.settings.l2_timeout.saturating_sub(budget) }
    }

    fn change(&mut self) -> (Change, Option<(u64, Held)>) {
        let one_row = self.wrote && self.keys.as_ref().is_some_and(|keys| keys.len() == 1);
        let version = self.options.version_of(self.region, self.value.as_ref()).filter(|_| one_row);
        let deleted = self.plan == Plan::Delete && self.options.when;
        let floor = version.map(|version| version.saturating_add(deleted.into()));
        match version.and_then(|version| self.answer(version)) {
            Some((change, own)) => (change, Some(own)),
            None => (Change::Invalidate { floor }, None),
        }
    }

    /// What L2 and this node's L1 are to hold, unless the write can only invalidate.
    fn answer(&mut self, version: i64) -> Option<(Change, (u64, Held))> {
        let open = self.open.as_ref().filter(|_| self.options.when)?;
        let (node, region, generation) = (&open.node, &open.bound.state, open.generation?);
        let (wall, now) = (node.executor.clock.wall(), node.now());
        let own_ttl = self.options.ttl_left(now);
        let (state, ttl, sealed) = if self.plan == Plan::Delete {
            (State::Tombstone, region.settings.tombstone_ttl, Bytes::new())
        } else {
            let ttl = node.jittered(region, own_ttl.unwrap_or(region.settings.ttl));
            let value = self.value.as_ref().filter(|_| !ttl.is_zero())?;
            (State::Value, ttl, seal(node, region, self.region, value).ok()?)
        };
        let body =
            Envelope { not_after: own_ttl.map(|_| wall + millis(ttl)), tags: None }.around(&sealed);
        let version = Some(version);
        let answer = Answer { version, ttl: millis(ttl), serial: node.token(), generation, body };
        let change =
            if state == State::Value { Change::Put(answer) } else { Change::Delete(answer) };
        let row = Row { key: self.keys.as_ref()?.first()?.clone(), value: self.value.take() };
        let slot = region.local.slot(&row.key);
        let claim =
            Claim { era: open.era, ..region.local.claim(*open.ids.first()?, open.began, 0) };
        let expires = now + ttl.min(region.settings.l1_ttl);
        Some((
            change,
            (
                slot,
                Held {
                    claim,
                    expires,
                    state,
                    version,
                    row: Arc::new(row),
                    tags: None,
                    timed: own_ttl.is_some(),
                },
            ),
        ))
    }
}

impl<K, V> Drop for Write<K, V> {
    /// The body failed, panicked or was cancelled, and the database may have changed all the same.
    fn drop(&mut self) {
        let Some(open) = self.open.take() else { return };
        let keyless = self.keys.is_none() && self.plan != Plan::Clear && !self.new_row;
        if keyless && open.bound.state.counters.keyless_failures.add(1) == 0 {
            tracing::warn!(
                region = open.bound.state.name,
                "a write failed before `ret` could tell its key, so the region is cleared; take \
                 the key from the arguments, or mark an insert with `new_row`"
            );
        }
        let writes = Self::invalidations(&open, keyless || self.plan == Plan::Clear);
        if let Some(scope) = &open.scope {
            return scope.hold(writes, true);
        }
        outgoing::send_in_doubt(writes);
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
    let ended = end();
    let spent = ended.iter().map(|ended| ended.spent).sum();
    let delivery = outgoing::send(
        ended.into_iter().flat_map(|mut ended| std::mem::take(&mut ended.writes)).collect(),
        spent,
    );
    Continue(async move {
        delivery.await;
        join(success)
    })
}
