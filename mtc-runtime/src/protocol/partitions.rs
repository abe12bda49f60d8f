//! How keys are shared out, so that an entry depends on no server but its own.

use super::{Id, Target};

/// Every id belongs to one partition, and a partition is on one server. What stands for many keys, a
/// region or a kind of tag, has a part with a generation of its own in each partition.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partitions {
    last: u8,
}

/// Some partitions, by their numbers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PartitionSet([u64; 4]);

impl PartitionSet {
    pub fn contains(self, partition: usize) -> bool {
        self.0[partition / 64] >> (partition % 64) & 1 == 1
    }
}

impl FromIterator<usize> for PartitionSet {
    fn from_iter<I: IntoIterator<Item = usize>>(partitions: I) -> Self {
        let mut set = Self::default();
        for partition in partitions {
            set.0[partition / 64] |= 1 << (partition % 64);
        }
        set
    }
}

impl Partitions {
    pub const ONE: Self = Self { last: 0 };

    /// `None` unless there are from 1 to 256.
    pub fn new(count: usize) -> Option<Self> {
        Some(Self { last: count.checked_sub(1)?.try_into().ok()? })
    }

    pub fn count(self) -> usize {
        usize::from(self.last) + 1
    }

    pub fn all(self) -> Vec<usize> {
        (0..self.count()).collect()
    }

    pub fn of(self, id: Id) -> usize {
        self.byte_of(id).into()
    }

    /// [`of`](Self::of), in the one byte that it needs.
    pub fn byte_of(self, id: Id) -> u8 {
        self.last.checked_add(1).map_or(id.last_byte(), |count| id.last_byte() % count)
    }

    /// The part of `whole` that is in the partition of `member`.
    pub fn part(self, whole: Id, member: Id) -> Id {
        self.nth_part(whole, self.of(member))
    }

    pub fn nth_part(self, whole: Id, partition: usize) -> Id {
        match u8::try_from(partition) {
            Ok(partition) if self.last > 0 => whole.part(partition),
            _ => whole,
        }
    }

    /// The target itself if it is in one partition, and otherwise its part in each.
    pub fn split(self, target: Target) -> impl Iterator<Item = Target> {
        let whole = target == target.whole();
        let count = if whole { self.count() } else { 1 };
        (0..count).map(move |partition| if whole { self.share(target, partition) } else { target })
    }

    /// What stands for all of the target's region, or kind of tag, in the target's partition.
    pub fn around(self, target: Target) -> Target {
        self.share(target, self.of(target.id()))
    }

    /// The id of a key or a tag, and that of the part of its region or kind which it is in.
    pub fn ids(self, member: Target) -> [Id; 2] {
        [member.id(), self.part(member.region(), member.id())]
    }

    fn share(self, target: Target, partition: usize) -> Target {
        let part = self.nth_part(target.region(), partition);
        match target {
            Target::Tag { kind, .. } => Target::Tag { kind, tag: part },
            _ => Target::Region { region: target.region(), part },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_has_one_part_beside_each_of_its_members() {
        let (region, key) = (Id::region("a", "r"), Id::key("a", "r", b"k"));
        let members = [Target::Key { region, key }, Target::Tag { kind: region, tag: key }];
        for (count, member) in [1, 3, 256].into_iter().flat_map(|n| members.map(|m| (n, m))) {
            let partitions = Partitions::new(count).unwrap();
            let parts: Vec<_> = partitions.split(member.whole()).collect();
            assert!(parts.iter().map(|part| partitions.of(part.id())).eq(0..count));
            assert!(parts.iter().all(|part| partitions.split(*part).eq([*part])));
            assert!(parts.iter().all(|part| part.id().short() == region.short()));
            assert_eq!(partitions.around(member), parts[partitions.of(key)]);
            assert_eq!(partitions.around(member).id(), partitions.part(region, key));
            assert!(partitions.split(member).eq([member]));
        }
        assert!(Partitions::new(0).is_none() && Partitions::new(257).is_none());
    }
}
