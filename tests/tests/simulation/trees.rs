//! Cached reads that are built from other cached reads, in shapes that the seed picks.

use fastrand::Rng;
use futures_util::future::join_all;
use mtc_runtime::{Region, cached_batch, cached_read, transaction};
use std::collections::BTreeMap;

use crate::repository::{Failure, IDS, Repository, Row};

pub const TREES: u64 = 5;

/// For each row that went into an answer, the commit that was seen.
pub type Seen = Vec<(i64, Option<usize>)>;

static VIEWS: Region<u64, Seen> = Region::new("tree");

#[derive(Clone, Copy)]
pub enum Part {
    Row(i64),
    Batch,
    Tagged(i64),
    LocalOnly(i64),
    InTransaction(i64),
    Tree(u64),
    /// Through the batch method.
    Trees([u64; 2]),
}

/// What each tree is built from, and whether it reads those parts at the same time.
pub type Shapes = Vec<(Vec<Part>, bool)>;

/// Without `cycles`, a tree has only lower trees as parts.
pub fn shapes(random: &mut Rng, cycles: bool) -> Shapes {
    let shape = |tree: u64| {
        let others = if cycles { TREES } else { tree };
        let count = random.u8(1..4);
        let parts = (0..count).map(|_| {
            let id = random.choice(IDS).unwrap();
            match random.u8(..20) {
                0..8 if others > 0 => Part::Tree(random.u64(..others)),
                8 if others > 0 => Part::Trees([(); 2].map(|()| random.u64(..others))),
                9 | 10 => Part::Batch,
                11..14 => Part::Tagged(id),
                14 => Part::LocalOnly(id),
                15 => Part::InTransaction(id),
                _ => Part::Row(id),
            }
        });
        (parts.collect(), random.bool())
    };
    (0..TREES).map(shape).collect()
}

pub fn seen(ids: &[i64], rows: impl IntoIterator<Item = Row>) -> Seen {
    let rows = Vec::from_iter(rows);
    ids.iter()
        .map(|id| (*id, rows.iter().find(|row| row.id == *id).map(|row| row.commit)))
        .collect()
}

impl Repository {
    /// `depth` only ends a cycle.
    #[cached_read(VIEWS, key = number, skip(self, depth))]
    pub async fn tree(&self, number: u64, depth: u64) -> Result<Seen, Failure> {
        self.build(number, depth).await
    }

    #[cached_batch(VIEWS, keys = numbers, skip(self, depth))]
    pub async fn trees(&self, numbers: &[u64], depth: u64) -> Result<BTreeMap<u64, Seen>, Failure> {
        let mut all = BTreeMap::new();
        for &number in numbers {
            let hands_on = self.sim.chance(0.5);
            let built = if hands_on {
                self.tree(number, depth).await
            } else {
                self.build(number, depth).await
            };
            all.insert(number, built?);
        }
        Ok(all)
    }

    async fn build(&self, number: u64, depth: u64) -> Result<Seen, Failure> {
        let (parts, at_once) = &self.sim.shapes[number as usize];
        let parts = parts.iter().map(|part| Box::pin(self.part(*part, depth + 1)));
        let mut all = Vec::new();
        if *at_once {
            all = join_all(parts).await;
        } else {
            for part in parts {
                all.push(part.await);
            }
        }
        self.sim.database_delay().await;
        let mut seen = all.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        seen.sort_unstable();
        seen.dedup();
        Ok(seen)
    }

    async fn part(&self, part: Part, depth: u64) -> Result<Seen, Failure> {
        Ok(match part {
            Part::Row(id) => seen(&[id], self.find(id).await?),
            Part::Batch => seen(&IDS, self.find_many(&IDS).await?),
            Part::Tagged(id) => seen(&[id], self.token(id).await?),
            Part::LocalOnly(id) => seen(&[id], self.secret(id).await?),
            Part::InTransaction(id) => seen(&[id], transaction(self.find(id)).await?),
            _ if depth >= TREES => Seen::new(),
            Part::Tree(number) => self.tree(number, depth).await?,
            Part::Trees(numbers) => {
                self.trees(&numbers, depth).await?.into_values().flatten().collect()
            }
        })
    }
}
