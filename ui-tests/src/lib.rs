//! What the cases share.

use mtc_runtime::{Cache, Region, Tag, block_on};
use serde::{Deserialize, Serialize};

/// Users by id.
pub static USERS: Region<i64, User> = Region::new("user").version(|user: &User| user.version);

/// Tags by an author's id.
pub static AUTHOR: Tag<i64> = Tag::new("author");

/// Named as sqlx's is.
pub struct Transaction<'c>(pub &'c str);

/// Named as sqlx's and Diesel's are.
pub struct PgConnection;

/// Not `PartialEq`, as the database crates' are not.
#[derive(Debug)]
pub enum DbError {
    /// There is no such row.
    NotFound,
    /// Any other failure.
    Io(std::io::Error),
}

/// A row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// The key.
    pub id: i64,
    /// Any text.
    pub name: String,
    /// Always 1.
    pub version: i64,
}

impl User {
    /// There is a user for every positive id.
    #[must_use]
    pub fn find(id: i64) -> Option<Self> {
        (id > 0).then(|| Self { id, name: "ada".into(), version: 1 })
    }
}

/// Runs `calls` against a new cache, and checks how many of them loaded and how many hit.
///
/// # Panics
///
/// If the numbers differ.
pub fn assert_loads_and_hits(expected: (u64, u64), calls: impl Future) {
    let cache = block_on(Cache::builder("ui").build()).unwrap();
    block_on(cache.scope(calls));
    let regions = cache.stats().regions.into_values();
    let counted = regions.fold((0, 0), |sum, one| (sum.0 + one.loads(), sum.1 + one.l1_hits));
    assert_eq!(counted, expected);
}

/// Compiles only for a future that could be spawned.
pub fn sendable<F: Future + Send>(future: F) -> F {
    future
}
