//! A read, up to the point where it has an answer or has to run its body.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use super::{
    Options, key_id,
    load::{Load, Loading},
    lookup::Found,
};
use crate::{
    AsKey, Cache, Region, Returns, block_on,
    clock::Moment,
    context,
    l1::{Held, Row, SharedRow},
    node::{Boarding, Bound, Lead, Node, Outcome, Pulse, RegionState},
    protocol::Id,
};

/// How many loads of a key a call sees fail before it runs its own beside any others.
pub(super) const PATIENCE: u32 = 2;

/// Answers from L1, or else gives the rest of the read.
#[inline]
pub fn read<K, V, R, Via>(
    region: &'static Region<K, V>,
    cache: Option<&Cache>,
    key: &(impl AsKey<K, Via> + ?Sized),
    options: Options,
) -> ControlFlow<R, Miss<K, V, R>>
where
    K: Clone + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    R: Returns<V>,
{
    let attempt = |node: &Arc<Node>, bound: &Bound| {
        let state = &bound.state;
        if !options.when || !bound.enabled || context::in_body() {
            state.counters.bypassed.bump();
            return Continue(None);
        }
        let slot = state.local.slot(key);
        let held = trusted(node, state, slot);
        let row = held.as_ref().and_then(|held| held.row.downcast_ref::<Row<K, V>>());
        if let Some(row) = row.filter(|row| key.is_key(&row.key)) {
            state.counters.l1_hits.bump();
            return R::from_answer(row.value.clone()).map_or(Continue(None), Break);
        }
        state.counters.l1_misses.add(state.local.has_store().into());
        Continue(Call::begin(node, state, region, key.to_key(), slot, options))
    };
    let outcome = context::with_node(cache.map(|cache| &*cache.0), |node| {
        node.regions.with(&region.spec, |bound| attempt(node, bound))
    });
    let shape = Shape { from_answer: R::from_answer, into_answer: R::into_answer, value: R::value };
    outcome.unwrap_or(Continue(None)).map_continue(|call| Miss { call, shape })
}

#[inline]
fn trusted(node: &Node, state: &RegionState, slot: u64) -> Option<Arc<Held>> {
    let held = state.local.get(slot)?;
    let now = node.now();
    (now < held.expires && node.trusts(state, &held.claim, now)).then_some(held)
}

/// [`Returns`], captured once, so that a wrong return type is one error and not one a step.
pub(super) struct Shape<V, R> {
    pub from_answer: fn(Option<V>) -> Option<R>,
    pub into_answer: fn(R) -> Result<Option<V>, R>,
    pub value: fn(&R) -> Option<&V>,
}

/// A read that L1 could not answer.
pub struct Miss<K: 'static, V: 'static, R> {
    /// `None` if the read bypasses the cache.
    call: Option<Box<Call<K, V>>>,
    shape: Shape<V, R>,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, R> Miss<K, V, R> {
    /// Answers from another call's flight or from L2, or else gives the load to run.
    pub async fn resolve(self) -> ControlFlow<R, Loading<K, V, R>> {
        let Self { call, shape } = self;
        let Some(call) = call else { return Continue(Loading::bypass(shape)) };
        // Boxed, so that what only a miss needs is not part of every call's future.
        match Box::pin(call.resolve()).await {
            Resolved::Answer(answer) => match (shape.from_answer)(answer) {
                Some(answer) => Break(answer),
                None => Continue(Loading::bypass(shape)),
            },
            Resolved::Load(load) => Continue(Loading::new(load, shape)),
        }
    }

    /// [`resolve`](Self::resolve), for a method that is not async.
    pub fn resolve_blocking(mut self) -> ControlFlow<R, Loading<K, V, R>> {
        if let Some(call) = &mut self.call {
            call.blocking = true;
        }
        block_on(self.resolve())
    }
}

/// One read of one key.
pub(super) struct Call<K: 'static, V: 'static> {
    pub node: Arc<Node>,
    pub state: Arc<RegionState>,
    pub region: &'static Region<K, V>,
    pub key: K,
    pub id: Id,
    pub slot: u64,
    pub options: Options,
    /// The time that the call may still spend on L2.
    pub budget: Duration,
    /// When it stops waiting for other loads.
    pub deadline: Moment,
    pub failures_seen: u32,
    blocking: bool,
}

enum Resolved<K: 'static, V: 'static> {
    Answer(Option<V>),
    Load(Box<Load<K, V>>),
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Call<K, V> {
    #[inline(never)]
    fn begin(
        node: &Arc<Node>,
        state: &Arc<RegionState>,
        region: &'static Region<K, V>,
        key: K,
        slot: u64,
        options: Options,
    ) -> Option<Box<Self>> {
        Some(Box::new(Self {
            id: key_id(node, state, region, &key)?,
            budget: node.settings.l2_timeout,
            deadline: node.now() + state.settings.load_wait,
            node: Arc::clone(node),
            state: Arc::clone(state),
            failures_seen: 0,
            blocking: false,
            region,
            key,
            slot,
            options,
        }))
    }

    pub fn is_patient(&self) -> bool {
        self.failures_seen < PATIENCE && self.node.now() < self.deadline
    }

    async fn resolve(mut self: Box<Self>) -> Resolved<K, V> {
        let lead = match self.join_or_lead().await {
            Break(row) => return Resolved::Answer(value_of::<K, V>(&row)),
            Continue(lead) => lead,
        };
        let found = match self.filled_meanwhile() {
            Some(row) => Found::Answer(row),
            None => Pulse::watch(Some(&lead.flight.pulse), self.look_up(&lead.flight)).await,
        };
        match found {
            Found::Answer(row) => {
                lead.end(Outcome::Answered(Arc::clone(&row)));
                Resolved::Answer(value_of::<K, V>(&row))
            }
            Found::Nothing(lease) => Resolved::Load(Load::new(*self, lead, lease)),
        }
    }

    async fn join_or_lead(&mut self) -> ControlFlow<SharedRow, Lead> {
        loop {
            let flight = match self.node.board(&self.state, self.id, self.is_patient()) {
                Boarding::Lead(lead) => return Continue(lead),
                Boarding::Join(flight) => flight,
            };
            if self.blocking && flight.pulse.parked_on_this_thread() {
                self.node.end_flight(&flight, Outcome::Abandoned);
            }
            let wait = self.deadline.since(self.node.now());
            match self.node.executor.within(wait, flight.outcome.wait()).await {
                Some(Outcome::Answered(row)) => {
                    self.state.counters.coalesced.bump();
                    return Break(Arc::clone(row));
                }
                Some(Outcome::Abandoned) => {}
                Some(Outcome::Failed) => self.failures_seen += 1,
                None => self.failures_seen = PATIENCE,
            }
        }
    }

    /// A flight may have ended between this call's look at L1 and its boarding.
    fn filled_meanwhile(&self) -> Option<SharedRow> {
        let held = trusted(&self.node, &self.state, self.slot)?;
        held.row.downcast_ref::<Row<K, V>>().filter(|row| row.key == self.key)?;
        self.state.counters.coalesced.bump();
        Some(Arc::clone(&held.row))
    }
}

/// Only the one enabled declaration of a region makes rows, so they have its types.
pub(super) fn value_of<K: 'static, V: Clone + 'static>(row: &SharedRow) -> Option<V> {
    row.downcast_ref::<Row<K, V>>()?.value.clone()
}
