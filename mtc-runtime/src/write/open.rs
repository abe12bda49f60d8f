//! A write, from before its body until it knows what to tell the cache.

use bytes::Bytes;
use smallvec::SmallVec;
use std::{sync::Arc, time::Duration};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    OpenIntent, OwnAnswer, Report, Scope, WriteQueue,
    outgoing::{self, Outgoing},
};
use crate::{
    key::Encoded,
    local::{
        Entry, Generation, Generations, Identity, RegionState, SharedRow, Size, Uncacheable,
        WriteStart,
    },
    protocol::{
        Answer, Change, Envelope, Etag, Id, Marks, Moment, Since, State, TagKinds, Target, Token,
        millis,
    },
    shared::SharedCache,
    store::{Command, PlainLookup, Reply},
};

/// L2 may have lost a generation, and a node that only writes would never find out. So it asks again after this.
const GENERATION_CHECK: Duration = Duration::from_secs(1);

/// What a write knows of itself before its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Keys,
    /// Its key comes from `ret`, and no entry has a row for it.
    NewRow,
    /// It clears the region, or its key comes from `ret`.
    Region,
    /// It has no body: the caller has made it already, within the last `settle`.
    AlreadyMade,
}

/// What was true before the database was written.
pub struct OpenWrite {
    queue: Arc<WriteQueue>,
    region: Arc<RegionState>,
    scope: Option<Arc<Scope>>,
    reach: Reach,
    /// Those of the keys that can be cached.
    keys: Vec<Identity>,
    /// Whether a key may be equal to any other.
    unforeseen: bool,
    began: Moment,
    /// `None` if the write may not store an answer.
    storing: Option<Storing>,
    intent: Option<OpenIntent>,
    /// Whether the body may have run.
    has_started: bool,
    /// Whether it has waited for L2 in vain once, and so does not again.
    has_timed_out: bool,
    token: TaskTrackerToken,
}

/// What a write has to know from before its body, to store an answer.
struct Storing {
    epochs_ended: u32,
    /// A clear while the body runs then voids the answer.
    generations: Generations,
    /// The partitions whose generations it asks for.
    asked: Vec<usize>,
    /// The key that it looks at, and what it saw.
    seen: Option<(Id, Since)>,
    start: WriteStart,
}

/// The row that a write has stored or deleted.
pub(crate) struct Answered {
    pub row: SharedRow,
    pub slot: u64,
    /// The value's bytes for L2, and its memory.
    pub sealed: Bytes,
    pub size: usize,
    /// When the attribute's own `ttl` ends.
    pub until: Option<Moment>,
}

/// A write whose body has returned.
#[derive(Default)]
pub struct Ended {
    writes: Vec<Outgoing>,
    has_timed_out: bool,
}

impl Ended {
    /// Starts the delivery of a method's writes, all in one round trip. The future only waits for it.
    pub(crate) fn send_all<const N: usize>(all: [Self; N]) -> impl Future<Output = ()> + use<N> {
        let has_timed_out = all.iter().any(|ended| ended.has_timed_out);
        outgoing::send(
            all.into_iter().flat_map(|mut ended| std::mem::take(&mut ended.writes)).collect(),
            has_timed_out,
        )
    }
}

impl Drop for Ended {
    /// A later write of the same method has panicked before they could go out together.
    fn drop(&mut self) {
        outgoing::send_in_doubt(std::mem::take(&mut self.writes));
    }
}

impl OpenWrite {
    pub(crate) fn new(queue: &Arc<WriteQueue>, region: &Arc<RegionState>, reach: Reach) -> Self {
        Self {
            queue: Arc::clone(queue),
            region: Arc::clone(region),
            scope: Scope::current(),
            reach,
            keys: Vec::new(),
            unforeseen: false,
            began: queue.runtime.now(),
            storing: None,
            intent: None,
            has_started: reach == Reach::AlreadyMade,
            has_timed_out: false,
            token: queue.open.token(),
        }
    }

    pub(super) fn queue(&self) -> &Arc<WriteQueue> {
        &self.queue
    }

