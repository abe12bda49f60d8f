//! Cached reads in the bodies of cached reads.

mod bypass;
mod callers;
mod invalidation;
mod lifetimes;
mod limits;
mod races;
mod waits;

use futures_util::future::join_all;
use mtc_runtime::{Region, cached_read};
use mtc_tests::{DbError, Mode, Node, Rig};
use std::ops::Range;

/// The version of each of some rows.
type Versions = Vec<Option<i64>>;

static SECTIONS: Region<i64, Versions> = Region::new("section");
static PAGES: Region<(), Versions> = Region::new("page of sections");

/// Rows `3 * number` to `3 * number + 2`.
#[cached_read(SECTIONS, key = number, cache = node.cache, skip(node))]
async fn section(node: &Node, number: i64) -> Result<Versions, DbError> {
    rows(node, 3 * number..3 * number + 3).await
}

/// Rows 0 to 5, of which only row 1 is there from the start.
#[cached_read(PAGES, key = (), cache = node.cache, skip(node))]
async fn page(node: &Node) -> Result<Versions, DbError> {
    Ok([section(node, 0).await?, section(node, 1).await?].concat())
}

async fn rows(node: &Node, ids: Range<i64>) -> Result<Versions, DbError> {
    let found = join_all(ids.map(|id| node.find(id))).await.into_iter();
    found.map(|row| Ok(row?.map(|row| row.version))).collect()
}

fn truth(rig: &Rig, ids: Range<i64>) -> Result<Versions, DbError> {
    Ok(ids.map(|id| rig.db.row(id).map(|row| row.version)).collect())
}

/// How often a region's bodies have run on either node.
fn builds(rig: &Rig, mode: Mode, region: &str) -> u64 {
    let nodes = if mode == Mode::L1Only { &[&rig.a][..] } else { &[&rig.a, &rig.b] };
    nodes.iter().map(|node| node.cache.stats().region(region).loads()).sum()
}

/// Node `a` has written. It sees that at once, and `b` as soon as it has heard.
async fn assert_seen(
    rig: &Rig,
    read: impl AsyncFn(&Node) -> Result<Versions, DbError>,
    ids: Range<i64>,
) {
    assert_eq!(read(&rig.a).await, truth(rig, ids.clone()), "on the writer");
    rig.messages_through().await;
    for node in [&rig.b, &rig.a, &rig.b] {
        assert_eq!(read(node).await, truth(rig, ids.clone()));
    }
}
