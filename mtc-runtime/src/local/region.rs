//! What a node keeps for one region, or for one kind of tag.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::{
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{EntryStore, RegionCache, hints::LookupHints, origins::Origins};
use crate::{
    codec::{Sealed, Unstorable},
    protocol::{Id, Moment, Stamp, Target, Token, Trust},
    settings::{RegionSettings, RegionSpec, Role, Settings},
    store::Reply,
    telemetry::{Counter, Histograms, RegionCounters, RegionStats, ThreadCounter},
};

pub(crate) struct RegionState {
    pub name: &'static str,
    pub role: Role,
    pub location: &'static Location<'static>,
    pub id: Id,
    /// The id of no key. A write of it says that a row may have come whose key nobody knows.
    pub unknown_row: Id,
    /// Whether a feed invalidates it.
    pub is_followed: bool,
    pub settings: RegionSettings,
    pub l1: RegionCache,
    pub origins: Origins,
    pub hints: LookupHints,
    pub counters: RegionCounters,
    pub histograms: Histograms,
    pub l1_hits: ThreadCounter,
    /// Numbers the hits, to sample some.
    pub draws: ThreadCounter,
    pub load_nanos: Counter,
    has_nested_reads: AtomicBool,
    /// With a number that rises whenever an epoch ends.
    generations: Mutex<(u32, Generations)>,
}

/// By partition. A copy is cheap, and stays as it was.
pub(crate) type Generations = Arc<HashMap<usize, Generation>>;

/// The generation of a region's part in L2 when this node last heard. An outdated one is safe to stamp an
/// answer with: it makes the answer a miss.
#[derive(Clone, Copy)]
pub(crate) struct Generation {
    pub token: Token,
    pub heard_at: Moment,
    /// From then on, the clear that began it is more than `settle` ago.
    pub settles_at: Moment,
}

impl RegionState {
    pub(super) fn new(
        app: &str,
        spec: &RegionSpec,
        settings: &RegionSettings,
        node: &Settings,
        l1: RegionCache,
    ) -> Self {
        let RegionSpec { name, role, location, .. } = *spec;
        let id = spec.id(app);
        let (hints, counters, l1_hits, draws, load_nanos, generations) = Default::default();
        Self {
            name,
            role,
            location,
            id,
            unknown_row: Id::key(app, name, &[]),
            is_followed: node.followed.contains(&id),
            settings: *settings,
            l1,
            origins: Origins::new(name, spec.origin(node.build)),
            hints,
            counters,
            histograms: Histograms::new(name, role),
            l1_hits,
            draws,
            load_nanos,
            has_nested_reads: false.into(),
            generations,
        }
    }

    /// See [`Stamp::valid_until`].
    #[inline]
    pub fn valid_until(&self, stamp: Stamp, trust: &Trust) -> Option<Moment> {
        self.own(stamp).valid_until(trust, self.l1.epoch(stamp.partition))
    }

    /// Adds what follows from its being an answer of this region.
    #[inline]
    pub fn own<'a>(&self, stamp: Stamp<'a>) -> Stamp<'a> {
        Stamp { is_followed: stamp.is_followed || self.is_followed, ..stamp }
    }

    /// Whether no clear, resync or write of a dependency has voided an answer.
    pub fn is_current(&self, stamp: Stamp) -> bool {
        stamp.is_current(self.l1.epoch(stamp.partition))
    }

    /// Whether this node has seen one of its entries built from other reads.
    pub fn is_composed(&self) -> bool {
        self.has_nested_reads.load(Relaxed)
    }

    pub fn note_composed(&self) {
        if !self.is_composed() {
            self.has_nested_reads.store(true, Relaxed);
        }
    }

    pub fn generations(&self) -> Generations {
        Arc::clone(&self.generations.lock().1)
    }

    /// For [`learn`](Self::learn).
    pub fn epochs_ended(&self) -> u32 {
        self.generations.lock().0
    }

    /// Takes the generation from a reply to a request, which was made when that many epochs had `ended`.
    pub fn learn(&self, partition: usize, reply: &Reply, ended: u32, now: Moment) -> Generation {
        let unsettled = Duration::from_millis(reply.record.settles_at.saturating_sub(reply.now));
        let heard = Generation {
            token: reply.record.generation,
            heard_at: now,
            settles_at: now + unsettled,
        };
        let mut known = self.generations.lock();
        if ended == known.0 {
            Arc::make_mut(&mut known.1).insert(partition, heard);
        }
        heard
    }

    /// Voids the region's keys in these partitions on this node. Whoever sees the new epoch sees the new
    /// generation, if they were `cleared`.
    pub(super) fn begin_epoch(&self, partitions: &[usize], cleared: Option<Generation>) {
        {
            let (ended, known) = &mut *self.generations.lock();
            let known = Arc::make_mut(known);
            for partition in partitions {
                match cleared {
                    Some(cleared) => known.insert(*partition, cleared),
                    None => known.remove(partition),
                };
            }
            *ended = ended.wrapping_add(1);
            self.l1.end_epoch(partitions);
        }
        self.hints.note_clear();
        self.l1.clean_up_epoch();
    }

    /// What stands for all of its keys.
    pub fn whole(&self) -> Target {
        self.target(self.id).whole()
    }

    pub fn target(&self, key: Id) -> Target {
        match self.role {
            Role::Tag => Target::Tag { kind: self.id, tag: key },
            _ => Target::Key { region: self.id, key },
        }
    }

    pub(super) fn forget(&self, target: Target) {
        self.hints.note_write(target.id());
        match target {
            Target::Region { .. } => {
                let partitions = self.l1.partitions();
                let parts = partitions.split(target).map(|part| partitions.of(part.id()));
                self.begin_epoch(&parts.collect::<Vec<_>>(), None);
            }
            Target::Key { key, .. } if key == self.unknown_row => self.l1.lose_track(),
            Target::Key { key, .. } if self.l1.revoke(key) => {
                self.counters.l1_invalidations_applied.bump();
            }
            Target::Key { .. } | Target::Tag { .. } => {
                self.counters.l1_invalidations_skipped.bump();
            }
        }
    }

    pub fn count_fill(&self, filled: bool) {
        if filled {
            self.counters.l1_fills_applied.bump();
        } else if self.l1.entries().is_some() {
            self.counters.l1_fills_skipped.bump();
        }
    }

    /// Counts a value that was to go to L2, and gives its bytes if it can.
    pub fn count_sealed(&self, sealed: Result<Sealed, Unstorable>) -> Option<Sealed> {
        sealed
            .inspect(|sealed| self.histograms.value_size(sealed.bytes.len()))
            .inspect(|sealed| self.hints.note_entry_len(sealed.bytes.len()))
            .inspect_err(|cause| self.count_unstorable(*cause))
            .ok()
    }

    pub fn count_unstorable(&self, cause: Unstorable) {
        if matches!(cause, Unstorable::Changed | Unstorable::NotDecoded) {
            self.origins.note_loss();
        }
        if self.counters.unstorable_values.add(1) == 0 {
            tracing::warn!(region = self.name, "a value was kept out of L2: {cause}");
        }
    }

    pub fn stats(&self) -> RegionStats {
        let l1 = self.l1.entries();
        RegionStats {
            l1_hits: self.l1_hits.get(),
            l1_evictions: l1.map_or(0, EntryStore::tidy),
            l1_size: l1.map_or(0, EntryStore::len) as u64,
            l1_bytes: l1.map_or(0, EntryStore::bytes),
            load_time: Duration::from_nanos(self.load_nanos.get()),
            ..self.counters.snapshot()
        }
    }
}
