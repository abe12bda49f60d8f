//! The truth that the cache is checked against.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

use crate::{Gate, Gates};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub id: i64,
    pub name: String,
    pub version: i64,
}

/// Not `Clone`, as most errors are not.
#[derive(Debug, PartialEq, Eq)]
pub struct DbError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Point {
    /// A query has read its row, and has yet to return.
    Loaded,
    /// A statement has committed, and has yet to return.
    Committed,
}

#[derive(Default)]
pub struct Db {
    tables: Mutex<Tables>,
    gates: Gates<Point>,
}

#[derive(Default)]
struct Tables {
    rows: HashMap<i64, User>,
    /// A row that is created again goes on from its last version.
    versions: HashMap<i64, i64>,
    loads: usize,
    failing: bool,
}

impl Db {
    pub fn hold(&self, point: Point) -> Gate {
        self.gates.hold(point)
    }

    pub fn loads(&self) -> usize {
        self.tables.lock().loads
    }

    /// Makes every call report an error, though writes still commit.
    pub fn fail(&self, failing: bool) {
        self.tables.lock().failing = failing;
    }

    pub fn row(&self, id: i64) -> Option<User> {
        self.tables.lock().rows.get(&id).cloned()
    }

    /// Commits without the cache's knowledge.
    pub fn put(&self, id: i64, name: &str) -> User {
        let tables = &mut *self.tables.lock();
        let version = tables.versions.entry(id).or_default();
        *version += 1;
        let user = User { id, name: name.to_owned(), version: *version };
        tables.rows.insert(id, user.clone());
        user
    }

    /// Commits a row as it is, version and all.
    pub fn restore(&self, user: User) {
        self.tables.lock().rows.insert(user.id, user);
    }

    /// One load, of the rows that `wanted` picks, by id.
    pub async fn select_where(&self, wanted: impl Fn(&User) -> bool) -> Result<Vec<User>, DbError> {
        let mut rows: Vec<_> =
            self.tables.lock().rows.values().filter(|row| wanted(row)).cloned().collect();
        rows.sort_by_key(|row| row.id);
        self.tables.lock().loads += 1;
        self.reply(Point::Loaded, rows).await
    }

    pub async fn select(&self, id: i64) -> Result<Option<User>, DbError> {
        let row = self.row(id);
        self.tables.lock().loads += 1;
        self.reply(Point::Loaded, row).await
    }

    pub async fn upsert(&self, id: i64, name: &str) -> Result<User, DbError> {
        self.reply(Point::Committed, self.put(id, name)).await
    }

    pub async fn delete(&self, id: i64) -> Result<Option<i64>, DbError> {
        let deleted = self.tables.lock().rows.remove(&id);
        self.reply(Point::Committed, deleted.map(|user| user.version)).await
    }

    async fn reply<T>(&self, point: Point, reply: T) -> Result<T, DbError> {
        self.gates.pass(point).await;
        if self.tables.lock().failing { Err(DbError) } else { Ok(reply) }
    }
}
