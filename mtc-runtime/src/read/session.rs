//! One call's dealings with L2: the time that they have taken, and the generations and marks that it has heard.

use foldhash::HashMap;
use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    local::RegionState,
    protocol::{Id, Moment, RESUMPTION_PAUSE, State, Token, resumed_ago},
    shared::{Call, Lane, Replies, SharedCache},
    store::{Command, Reply},
};

pub(super) struct L2Session {
    began: Moment,
    pub spent: Duration,
    has_timed_out: bool,
    /// About when the last of the generations that it has heard came back from a suspension.
    resumed_at: Moment,
    /// Whether a request for the leases of its present flights has left the node.
    pub was_sent: Option<Arc<AtomicBool>>,
    /// Its leave to load without L2, because the queue was full.
    pub overflow: Option<OwnedSemaphorePermit>,
    /// What L2 last said before the body: the generations of parts and of tags, and the write marks of keys.
    tokens: HashMap<Id, (Token, State)>,
    /// Every server that has answered the call was still a primary at this moment.
    as_of: Moment,
}

impl L2Session {
    pub fn new(began: Moment) -> Self {
        let (spent, has_timed_out, resumed_at, was_sent, overflow, tokens) = Default::default();
        Self {
            began,
            spent,
            has_timed_out,
            resumed_at,
            was_sent,
            overflow,
            tokens,
            as_of: Moment::NEVER,
        }
    }

    pub async fn send(
        &mut self,
        shared: &Arc<SharedCache>,
        region: &Arc<RegionState>,
        lane: Lane,
        commands: Vec<Command>,
    ) -> Replies {
        if self.has_timed_out {
            return vec![None; commands.len()];
        }
        let was_sent = self.was_sent.as_ref();
        let call = Call { region: Some(region), was_sent, ..Call::new(lane, self.began) };
        let (replies, timing) = shared.ask_timed(call, commands).await;
        self.spent += timing.took.inspect(|took| region.histograms.l2(*took)).unwrap_or_default();
        self.has_timed_out = timing.has_timed_out;
        for age in
            replies.iter().flatten().filter_map(|reply| resumed_ago(&reply.record, reply.now))
        {
            self.resumed_at = self.resumed_at.max(shared.now() - age);
        }
        self.as_of =
            replies.iter().flatten().map(|reply| reply.as_of).fold(self.as_of, Moment::min);
        replies
    }

    pub fn as_of(&self) -> Moment {
        self.as_of
    }

    /// Whether an entry that was `asked` for then may be one that a replay has fenced since, with a generation
    /// that has come back after that. Half of the pause is left for the error in the estimate.
    pub fn may_span_a_resumption(&self, asked: Moment) -> bool {
        self.resumed_at > asked + RESUMPTION_PAUSE / 2
    }

    pub fn is_new(&self) -> bool {
        self.tokens.is_empty()
    }

    pub fn token(&self, id: Id) -> Option<Token> {
        self.tokens.get(&id).map(|(token, _)| *token)
    }

    /// Whether L2 has said that it knows nothing of the key.
    pub fn is_absent(&self, key: Id) -> bool {
        self.tokens.get(&key).is_some_and(|(_, state)| *state == State::Absent)
    }

    pub fn note(&mut self, id: Id, reply: Option<&Reply>) {
        match reply.map(|reply| &reply.record) {
            Some(record) => self.tokens.insert(id, (record.token(), record.state)),
            None => self.tokens.remove(&id),
        };
    }

    /// A key that was leased in an earlier round still needs the generation of its part of `region`.
    pub fn forget_all_but(&mut self, region: Id) {
        self.tokens.retain(|id, _| id.short() == region.short());
    }
}
