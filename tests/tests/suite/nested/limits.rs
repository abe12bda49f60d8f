//! Entries that are built from very many reads.

use mtc_runtime::{DependencyKind, EntryState, Region, cached_read};
use mtc_tests::{DbError, Mode, Node, Rig, in_modes};

use super::{Versions, assert_seen, builds, rows};

static WIDE: Region<i64, Versions> = Region::new("wide view");

#[cached_read(WIDE, key = count, cache = node.cache, skip(node))]
async fn wide(node: &Node, count: i64) -> Result<Versions, DbError> {
    let found = node.find_all(&Vec::from_iter(0..count)).await?;
    Ok((0..count).map(|id| found.iter().find(|row| row.id == id).map(|row| row.version)).collect())
}

in_modes!(#[tokio::test(start_paused = true)] past_a_thousand_an_entry_depends_on_the_whole_region: l1_only, l2_only, both);
async fn past_a_thousand_an_entry_depends_on_the_whole_region(mode: Mode) {
    let rig = Rig::paused(mode).await;
    for count in [1_000, 1_001, 2_500] {
        for id in [1, count - 1] {
            assert_seen(&rig, async |node| wide(node, count).await, 0..count).await;
            rig.a.save(id, "changed").await.unwrap();
        }
        assert_seen(&rig, async |node| wide(node, count).await, 0..count).await;
        let entry = rig.a.cache.scope(WIDE.inspect(count)).await.unwrap();
        let kinds = Vec::from_iter(entry.dependencies.iter().map(|dependency| dependency.kind));
        assert_eq!(entry.l2.state == EntryState::Value, count == 1_000 && mode != Mode::L1Only);
        assert_eq!(entry.l1.state == EntryState::Value, mode != Mode::L2Only);
        match (count, mode) {
            (1_000, _) => assert_eq!(kinds, [DependencyKind::Key; 1_000]),
            (_, Mode::L2Only) => assert_eq!(kinds, []),
            _ => assert_eq!(kinds, [DependencyKind::All]),
        }
    }
    assert!(rig.a.cache.stats().region(WIDE.name()).dependency_overflows >= 6);
}

static SUMS: Region<i64, i64> = Region::new("sum of the two before");

/// Fibonacci's rule, from row 1.
#[cached_read(SUMS, key = n, cache = node.cache, skip(node))]
async fn sum(node: &Node, n: i64) -> i64 {
    if n < 2 {
        return rows(node, 1..2).await.unwrap()[0].unwrap();
    }
    let (one, two) = tokio::join!(Box::pin(sum(node, n - 1)), Box::pin(sum(node, n - 2)));
    one.wrapping_add(two)
}

fn expected(rig: &Rig, n: i64) -> i64 {
    let first = rig.db.row(1).unwrap().version;
    (0..n).fold((first, first), |(one, two), _| (two, one.wrapping_add(two))).0
}

in_modes!(#[tokio::test(start_paused = true)] recursion_is_memoized: l1_only, l2_only, both);
async fn recursion_is_memoized(mode: Mode) {
    let rig = Rig::paused(mode).await;
    for round in 1..=2 {
        assert_eq!([sum(&rig.a, 40).await, sum(&rig.b, 40).await], [expected(&rig, 40); 2]);
        assert_eq!(builds(&rig, mode, SUMS.name()), 41 * round);
        rig.a.save(1, "changed").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_chain_of_any_depth_follows_its_first_row() {
    let rig = Rig::paused(Mode::L1Only).await;
    for _ in 0..2 {
        // From the bottom, so that no call recurses far.
        for n in 0..1_200 {
            assert_eq!(sum(&rig.a, n).await, expected(&rig, n));
        }
        rig.a.save(1, "changed").await.unwrap();
    }
    assert_eq!(builds(&rig, Mode::L1Only, SUMS.name()), 2_400);
}
