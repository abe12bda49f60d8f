//! A read's body, and what becomes of its answer.

use bytes::Bytes;
use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use super::{
    Options, body,
    lookup::Lease,
    read::{Call, Shape, value_of},
    seal,
};
use crate::{
    clock::{Moment, millis},
    codec::Unstorable,
    l1::{Row, SharedRow},
    node::{Lead, Outcome, Pulse},
    protocol::{Answer, Op, State},
};

/// A read that has to run its body.
pub struct Loading<K: 'static, V: 'static, R> {
    /// `None` if the read bypasses the cache.
    load: Option<Box<Load<K, V>>>,
    shape: Shape<V, R>,
}

pub(super) struct Load<K: 'static, V: 'static> {
    call: Call<K, V>,
    lead: Lead,
    lease: Option<Lease>,
    began: Moment,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, R> Loading<K, V, R> {
    pub(super) fn new(load: Box<Load<K, V>>, shape: Shape<V, R>) -> Self {
        Self { load: Some(load), shape }
    }

    pub(super) fn bypass(shape: Shape<V, R>) -> Self {
        Self { load: None, shape }
    }

    pub fn run<F: Future<Output = R>>(&self, loader: F) -> impl Future<Output = R> {
        Pulse::watch(self.load.as_ref().map(|load| &load.lead.flight.pulse), body(loader))
    }

    /// Gives the body's outcome back, or else a future that stores it first. `with_ret` sets the
    /// options that depend on the value.
    pub fn finish(
        self,
        outcome: R,
        with_ret: impl FnOnce(&V, &mut Options),
    ) -> ControlFlow<R, Storing<K, V, R>> {
        let Self { load, shape } = self;
        let Some(mut load) = load else { return Break(outcome) };
        if let Some(value) = (shape.value)(&outcome) {
            with_ret(value, &mut load.call.options);
        }
        let answer = (shape.into_answer)(outcome);
        let Call { state, node, .. } = &load.call;
        let counter = match answer {
            Ok(Some(_)) => &state.counters.loads_value,
            Ok(None) => &state.counters.loads_none,
            Err(_) => &state.counters.loads_error,
        };
        state.count_load(counter, node.now().since(load.began));
        if answer.is_err() || !load.call.options.when {
            load.lead.end(Outcome::Failed);
        }
        answer.map_or_else(Break, |answer| Continue(Storing { load, answer, shape }))
    }
}

/// A load's answer, on its way into the cache.
pub struct Storing<K: 'static, V: 'static, R> {
    load: Box<Load<K, V>>,
    answer: Option<V>,
    shape: Shape<V, R>,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync, R> Storing<K, V, R> {
    /// Gives what the body returned, or what a write stored in L2 while the body ran.
    pub async fn store(self) -> R {
        let Self { load, answer, shape } = self;
        let mut overtaken = None;
        if load.call.options.when {
            let flight = Arc::clone(&load.lead.flight);
            let storing = Box::pin(load.store(answer.clone()));
            overtaken = Pulse::watch(Some(&flight.pulse), storing).await;
        }
        let winner = overtaken.and_then(|row| (shape.from_answer)(value_of::<K, V>(&row)));
        winner
            .or_else(|| (shape.from_answer)(answer))
            .unwrap_or_else(|| unreachable!("the answer came out of this very type"))
    }
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Load<K, V> {
    pub fn new(call: Call<K, V>, lead: Lead, lease: Option<Lease>) -> Box<Self> {
        Box::new(Self { began: call.node.now(), call, lead, lease })
    }

    /// Stores the answer and ends the flight. Gives L2's winner, if the load lost to one.
    async fn store(mut self: Box<Self>, value: Option<V>) -> Option<SharedRow> {
        let call = &self.call;
        let ttl = self.ttl(value.is_some());
        let version =
            value.as_ref().and_then(|value| call.options.version_of(call.region, Some(value)));
        let body = value.as_ref().map(|value| seal(&call.node, &call.state, call.region, value));
        let body = body.unwrap_or(Ok(Bytes::new()));
        let state = if value.is_some() { State::Value } else { State::Missing };
        let row: SharedRow = Arc::new(Row { key: call.key.clone(), value });
        let until = call.node.now() + ttl;
        let stored = match (body, self.lease) {
            (Err(Unstorable::TooLarge), _) => Stored::Not(None),
            _ if ttl.is_zero() => Stored::Not(None),
            (Ok(body), Some(Lease { token, generation })) => {
                let answer = Answer { version, ttl: millis(ttl), serial: token, generation, body };
                self.send(answer, state, &row).await
            }
            _ => Stored::Bypassed,
        };
        let winner = match stored {
            Stored::Yes => None,
            Stored::Not(winner) => winner,
            Stored::Bypassed => {
                self.call.fill(&self.lead.flight, &row, (state, version), until);
                None
            }
        };
        self.lead.end(Outcome::Answered(winner.clone().unwrap_or(row)));
        winner
    }

    fn ttl(&self, found: bool) -> Duration {
        let Call { node, state, options, .. } = &self.call;
        if found {
            node.value_ttl(state, options.ttl)
        } else {
            options.ttl.unwrap_or(state.settings.ttl).min(state.settings.missing_ttl)
        }
    }

    async fn send(&mut self, answer: Answer, state: State, row: &SharedRow) -> Stored {
        let (call, flight) = (&mut self.call, &self.lead.flight);
        let Some(link) = &call.node.link else { return Stored::Bypassed };
        let (lease, generation) = (answer.serial, answer.generation);
        let settle = millis(call.node.settings.settle);
        let fill = link
            .on_entry(call.id, Op::Fill { lease, found: state == State::Value, answer, settle });
        let asked = call.node.now();
        let reply =
            call.node.ask(vec![fill], &mut call.budget).await.and_then(|mut replies| replies.pop());
        let counters = &call.state.counters;
        let Some(reply) = reply else {
            counters.l2_stores_failed.bump();
            return Stored::Bypassed;
        };
        // Stored or refused, the lease has ended.
        *flight.lease.lock() = None;
        if reply.granted {
            counters.l2_stores_accepted.bump();
            call.fill_from(&reply, asked, flight, row);
            Stored::Yes
        } else {
            counters.l2_stores_rejected.bump();
            call.state.count_fill(false);
            Stored::Not(call.open(&reply.record, generation))
        }
    }
}

enum Stored {
    /// In L2, and in L1 if the claim stands.
    Yes,
    /// In neither tier. With L2's answer, if it has one instead.
    Not(Option<SharedRow>),
    /// L2 had no say, so the claim alone decides about L1.
    Bypassed,
}
