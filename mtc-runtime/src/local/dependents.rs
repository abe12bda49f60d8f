//! How a write reaches the answers on this node that depend on what it wrote.
//!
//! An answer is registered under each of its dependencies, and a write marks the answers that it finds. So a
//! hit reads one mark, however many dependencies it has. A load learns its dependencies only as it runs, so the
//! recent writes are kept too, and registering an answer looks through those.

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use super::Dependencies;
use crate::protocol::{Id, Partitions, Target};

/// At least this many of the last keys and tags to be written are remembered, and at most twice as many.
const REMEMBERED: usize = 25_000;

/// One count serves all caches of the process, since a body may read from several.
static WRITES: AtomicU64 = AtomicU64::new(1);

/// A place in the order in which this process hears of writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WriteNumber(pub(super) u64);

impl WriteNumber {
    /// Stands for a write whose place is not known.
    pub(super) const EARLIEST: Self = Self(1);

    /// L1 has had every write up to this one.
    pub fn latest() -> Self {
        Self(WRITES.load(SeqCst))
    }
}

/// The short form of what a write names. A collision costs a miss.
pub(super) type Slot = u64;

pub(super) struct Dependents {
    partitions: Partitions,
    /// The regions and kinds of tag that a feed invalidates.
    followed: Vec<Id>,
    /// Dropping an answer takes the lock, so none may be dropped under it.
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// The answers that still stand, by slot and by address.
    standing: BTreeMap<(Slot, usize), Weak<Dependencies>>,
    /// Each slot's last write and the one before that. The second map has the older slots.
    recent: [HashMap<Slot, [WriteNumber; 2]>; 2],
    /// The last write in the older map, and the last that is in neither.
    older_until: WriteNumber,
    forgotten_until: WriteNumber,
    /// By partition: when the node last found that it may have missed writes.
    gaps: Vec<WriteNumber>,
}

impl Table {
    fn writes_of(&self, slot: Slot) -> [WriteNumber; 2] {
        self.recent.iter().find_map(|map| map.get(&slot)).copied().unwrap_or_default()
    }

    /// No later than the slot's first write after `since`, if there was one.
    fn first_write(&self, slot: Slot, since: WriteNumber) -> Option<WriteNumber> {
        let [last, before] = self.writes_of(slot);
        (last > since).then_some(if before > since { WriteNumber::EARLIEST } else { last })
    }

    fn remember(&mut self, slots: &[Slot], write: WriteNumber) {
        for &slot in slots {
            let [before, _] = self.writes_of(slot);
            self.recent[0].insert(slot, [write, before]);
        }
        if self.recent[0].len() >= REMEMBERED {
            self.recent.swap(0, 1);
            self.recent[0].clear();
            self.forgotten_until = std::mem::replace(&mut self.older_until, write);
        }
    }
}

impl Dependents {
    pub fn new(partitions: Partitions, followed: Vec<Id>) -> Self {
        let gaps = vec![WriteNumber::default(); partitions.count()];
        Self { partitions, followed, table: Mutex::new(Table { gaps, ..Table::default() }) }
    }

    pub fn partitions(&self) -> Partitions {
        self.partitions
    }

    pub fn is_followed(&self, target: Target) -> bool {
        self.followed.contains(&target.region())
    }

    /// The slots of the writes that void an answer with this dependency.
    pub fn slots(&self, target: Target) -> [Slot; 2] {
        if target == target.whole() {
            [any_member(target); 2]
        } else {
            self.partitions.ids(target).map(slot)
        }
    }

