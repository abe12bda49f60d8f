//! This node's intents: which are open, where L2 has them, and which it has yet to be told to drop.

use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    protocol::{Declaration, Intent, IntentChanges, Moment, Partitions, Target, Token, millis},
    shared::SharedCache,
    store::Command,
};

/// A running write's intent falls due if it is not declared again for this long.
pub(super) const LAPSE: Duration = Duration::from_millis(1_500);
/// A little under the time between two rounds of upkeep.
const RENEW_AFTER: Duration = Duration::from_millis(400);
/// An intent that is not withdrawn only costs some invalidations.
const MOST_ENDED: usize = 200_000;
/// Keeps each script short.
const MOST_IN_COMMAND: usize = 1_000;

pub(super) struct Intents {
    partitions: Partitions,
    max_commit_delay: Duration,
    table: Arc<Mutex<Table>>,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, Entry>,
    last: u64,
    /// Each with the partition of the set that may still have it.
    ended: Vec<(usize, Intent)>,
}

struct Entry {
    id: Token,
    targets: SmallVec<[Target; 1]>,
    term: Term,
    /// Where it has been sent, whether or not it got there.
    sent: SmallVec<[(usize, Intent); 1]>,
    renew_at: Moment,
    /// A renewal may overtake the withdrawal in a report, so that one is not enough.
    was_renewed: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Term {
    Running,
    /// For a write that has failed. This node invalidates its target by `due`, and it may commit `until` then.
    Failed {
        due: Moment,
        until: Moment,
    },
}

/// Dropping it has the intent withdrawn, in the next round of upkeep.
pub(crate) struct OpenIntent {
    table: Arc<Mutex<Table>>,
    number: u64,
}

/// What to tell each set of intents, by its partition.
#[derive(Default)]
pub(super) struct Changes(BTreeMap<usize, IntentChanges>);

/// What a round of upkeep sends.
pub(super) struct Renewal {
    numbers: Vec<u64>,
    ended: Vec<(usize, Intent)>,
}

impl Changes {
    /// The declarations come first, as a failed write's intent takes over from a running one's.
    pub fn into_commands(self, shared: &SharedCache) -> Vec<Command> {
        let mut commands = Vec::new();
        for (home, IntentChanges { mut withdraw, mut declare, .. }) in self.0 {
            while !(declare.is_empty() && withdraw.is_empty()) {
                let declare = declare.split_off(declare.len().saturating_sub(MOST_IN_COMMAND));
                let room = MOST_IN_COMMAND - declare.len();
                let withdraw = withdraw.split_off(withdraw.len().saturating_sub(room));
                commands.push(
                    shared
                        .commands()
                        .intents(home, IntentChanges { withdraw, declare, claim: None }),
                );
            }
        }
        commands
    }

    fn withdraw(&mut self, sent: &[(usize, Intent)]) {
        for (home, intent) in sent {
            self.0.entry(*home).or_default().withdraw.push(*intent);
        }
    }
}

impl Intents {
    pub fn new(partitions: Partitions, max_commit_delay: Duration) -> Self {
        Self { partitions, max_commit_delay, table: Arc::default() }
    }

    /// The next round of upkeep declares it, unless [`declare`](Self::declare) has.
    pub fn open(&self, id: Token, targets: SmallVec<[Target; 1]>, term: Term) -> OpenIntent {
        let (sent, renew_at, was_renewed) = Default::default();
        let table = &mut *self.table.lock();
        table.last += 1;
        table.open.insert(table.last, Entry { id, targets, term, sent, renew_at, was_renewed });
        OpenIntent { table: Arc::clone(&self.table), number: table.last }
    }

    /// Tells whether each of its targets has a server that can be tried. Upkeep leaves it alone until
    /// [`keep_up`](Self::keep_up).
    pub fn declare(
        &self,
        intent: &OpenIntent,
        shared: &SharedCache,
        now: Moment,
        changes: &mut Changes,
    ) -> bool {
        let (homes, mut table) = (shared.homes(), self.table.lock());
        let Some(entry) = table.open.get_mut(&intent.number) else { return false };
        entry.renew_at = Moment::NEVER;
        self.place(entry, &homes, now, changes)
    }

