//! The state of one call's keys, from their miss in L1 to their answers.

use smallvec::SmallVec;
use std::{any::Any, sync::Arc};

use super::{
    LeaderLiveness, Options, Policy, Reader, Route, Waiter,
    flights::{Flight, Lead, Outcome},
    nesting::{self, Nesting},
    session::L2Session,
    store::Unstored,
    validate::Outdated,
};
use crate::{
    codec::{AnyCodec, Measure, Sealed, Shape, Unstorable},
    key::Encoded,
    local::{Entry, Identity, Provenance, RegionState, SharedRow},
    protocol::{Etag, Id, Moment, Origin, Target, Token},
    runtime::Timer,
    telemetry::{Tier, Trace},
};

/// A call that has seen two loads fail runs its own beside any others.
const MOST_SETBACKS: u32 = 2 * FAILURE;
pub(super) const FAILURE: u32 = 16;

/// Most calls have one key.
pub(crate) type Places = SmallVec<[usize; 2]>;

/// What a region's types can do. Each row that it is given is of those types.
pub(crate) trait RowType: Sync {
    /// False if its values never go to L2.
    fn is_shared(&self) -> bool;

    /// The row of `key`'s key with the value that `sealed` holds.
    fn open(&self, codec: &AnyCodec, key: &SharedRow, sealed: &[u8]) -> Option<(SharedRow, Shape)>;

    fn seal(
        &self,
        codec: &AnyCodec,
        row: &SharedRow,
        measure: Measure,
        most: usize,
    ) -> Result<Sealed, Unstorable>;

    fn measure_row(&self, row: &SharedRow) -> Option<Measure>;

    /// `None` if its values cannot be compared.
    fn equal(&self, one: &SharedRow, other: &SharedRow) -> Option<bool>;
}

#[expect(clippy::struct_excessive_bools, reason = "none depends on another")]
pub(crate) struct Fetch {
    pub reader: Arc<Reader>,
    pub region: Arc<RegionState>,
    pub rows: &'static dyn RowType,
    pub options: Options,
    /// Whether the method has a way to say "no row" other than its body.
    pub can_say_none: bool,
    /// Whether the caller blocks its thread while it waits.
    pub blocking: bool,
    /// Whether every answer has to be checked against this call's own body.
    pub verifies: bool,
    pub trace: Trace,
    pub(super) wanted: SmallVec<[Wanted; 1]>,
    /// One is out of its place while its hook runs.
    pub(super) policies: Vec<Option<Box<dyn Policy>>>,
    /// The tags that are known before the body.
    pub(super) tags: Vec<Target>,
    /// Whether its tags can be cached, once it has its options.
    pub(super) cacheable: Option<bool>,
    /// Whether the call also has a key that is never cached, and so has to run its body.
    pub(super) has_uncached_key: bool,
    pub(super) nesting: Nesting,
    pub(super) l2: L2Session,
    pub(super) lead: Option<Lead>,
    pub(super) setbacks: u32,
    pub(super) began: Moment,
    /// How far the node trusted its feed before the call asked L2.
    pub(super) feed_until: Moment,
    pub(super) load_began: Moment,
    pub(super) load_ended: Moment,
    /// Whether it runs in a task that nobody waits for.
    pub(super) detached: bool,
    /// What a policy has it hold until the body ends.
    pub(super) load_guard: Option<Box<dyn Any + Send + Sync>>,
    /// Ends at the deadline.
    pub(super) timer: Option<Timer>,
}

pub(super) struct Wanted {
    /// The key, as a row without a value.
    pub key: SharedRow,
    pub id: Id,
    /// The tag that it shares with equal keys that have other ids.
    pub equals: Option<Box<Target>>,
    pub key_size: usize,
    pub slot: u64,
    /// Set if this call leads the key.
    pub flight: Option<Arc<Flight>>,
    pub stage: Stage,
    /// The serial of an answer in L2 that this call cannot use.
    pub unusable: Token,
    /// The serial of an answer that its dependencies have made void. They need no second check.
    pub outdated: Option<Box<(Token, Outdated)>>,
    /// The floor that L2 had at the lookup, and when it lapses. It holds for this load however late that is stored.
    pub floor: Option<(i64, Moment)>,
    /// Whether L2 has failed to answer for it.
    pub unreached: bool,
    /// A valid answer, for which the body runs all the same.
    pub fallback: Option<SharedRow>,
    /// A value that L2 still keeps past its end.
    pub expired: Option<Arc<Entry>>,
    /// An answer from L2 that the call's options do not accept.
    pub skipped: Option<Box<Entry>>,
    /// An answer from a build that is not trusted yet, to compare with what the body finds.
    pub unverified: Option<Box<(Origin, Option<Shape>)>>,
    pub unstored: Option<Box<Unstored>>,
    /// That of its answer or fallback, if the call is nested and that is an entry's.
    pub provenance: Option<Box<Provenance>>,
}

