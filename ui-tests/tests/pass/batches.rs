//! Batches take slices, vectors and sets, and return lists and maps.

use async_trait::async_trait;
use mtc_runtime::{Region, cached_batch};
use mtc_ui_tests::{USERS, User, assert_loads_and_hits, sendable};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    error::Error,
};

static LENGTHS: Region<(i64, String), usize> = Region::new("length");

#[cached_batch(USERS, keys = ids, row_key = ret.id)]
async fn slice(ids: &[i64]) -> Result<Vec<User>, Box<dyn Error>> {
    Ok(ids.iter().copied().filter_map(User::find).collect())
}

#[cached_batch(USERS, keys = ids)]
fn blocking(ids: Vec<i64>) -> HashMap<i64, User> {
    ids.into_iter().filter_map(|id| Some((id, User::find(id)?))).collect()
}

#[cached_batch(USERS, keys = ids, row_key = ret.id)]
fn copying(ids: &BTreeSet<i64>) -> impl Future<Output = Vec<User>> {
    let ids = ids.clone();
    async move { ids.into_iter().filter_map(User::find).collect() }
}

#[async_trait]
trait Lengths {
    async fn lengths(&self, names: &[&str]) -> BTreeMap<(i64, String), usize>;
    async fn owned(&self, ids: Vec<i64>) -> Vec<User>;
}

struct Tenant(i64);

#[async_trait]
impl Lengths for Tenant {
    #[cached_batch(LENGTHS, keys = names, key = |name| (self.0, name))]
    async fn lengths(&self, names: &[&str]) -> BTreeMap<(i64, String), usize> {
        names.iter().map(|name| ((self.0, (*name).to_owned()), name.len())).collect()
    }

    #[cached_batch(USERS, keys = ids, row_key = ret.id)]
    async fn owned(&self, ids: Vec<i64>) -> Vec<User> {
        ids.into_iter().filter_map(User::find).collect()
    }
}

fn main() {
    assert_loads_and_hits(
        (5, 5),
        sendable(async {
            assert_eq!(slice(&[1, 0]).await.unwrap().len(), 1);
            assert_eq!(blocking(vec![1, 2]).len(), 2);
            assert_eq!(copying(&[2, 3].into()).await.len(), 2);
            assert_eq!(Tenant(1).owned(vec![0, 3]).await.len(), 1);
            assert_eq!(Tenant(1).lengths(&["ada"]).await, Tenant(1).lengths(&["ada"]).await);
        }),
    );
}