    pub fn keep_up(&self, numbers: &[u64], declared: Moment) {
        let open = &mut self.table.lock().open;
        for number in numbers {
            open.entry(*number)
                .and_modify(|entry| entry.renew_at = entry.renew_at.min(declared + RENEW_AFTER));
        }
    }

    /// An intent goes to the server of its target, so that it depends on no other.
    fn place(
        &self,
        entry: &mut Entry,
        homes: &impl Fn(usize) -> Option<usize>,
        now: Moment,
        changes: &mut Changes,
    ) -> bool {
        let (due_in, rest) = match entry.term {
            Term::Running => (LAPSE, self.max_commit_delay),
            Term::Failed { due, until } => (due.since(now), until.since(due)),
        };
        let (due_in, repeats) = (millis(due_in), millis(rest).div_ceil(Intent::PERIOD).max(1));
        let (known, mut is_placed) = (entry.sent.len(), true);
        for &target in &entry.targets {
            let places =
                self.partitions.split(target).map(|part| homes(self.partitions.of(part.id())));
            let mut places: SmallVec<[_; 2]> = places.collect();
            places.sort_unstable();
            places.dedup();
            is_placed &= !places.contains(&None);
            for home in places.into_iter().flatten() {
                let intent = Intent { id: entry.id, target };
                changes.0.entry(home).or_default().declare.push(Declaration {
                    intent,
                    due_in,
                    repeats,
                });
                if !entry.sent[..known].contains(&(home, intent)) {
                    entry.sent.push((home, intent));
                }
            }
        }
        is_placed
    }

    /// For the round trip of a report, after its writes.
    pub fn withdraw(&self, intent: &OpenIntent, changes: &mut Changes) {
        self.table.lock().open.get(&intent.number).inspect(|entry| changes.withdraw(&entry.sent));
    }

    /// L2 has confirmed the withdrawal.
    pub fn withdrawn(&self, intent: &OpenIntent) {
        if let Some(entry) =
            self.table.lock().open.get_mut(&intent.number).filter(|entry| !entry.was_renewed)
        {
            entry.sent.clear();
            entry.targets.clear();
        }
    }

    pub fn was_sent(&self, intent: &OpenIntent) -> bool {
        self.table.lock().open.get(&intent.number).is_some_and(|entry| !entry.sent.is_empty())
    }

    /// L2 may have lost some.
    pub fn renew_all(&self) {
        self.table.lock().open.values_mut().for_each(|entry| entry.renew_at = Moment::default());
    }

    /// Declares what is due for it, and withdraws what has ended.
    pub fn renewal(&self, shared: &SharedCache, now: Moment) -> (Changes, Renewal) {
        let (homes, table) = (shared.homes(), &mut *self.table.lock());
        let (mut changes, mut numbers) = (Changes::default(), Vec::new());
        for (number, entry) in table.open.iter_mut().filter(|(_, entry)| entry.renew_at <= now) {
            entry.was_renewed = true;
            let is_placed = self.place(entry, &homes, now, &mut changes);
            entry.renew_at = match entry.term {
                Term::Failed { .. } if is_placed => Moment::NEVER,
                _ => now + RENEW_AFTER,
            };
            numbers.push(*number);
        }
        let ended: Vec<_> =
            table.ended.extract_if(.., |(home, _)| homes(*home).is_some()).collect();
        changes.withdraw(&ended);
        (changes, Renewal { numbers, ended })
    }

    /// The next round tries it all again.
    pub fn renewal_failed(&self, Renewal { numbers, ended }: Renewal) {
        let table = &mut *self.table.lock();
        for number in numbers {
            table.open.entry(number).and_modify(|entry| entry.renew_at = Moment::default());
        }
        table.ended.extend(ended);
    }
}

impl OpenIntent {
    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// Upkeep neither renews nor withdraws it.
    pub(super) fn abandon(self) {
        self.table.lock().open.remove(&self.number);
    }
}

impl Drop for OpenIntent {
    fn drop(&mut self) {
        let table = &mut *self.table.lock();
        if let Some(entry) =
            table.open.remove(&self.number).filter(|_| table.ended.len() < MOST_ENDED)
        {
            table.ended.extend(entry.sent);
        }
    }
}