pub(super) enum Stage {
    Open,
    /// Another call holds this lease.
    Blocked(Token),
    /// The body has to load it, and may store it under this lease. Without one it bypasses L2.
    Load(Option<Token>),
    /// The cache has answered, and the body runs all the same: for a check, or to say "no row".
    Check,
    /// The body runs without the cache's being asked. The key is here for the enclosing body to depend on.
    Bypass,
    Answered(SharedRow),
}

impl Fetch {
    pub fn new(
        reader: &Arc<Reader>,
        region: &Arc<RegionState>,
        rows: &'static dyn RowType,
        route: Route,
    ) -> Box<Self> {
        let began = reader.runtime.now();
        Box::new(Self {
            reader: Arc::clone(reader),
            region: Arc::clone(region),
            rows,
            options: Options::new(),
            can_say_none: true,
            blocking: false,
            verifies: route == Route::Verify,
            trace: Trace::default(),
            wanted: SmallVec::new(),
            policies: Vec::new(),
            tags: Vec::new(),
            cacheable: None,
            has_uncached_key: false,
            nesting: Nesting::new(route),
            l2: L2Session::new(began),
            lead: None,
            setbacks: 0,
            began,
            feed_until: reader.local.trust().feed_until,
            load_began: began,
            load_ended: began,
            detached: false,
            load_guard: None,
            timer: None,
        })
    }

    /// Adds a key and gives its place, unless it is one that is never cached.
    pub fn want(&mut self, key: SharedRow, encoded: Option<&Encoded>, slot: u64) -> Option<usize> {
        let identity = self.reader.local.identify(&self.region, encoded);
        self.has_uncached_key |= identity.is_err();
        let Identity { id, equals, size: key_size } = identity.ok()?;
        let equals = equals.map(|equals| Box::new(self.reader.local.equal_keys().target(equals)));
        let (flight, unusable, unreached, fallback, expired, skipped, unverified, unstored) =
            Default::default();
        let stage = if nesting::must_bypass(self, id) { Stage::Bypass } else { Stage::Open };
        if matches!(stage, Stage::Bypass) && !self.nesting.bypasses {
            self.region.counters.bypassed.bump();
        }
        self.wanted.push(Wanted {
            key,
            id,
            equals,
            key_size,
            slot,
            flight,
            stage,
            unusable,
            outdated: None,
            floor: None,
            unreached,
            fallback,
            expired,
            skipped,
            unverified,
            unstored,
            provenance: None,
        });
        Some(self.wanted.len() - 1)
    }

    /// Whether it has keys, and none of them for the cache to answer or to store.
    pub fn bypasses(&self) -> bool {
        !self.wanted.is_empty()
            && self.wanted.iter().all(|wanted| matches!(wanted.stage, Stage::Bypass))
    }

    /// No entry may be built from the call's answer.
    pub fn keep_out_of_entries(&mut self) {
        self.nesting.is_uncacheable = true;
    }

    pub fn waiter(&mut self) -> &Arc<Waiter> {
        self.nesting.waiter()
    }

    pub fn set_policies(&mut self, policies: Vec<Box<dyn Policy>>) {
        self.policies = policies.into_iter().map(Some).collect();
    }

    /// Tells whether the call's tags can be cached.
    pub(super) fn take_options(&mut self, options: &Options) -> bool {
        if (!self.wanted.is_empty() || self.region.settings.trace_hits) && !self.bypasses() {
            self.trace.begin(self.region.name);
        }
        self.options = options.clone();
        self.options.start_ttl(self.began);
        let labels = std::mem::take(&mut self.options.tags);
        let tags = self.reader.local.tags(&self.region, [], &labels);
        self.nesting.is_uncacheable |= tags.is_none();
        *self.cacheable.insert(tags.map(|tags| self.tags = tags).is_some())
    }