    pub(super) fn start(&mut self) {
        self.has_started = true;
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(super) fn scope(&self) -> Option<Arc<Scope>> {
        self.scope.clone()
    }

    pub(crate) fn region(&self) -> &RegionState {
        &self.region
    }

    pub(crate) fn now(&self) -> Moment {
        self.queue.runtime.now()
    }

    pub(crate) fn has_l2(&self) -> bool {
        self.queue.shared.is_some()
    }

    pub(crate) fn set_keys(&mut self, keys: impl Iterator<Item = Option<Encoded>>) {
        self.keys.clear();
        for key in keys {
            match self.queue.local.identify(&self.region, key.as_ref()) {
                Ok(identity) => self.keys.push(identity),
                Err(reason) => self.unforeseen |= reason == Uncacheable::Unforeseen,
            }
        }
        self.keys.sort_unstable_by_key(|key| key.id);
        self.keys.dedup_by_key(|key| key.id);
    }

    /// A write stores nothing in a transaction, which may yet be rolled back. Nor does one whose key has
    /// equals: it would invalidate their tag, and with it its own answer. Nor one in a region that is built
    /// from other reads, as its answer would lack their dependencies.
    pub(crate) fn prepare_to_store(&mut self) {
        if self.scope.is_some()
            || self.region.is_composed()
            || self.queue.runtime.is_closed()
            || self.keys.iter().any(|key| key.equals.is_some())
        {
            return;
        }
        let (epochs_ended, generations) = (self.region.epochs_ended(), self.region.generations());
        let start = match self.reach {
            _ if self.has_l2() => WriteStart::Unknown,
            Reach::AlreadyMade => WriteStart::Unknown,
            _ => self.region.l1.arbiter().start(),
        };
        let key = self.keys.first().filter(|_| self.reach == Reach::Keys);
        let seen = key.map(|key| (key.id, Since::UNKNOWN));
        self.storing = Some(Storing { epochs_ended, generations, asked: Vec::new(), seen, start });
    }

    /// Its first key that can be cached.
    pub(crate) fn key(&self) -> Option<Id> {
        self.keys.first().map(|key| key.id)
    }

    /// What its intent names.
    pub(super) fn intended(&self) -> SmallVec<[Target; 1]> {
        match self.reach {
            Reach::Keys => self.targets(false).map(|(_, target)| target).collect(),
            Reach::NewRow => [self.region.target(self.region.unknown_row)].into(),
            Reach::Region => [self.region.whole()].into(),
            Reach::AlreadyMade => SmallVec::new(),
        }
    }

    pub(super) fn keep(&mut self, intent: OpenIntent) {
        self.intent = Some(intent);
    }

    /// Asks for the generations that it lacks, and then for its key's marks.
    pub(super) fn add_lookups(&mut self, shared: &SharedCache, commands: &mut Vec<Command>) {
        let (Some(storing), partitions) = (&mut self.storing, self.queue.local.partitions()) else {
            return;
        };
        // A key that comes from `ret` may be in any partition.
        let wanted = self
            .keys
            .first()
            .map(|key| partitions.of(key.id))
            .map_or(0..partitions.count(), |at| at..at + 1);
        let is_recent = |known: &Generation| self.began <= known.heard_at + GENERATION_CHECK;
        storing
            .asked
            .extend(wanted.filter(|at| !storing.generations.get(at).is_some_and(is_recent)));
        commands.extend(storing.asked.iter().map(|at| {
            let plain_lookup = storing.generations.contains_key(at).then_some(PlainLookup::Get);
            Command { plain_lookup, ..shared.commands().generation(&self.region, *at) }
        }));
        commands.extend(storing.seen.map(|(id, _)| shared.commands().begin(id)));
    }

    /// Takes the replies to [`add_lookups`](Self::add_lookups).
    pub(super) fn begun(&mut self, replies: &[Option<Reply>], has_timed_out: bool) {
        let (now, mut replies) = (self.now(), replies.iter());
        self.has_timed_out = has_timed_out;
        let Some(Storing { epochs_ended, generations, asked, seen, .. }) = &mut self.storing else {
            return;
        };
        for (&partition, reply) in asked.iter().zip(&mut replies) {
            let heard =
                reply.as_ref().map(|reply| self.region.learn(partition, reply, *epochs_ended, now));
            Arc::make_mut(generations).extend(heard.map(|heard| (partition, heard)));
        }
        // It may be from before a recent clear.
        if self.reach == Reach::AlreadyMade
            && generations.values().any(|known| now < known.settles_at)
        {
            Arc::make_mut(generations).retain(|_, known| known.settles_at <= now);
        }
        if let (Some((_, since)), Some(Some(reply))) = (seen, replies.next()) {
            *since = reply.record.marks.map_or(Since::UNKNOWN, Marks::as_since);
        }
    }

    /// What an answer for the key is stamped with. `None` if the write may not store one.
    pub(crate) fn generation(&self) -> Option<Token> {
        let (key, storing) =
            (self.keys.first().filter(|key| key.equals.is_none())?, self.storing.as_ref()?);
        if !self.has_l2() {
            return Some(Token::NONE);
        }
        Some(storing.generations.get(&self.queue.local.partitions().of(key.id))?.token)
    }

    fn since(&self, key: Id, storing: &Storing) -> Since {
        let earliest = match (storing.seen, self.reach) {
            (Some((id, since)), _) if id == key => return since,
            (_, Reach::AlreadyMade) => self.began - self.queue.settings.settle,
            _ => self.began,
        };
        let partition = self.queue.local.partitions().of(key);
        let at = self
            .queue
            .shared
            .as_ref()
            .and_then(|shared| shared.router().time_before(partition, earliest));
        at.map_or(Since::UNKNOWN, |at| Since::Time { at, age: millis(self.now().since(earliest)) })
    }

    /// What L2 and this node's L1 are to hold, unless the write can only invalidate.
    pub(crate) fn answer(&self, version: i64, answered: Answered) -> Option<(Change, OwnAnswer)> {
        let Answered { row, slot, sealed, size, until } = answered;
        let (runtime, settings, now) = (&self.queue.runtime, &self.region.settings, self.now());
        let (key, generation, version) = (self.keys.first()?, self.generation()?, Some(version));
        let (state, ttl) = if row.has_value() {
            let ttl = until.map_or(settings.ttl, |until| until.since(now));
            (
                State::Value,
                Some(runtime.random().jittered(ttl, settings.ttl_jitter))
                    .filter(|ttl| !ttl.is_zero())?,
            )
        } else {
            (State::Tombstone, settings.tombstone_ttl)
        };
        let grace = settings.grace(state);
        let envelope = Envelope {
            origin: self.region.origins.own,
            not_after: until.map(|_| runtime.wall() + millis(ttl)),
            timed: until.is_some(),
            is_from_a_write: true,
            grace: millis(grace),
            ..Envelope::default()
        };
        let (serial, body) = (runtime.random().token(), envelope.around(&sealed));
        let answer = Answer { version, ttl: millis(ttl) + millis(grace), serial, generation, body };
        let (storing, mut claim) =
            (self.storing.as_ref()?, self.region.l1.claim(key.id, self.began));
        // After a clear or a gap since the write began, its answer is of a past epoch.
        if self.region.epochs_ended() != storing.epochs_ended {
            claim.epoch = claim.epoch.wrapping_sub(1);
        }
        let expires = now + ttl.min(settings.l1_ttl);
        let entry = Entry {
            claim,
            expires,
            ends: if self.has_l2() { now + ttl } else { expires },
            etag: Etag::NONE,
            grace,
            state,
            version,
            row,
            dependencies: None,
            tag_kinds: TagKinds::new(),
            timed: until.is_some(),
            size: Size::new(key.size, size, None),
        };
        let change = if state == State::Value { Change::Put } else { Change::Delete };
        Some((
            change(answer, self.since(key.id, storing)),
            OwnAnswer { slot, entry, start: storing.start },
        ))
    }

    /// The body has succeeded. `change` and `own` are for a write of one key.
    pub(crate) fn succeed(
        mut self,
        change: Change,
        own: Option<OwnAnswer>,
        clears: bool,
        transactional: bool,
    ) -> Ended {
        let mut writes = self.invalidations(clears);
        if let ([_], [only, ..]) = (&self.keys[..], &mut writes[..]) {
            (only.report.change, only.report.own) = (change, own);
        }
        if let Some(scope) = &self.scope {
            scope.hold(std::mem::take(&mut writes), false);
        } else if transactional {
            if self.region.counters.unscoped_writes.add(1) == 0 {
                tracing::warn!(
                    region = self.region.name,
                    "a `transactional` write ran outside a `transaction` scope, so the cache cannot \
                     tell when it commits; it invalidates now, and again until `max_commit_delay` has passed"
                );
            }
            outgoing::doubt(&mut writes);
        }
        Ended { writes, has_timed_out: self.has_timed_out }
    }

    /// The body failed, panicked or was cancelled, and the database may have changed all the same.
    pub(crate) fn fail(mut self, clears: bool) {
        let writes = self.invalidations(clears);
        match &self.scope {
            Some(scope) => scope.hold(writes, true),
            None => outgoing::send_in_doubt(writes),
        }
    }

    /// Likewise, for an insert whose key is unknown. No entry is wrong for long, but an existence filter
    /// would hide the row for good.
    pub(crate) fn fail_to_insert(mut self) {
        self.keys = vec![Identity { id: self.region.unknown_row, equals: None, size: 0 }];
        self.fail(false);
    }

    /// Each key, then their equals, and if it `clears`, the region.
    fn targets(&self, clears: bool) -> impl Iterator<Item = (&Arc<RegionState>, Target)> {
        let region = &self.region;
        let keys = self.keys.iter().map(move |key| (region, region.target(key.id)));
        let equals = self.keys.iter().filter_map(|key| key.equals).map(|tag| {
            let kind = self.queue.local.equal_keys();
            (kind, kind.target(tag))
        });
        keys.chain(equals).chain((clears || self.unforeseen).then(|| (region, region.whole())))
    }

    fn invalidations(&mut self, clears: bool) -> Vec<Outgoing> {
        let mut intent = self.intent.take();
        let invalidation = |(region, target)| {
            let mut report = Report::invalidation(Arc::clone(region), target, self.token.clone());
            report.intents.extend(intent.take());
            Outgoing { queue: Arc::clone(&self.queue), report }
        };
        self.targets(clears).map(invalidation).collect()
    }
}
