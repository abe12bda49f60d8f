//! Users: by id with a version, in batches, and by e-mail address through the id.

use mtc_runtime::{Region, cache_evict, cache_update, cached_batch, cached_read};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Result, query_as, query_scalar};

#[derive(Clone, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct User {
    pub id: i64,
    pub email: String,
    pub name: String,
    pub articles: i64,
    pub version: i64,
}

/// Always in lower case, in the database and in keys alike.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Email(String);

impl From<String> for Email {
    fn from(typed: String) -> Self {
        Self(typed.trim().to_lowercase())
    }
}

pub static USERS: Region<i64, User> = Region::new("user").version(|user: &User| user.version);
pub static BY_EMAIL: Region<Email, User> = Region::new("user by email");

#[cached_read(USERS, key = id, skip(db))]
pub async fn find(db: &AnyPool, id: i64) -> Result<Option<User>> {
    query_as("SELECT * FROM users WHERE id = $1").bind(id).fetch_optional(db).await
}

#[cached_batch(USERS, keys = ids, row_key = ret.id, skip(db))]
pub async fn find_many(db: &AnyPool, ids: &[i64]) -> Result<Vec<User>> {
    let places: Vec<_> = (1..=ids.len()).map(|place| format!("${place}")).collect();
    let select =
        query_as(AssertSqlSafe(format!("SELECT * FROM users WHERE id IN ({})", places.join(", "))));
    ids.iter().fold(select, |select, id| select.bind(*id)).fetch_all(db).await
}

/// It is built from [`find`], so any write of the user invalidates it. The address may change between the
/// two reads, and is then free.
#[cached_read(BY_EMAIL, key = email, skip(db))]
pub async fn find_by_email(db: &AnyPool, email: &Email) -> Result<Option<User>> {
    let select = query_scalar("SELECT id FROM users WHERE email = $1").bind(&email.0);
    let Some(id) = select.fetch_optional(db).await? else { return Ok(None) };
    Ok(find(db, id).await?.filter(|user| user.email == email.0))
}

#[cache_update(USERS, key = ret.id, new_row)]
#[cache_evict(BY_EMAIL, key = email)]
pub async fn create(db: &AnyPool, email: &Email, name: &str) -> Result<User> {
    let insert = query_as("INSERT INTO users (email, name) VALUES ($1, $2) RETURNING *");
    insert.bind(&email.0).bind(name).fetch_one(db).await
}

/// The new address may be cached as free.
#[cache_update(USERS, key = id)]
#[cache_evict(BY_EMAIL, key = email)]
pub async fn update(db: &AnyPool, id: i64, email: &Email, name: &str) -> Result<Option<User>> {
    let update =
        "UPDATE users SET email = $1, name = $2, version = version + 1 WHERE id = $3 RETURNING *";
    query_as(update).bind(&email.0).bind(name).bind(id).fetch_optional(db).await
}

#[cache_update(USERS, key = id, transactional(tx))]
pub async fn count_articles(tx: &mut AnyConnection, id: i64, change: i64) -> Result<User> {
    let update = "UPDATE users SET articles = articles + $1, version = version + 1 WHERE id = $2 RETURNING *";
    query_as(update).bind(change).bind(id).fetch_one(tx).await
}

#[cache_evict(USERS, key = id, version = ret, transactional(tx))]
pub async fn delete(tx: &mut AnyConnection, id: i64) -> Result<Option<i64>> {
    query_scalar("DELETE FROM users WHERE id = $1 RETURNING version")
        .bind(id)
        .fetch_optional(tx)
        .await
}