    pub fn now(&self) -> Moment {
        self.reader.runtime.now()
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.wanted.iter().map(|wanted| wanted.id)
    }

    /// The key, as a row without a value.
    pub fn key(&self, place: usize) -> &SharedRow {
        &self.wanted[place].key
    }

    pub fn id(&self, place: usize) -> Id {
        self.wanted[place].id
    }

    /// The region's part that a key's entry depends on.
    pub(super) fn part(&self, place: usize) -> Id {
        self.reader.local.partitions().part(self.region.id, self.id(place))
    }

    pub fn partition(&self, place: usize) -> usize {
        self.reader.local.partitions().of(self.id(place))
    }

    /// The tags that a key's entry is known to get, before the body.
    pub(super) fn early_tags(&self, place: usize) -> impl Iterator<Item = Target> {
        self.tags.iter().chain(self.wanted[place].equals.as_deref()).copied()
    }

    /// [`early_tags`](Self::early_tags) of several keys, each once.
    pub(super) fn early_tags_of(&self, places: &[usize]) -> Vec<Target> {
        let equals = places.iter().filter_map(|place| self.wanted[*place].equals.as_deref());
        let mut tags: Vec<_> = self.tags.iter().chain(equals).copied().collect();
        tags.sort_unstable();
        tags.dedup();
        tags
    }

