//! What a follower has read and nobody is known to have invalidated yet. It does no I/O, and is bounded.

use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;

use super::source::Transaction;
use crate::protocol::{Target, Token};

/// Past this many keys and tags, the largest region is cleared instead. L2 takes them well within a second.
const MOST_TARGETS: usize = 20_000;
/// Older ones are merged.
const MOST_SEGMENTS: usize = 16;
/// How many markers may come between one's arrival in the log and its confirmation, in either order.
const MOST_MARKERS: usize = 64;

/// By region or kind of tag: its members that have changed, or `None` for all of them.
#[derive(Default)]
pub(super) struct Changes {
    by_whole: HashMap<Target, Option<HashSet<Target>>>,
    members: usize,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.by_whole.is_empty()
    }

    pub fn has_all_of(&self, whole: Target) -> bool {
        matches!(self.by_whole.get(&whole), Some(None))
    }

    pub fn add(&mut self, target: Target) {
        self.add_within(target.whole(), target);
    }

    /// For a target that a clear of `whole` makes needless.
    pub fn add_within(&mut self, whole: Target, target: Target) {
        let members = self.by_whole.entry(whole).or_insert_with(|| Some(HashSet::default()));
        if target == whole {
            self.members -= members.take().map_or(0, |members| members.len());
        } else if members.as_mut().is_some_and(|members| members.insert(target)) {
            self.members += 1;
        }
        if self.members > MOST_TARGETS {
            let sizes = self
                .by_whole
                .iter()
                .map(|(whole, members)| (members.as_ref().map(HashSet::len), *whole));
            sizes.max().inspect(|(_, largest)| self.add(*largest));
        }
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.with_wholes().map(|(_, target)| target)
    }

    fn with_wholes(&self) -> impl Iterator<Item = (Target, Target)> {
        self.by_whole.iter().flat_map(|(&whole, members)| {
            let targets =
                members.iter().flatten().copied().chain(members.is_none().then_some(whole));
            targets.map(move |target| (whole, target))
        })
    }

    fn merge(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            other.with_wholes().for_each(|(whole, target)| self.add_within(whole, target));
        }
    }
}

pub(super) struct Backlog {
    /// The changes before each marker, the oldest first.
    segments: VecDeque<(Changes, Token)>,
    /// Those after the last marker.
    latest: Changes,
    /// Those of their transactions that may not be visible yet.
    pub unseen: Vec<Transaction>,
    /// Those that were running at the log's start. They matter as long as the first `wholes` do.
    earlier: Vec<Transaction>,
    read: VecDeque<Token>,
    confirmed: VecDeque<Token>,
}

/// All of a backlog.
pub(super) struct Work {
    pub changes: Changes,
    pub unseen: Vec<Transaction>,
    /// The oldest first.
    pub markers: Vec<Token>,
}

impl Backlog {
    /// Anything may have changed before the log's start. So it begins with all the `wholes`, until another
    /// follower confirms a marker from after that.
    pub fn new(wholes: impl Iterator<Item = Target>, earlier: Vec<Transaction>) -> Self {
        let (segments, mut latest, read, confirmed): (_, Changes, _, _) = Default::default();
        wholes.for_each(|whole| latest.add(whole));
        Self { segments, latest, unseen: Vec::new(), earlier, read, confirmed }
    }

    pub fn add(&mut self, transaction: Transaction, changes: Changes) {
        if !changes.is_empty() {
            self.latest.merge(changes);
            self.unseen.push(transaction);
        }
    }

    /// For a marker from the log. Tells whether another follower has confirmed it.
    pub fn read(&mut self, marker: Token) -> bool {
        if self.segments.len() == MOST_SEGMENTS
            && let Some((oldest, _)) = self.segments.pop_front()
        {
            self.segments[0].0.merge(oldest);
        }
        self.segments.push_back((std::mem::take(&mut self.latest), marker));
        remember(&mut self.read, marker);
        self.drop_if_done(marker)
    }

    /// For another follower's confirmation. Tells whether this one's log has had the marker.
    pub fn confirmed(&mut self, marker: Token) -> bool {
        remember(&mut self.confirmed, marker);
        self.drop_if_done(marker)
    }

    fn drop_if_done(&mut self, marker: Token) -> bool {
        let is_done = self.read.contains(&marker) && self.confirmed.contains(&marker);
        if let Some(place) = self.segments.iter().position(|segment| is_done && segment.1 == marker)
        {
            self.segments.drain(..=place);
            self.earlier.clear();
        }
        is_done
    }

    /// `None` if there is nothing to do.
    pub fn take(&mut self) -> Option<Work> {
        let (mut changes, mut markers) = (std::mem::take(&mut self.latest), Vec::new());
        for (earlier, marker) in self.segments.drain(..) {
            changes.merge(earlier);
            markers.push(marker);
        }
        (!(changes.is_empty() && markers.is_empty())).then(|| Work {
            changes,
            unseen: self.unseen.drain(..).chain(self.earlier.drain(..)).collect(),
            markers,
        })
    }
}

fn remember(markers: &mut VecDeque<Token>, marker: Token) {
    if !markers.contains(&marker) {
        markers.truncate(MOST_MARKERS - 1);
        markers.push_front(marker);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Id;

    fn key(region: &str, number: usize) -> Target {
        Target::Key {
            region: Id::region("a", region),
            key: Id::key("a", region, &number.to_be_bytes()),
        }
    }

    fn changes(targets: impl IntoIterator<Item = Target>) -> Changes {
        let mut changes = Changes::default();
        targets.into_iter().for_each(|target| changes.add(target));
        changes
    }

    #[test]
    fn only_what_is_before_a_marker_that_was_both_read_and_confirmed_is_dropped() {
        for confirmed_first in [true, false] {
            let mut backlog = Backlog::new([key("r", 0).whole()].into_iter(), vec![6]);
            assert!(!(confirmed_first && backlog.confirmed(Token(1))));
            assert_eq!(backlog.read(Token(1)), confirmed_first);
            backlog.add(7, changes([key("r", 1)]));
            assert!(
                backlog.confirmed(Token(1))
                    && !backlog.read(Token(2))
                    && !backlog.confirmed(Token(3))
            );
            let Work { changes, unseen, markers } = backlog.take().unwrap();
            assert_eq!(
                (changes.targets().collect(), unseen, markers),
                (vec![key("r", 1)], vec![7], vec![Token(2)])
            );
            assert!(backlog.take().is_none());
        }
    }

    #[test]
    fn too_many_targets_within_a_region_clear_only_that_region() {
        let (mut all, whole) = (changes([key("small", 0)]), key("large", 0).whole());
        for number in 0..=MOST_TARGETS {
            let mut one = Changes::default();
            one.add_within(whole, key("of all regions", number));
            all.merge(one);
        }
        assert!(all.has_all_of(whole) && all.targets().count() == 2);
    }

    #[test]
    fn it_stays_bounded_and_loses_nothing() {
        let mut backlog = Backlog::new(std::iter::empty(), Vec::new());
        backlog.add(0, changes([key("small", 0)]));
        for round in 0..100 {
            backlog.add(0, changes((0..300).map(|number| key("large", round * 300 + number))));
            backlog.read(Token(round as u64));
        }
        assert_eq!(backlog.segments.len(), MOST_SEGMENTS);
        let mut targets: Vec<_> = backlog.take().unwrap().changes.targets().collect();
        targets.sort_unstable();
        assert_eq!(targets, [key("small", 0), key("large", 0).whole()]);
    }
}