    fn slots_of(&self, answer: &Dependencies) -> SmallVec<[Slot; 4]> {
        let mut slots: SmallVec<_> =
            answer.list().iter().flat_map(|dependency| self.slots(dependency.target)).collect();
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    /// Marks the answer at once if one of its dependencies may have been written after `since`.
    pub fn register(&self, answer: &Arc<Dependencies>, since: WriteNumber) {
        let slots = self.slots_of(answer);
        let table = &mut *self.table.lock();
        let first_write = |slot: &Slot| Some((table.first_write(*slot, since)?, *slot));
        let has_gap =
            |(at, gap): (usize, &WriteNumber)| *gap > since && answer.partitions().contains(at);
        if since < table.forgotten_until || table.gaps.iter().enumerate().any(has_gap) {
            answer.outdate(WriteNumber::EARLIEST, None);
        } else if let Some((write, slot)) = slots.iter().filter_map(first_write).min() {
            answer.outdate(write, Some(slot));
        } else {
            let place = |slot| ((slot, Arc::as_ptr(answer).addr()), Arc::downgrade(answer));
            table.standing.extend(slots.into_iter().map(place));
        }
    }

    pub fn unregister(&self, answer: &Dependencies) {
        let (slots, address) = (self.slots_of(answer), std::ptr::from_ref(answer).addr());
        let standing = &mut self.table.lock().standing;
        for slot in slots {
            standing.remove(&(slot, address));
        }
    }

    pub fn written_since(&self, targets: &[Target], since: WriteNumber) -> bool {
        let (table, mut slots) = (self.table.lock(), targets.iter().flat_map(|it| self.slots(*it)));
        since < table.forgotten_until || slots.any(|slot| table.first_write(slot, since).is_some())
    }

    /// To be called once L1 has dropped the target's own entries. The write gets its number last, so a body
    /// that begins after that number finds no answer from before the write.
    pub fn note_write(&self, target: Target) {
        let parts = self.partitions.split(target).map(|part| slot(part.id()));
        let slots: SmallVec<[_; 2]> = parts.chain([any_member(target)]).collect();
        let mut marked = Vec::new();
        let table = &mut *self.table.lock();
        let next = WriteNumber(WriteNumber::latest().0 + 1);
        for &slot in &slots {
            while let Some((&place, _)) = table.standing.range(of_slot(slot)).next() {
                let answer = table.standing.remove(&place).and_then(|answer| answer.upgrade());
                marked.extend(answer.inspect(|answer| answer.outdate(next, Some(slot))));
            }
        }
        table.remember(&slots, next_write());
    }

    /// Counts as a write of everything in these partitions.
    pub fn note_gap(&self, partitions: &[usize]) {
        let mut answers = Vec::new();
        let table = &mut *self.table.lock();
        answers.extend(table.standing.values().filter_map(Weak::upgrade));
        for answer in &answers {
            if partitions.iter().any(|partition| answer.partitions().contains(*partition)) {
                answer.outdate(WriteNumber::EARLIEST, None);
            }
        }
        let write = next_write();
        for partition in partitions {
            table.gaps[*partition] = write;
        }
    }

    /// The standing answers that depend on a key or a tag.
    pub fn of(&self, member: Target) -> Vec<Arc<Dependencies>> {
        let standing = &self.table.lock().standing;
        standing.range(of_slot(slot(member.id()))).filter_map(|(_, it)| it.upgrade()).collect()
    }
}

fn next_write() -> WriteNumber {
    WriteNumber(WRITES.fetch_add(1, SeqCst) + 1)
}

/// The parts of one whole differ in their last byte.
fn slot(id: Id) -> Slot {
    id.short() ^ u64::from(id.last_byte())
}

fn any_member(target: Target) -> Slot {
    !target.region().short()
}

fn of_slot(slot: Slot) -> std::ops::RangeInclusive<(Slot, usize)> {
    (slot, 0)..=(slot, usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{local::tests::cache, protocol::Dependency};

    fn key(number: usize) -> Target {
        let key = Id::key("test", "number", &number.to_be_bytes());
        Target::Key { region: Id::region("test", "number"), key }
    }

    #[test]
    fn only_a_write_of_a_dependency_marks_an_answer_and_nothing_is_left_of_it() {
        let ((cache, _), since) = (cache(), WriteNumber::latest());
        let on =
            |target| cache.depend(vec![Dependency::unshared(target)], Vec::new(), since).unwrap();
        let [one, two, any] = [key(1), key(2), key(1).whole()].map(on);
        (3..REMEMBERED).for_each(|number| cache.forget(key(number)));
        assert_eq!([&one, &two, &any, &on(key(1))].map(|it| it.stand()), [true, true, false, true]);
        cache.forget(key(1));
        assert_eq!([&one, &two, &on(key(1))].map(|it| it.stand()), [false, true, false]);
        assert_eq!(one.cause(), Some(key(1)));

        (0..REMEMBERED).for_each(|number| cache.forget(key(REMEMBERED + number)));
        assert!(two.stand() && !on(key(2)).stand(), "its body has outlasted the record of writes");
        drop(two);
        let table = cache.dependents.table.lock();
        assert!(table.recent.iter().all(|map| map.len() <= REMEMBERED));
        assert_eq!(table.standing.len(), 1, "the region of `one`");
    }
}