    /// The ids of the generations that these tags stand for, each once.
    pub(super) fn ids_of(&self, tags: impl IntoIterator<Item = Target>) -> Vec<Id> {
        let partitions = self.reader.local.partitions();
        let mut ids: Vec<_> = tags.into_iter().flat_map(|tag| partitions.ids(tag)).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The state of a key or a tag, as L2 has told it to this call.
    pub(super) fn etag(&self, member: Target) -> Option<Etag> {
        let [own, whole] = self.reader.local.partitions().ids(member);
        Some(Etag::new(self.l2.token(own)?, self.l2.token(whole)?))
    }

    pub(super) fn places(&self, wanted: impl Fn(&Stage) -> bool) -> Places {
        (0..self.wanted.len()).filter(|place| wanted(&self.wanted[*place].stage)).collect()
    }

    pub fn unanswered(&self) -> Places {
        self.places(|stage| !matches!(stage, Stage::Answered(_)))
    }

    /// Whether the body runs for the key without its answer being stored.
    pub fn is_checking(&self, place: usize) -> bool {
        matches!(self.wanted[place].stage, Stage::Check | Stage::Bypass)
    }

    /// Whether the call still waits for others' loads.
    pub fn is_patient(&self) -> bool {
        self.setbacks < MOST_SETBACKS
            && self.least_end() != Moment::NEVER
            && self.now() < self.patient_until()
    }

    pub(super) fn stop_waiting(&mut self) {
        self.setbacks = MOST_SETBACKS;
    }

    /// A cached answer that ends earlier is of no use to the call.
    pub(super) fn least_end(&self) -> Moment {
        let life = self.nesting.least_life;
        if life.is_zero() { Moment::default() } else { self.began + life }
    }

    pub(super) fn patient_until(&self) -> Moment {
        self.began + self.region.settings.load_wait
    }

    pub(super) fn accepts(&self, entry: &Entry) -> bool {
        entry.ends >= self.least_end()
            && self.options.accepts(entry.traits(), entry.version, || &entry.tag_kinds)
    }

    pub(super) fn liveness(&self) -> Option<Arc<LeaderLiveness>> {
        self.lead.as_ref().map(|lead| Arc::clone(&lead.group.liveness))
    }

    /// Gives up its flights, so that it can join or lead anew.
    pub(super) fn stop_leading(&mut self) {
        self.lead = None;
        for place in
            self.places(|stage| !matches!(stage, Stage::Answered(_) | Stage::Check | Stage::Bypass))
        {
            self.wanted[place].stage = Stage::Open;
        }
    }

    /// There is nothing to store or to share.
    pub fn fail_flights(&self) {
        if let Some(lead) = &self.lead {
            lead.end_all(&Outcome::Failed);
        }
    }

    pub fn fallback(&self, place: usize) -> Option<&SharedRow> {
        self.wanted[place].fallback.as_ref()
    }

    pub fn expired(&self, place: usize) -> Option<&Entry> {
        self.wanted[place].expired.as_deref()
    }

    /// Tells whether the key had a fallback, which is now its answer.
    pub fn take_fallback(&mut self, place: usize) -> bool {
        let fallback = self.wanted[place].fallback.take();
        fallback.map(|row| self.answer_alone(place, row)).is_some()
    }

    /// Answers a key for this call only, and lets its flight and lease go.
    pub fn answer_alone(&mut self, place: usize, row: SharedRow) {
        self.wanted[place].stage = Stage::Answered(row);
        self.reader.flights.end(self.wanted[place].flight.as_slice(), &Outcome::Abandoned);
    }

    /// Notes where a key's answer or fallback is from.
    pub(super) fn note_use(&mut self, place: usize, provenance: impl FnOnce() -> Provenance) {
        if self.nesting.is_nested() {
            self.wanted[place].provenance = Some(Box::new(provenance()));
        }
    }

    /// Answers a key that this call leads, and with it the key's waiters.
    pub(super) fn share(&mut self, place: usize, entry: Entry) {
        self.note_use(place, || entry.provenance());
        let wanted = &mut self.wanted[place];
        wanted.stage = Stage::Answered(Arc::clone(&entry.row));
        if let Some(flight) = &wanted.flight {
            let _ = flight.outcome.set(Outcome::Answered(entry));
        }
    }

    /// [`share`](Self::share), and into L1 if no write has come since the flight began.
    pub(super) fn keep(&mut self, place: usize, entry: Entry) {
        let (region, slot) = (&self.region, self.wanted[place].slot);
        let fits = region.l1.entries().is_some() && region.is_current(entry.stamp());
        region.count_fill(fits && region.l1.fill(slot, &entry, self.now()));
        self.share(place, entry);
    }

    /// Notes in the span that a change of `dependency` has caused a miss.
    pub(super) fn trace_cause(&self, dependency: Target) {
        if !self.trace.span.is_disabled() {
            let region = self.reader.local.region(dependency.region());
            self.trace.missed_for(region.map(|region| region.name), &dependency.id().to_text());
        }
    }

    pub(super) fn count_shared(&mut self) {
        self.region.counters.coalesced.bump();
        self.trace.answered_by(Tier::Shared);
    }

    pub fn answer(&self, place: usize) -> Option<&SharedRow> {
        if let Stage::Answered(row) = &self.wanted[place].stage { Some(row) } else { None }
    }

    /// What the body found, even if a write overtook it.
    pub fn own_answer(&self, place: usize) -> Option<&SharedRow> {
        self.wanted[place].unstored.as_ref().map(|unstored| &unstored.row)
    }

    /// Whether the call is done, in which case it lets go of its flights.
    pub fn finish_if_answered(&mut self) -> bool {
        let answered = self.wanted.iter().all(|wanted| matches!(wanted.stage, Stage::Answered(_)));
        self.lead.take_if(|_| answered);
        answered
    }

    /// [`answer`](Self::answer) for a call that is done. It keeps no other hold on the row.
    pub fn take_answer(&mut self, place: usize) -> Option<SharedRow> {
        let wanted = &mut self.wanted[place];
        (wanted.flight, wanted.fallback) = (None, None);
        if let Stage::Answered(row) = std::mem::replace(&mut wanted.stage, Stage::Open) {
            Some(row)
        } else {
            None
        }
    }

    /// The key as a row without a value, if the writes of its own id alone can give it a row.
    #[cfg(feature = "bloom")]
    pub fn absence(&self, place: usize) -> Option<&SharedRow> {
        let wanted = &self.wanted[place];
        let is_plain = wanted.equals.is_none() && self.options.may_filter() && self.can_say_none;
        is_plain.then_some(&wanted.key)
    }

    /// What L2 last said the generation of the key's part of the region was.
    #[cfg(feature = "bloom")]
    pub fn generation(&self, place: usize) -> Option<Token> {
        self.l2.token(self.part(place))
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        nesting::report(self);
    }
}
