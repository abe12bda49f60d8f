//! A blog's API, with the cache on its repositories: `users`, `tokens`, `articles` and `follows`.
//!
//! It shows caching, not access control: anyone can edit a user or get a token for one.

mod api;
mod articles;
mod follows;
mod operations;
mod tokens;
mod users;

use mtc_runtime::feed::Postgres;
use sqlx::{AnyPool, AssertSqlSafe};

pub use api::router;
pub use operations::{operations, record_metrics};

/// Connects to SQLite or PostgreSQL, and creates the tables that are missing.
///
/// # Errors
///
/// If the database gives one.
pub async fn connect(url: &str) -> sqlx::Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let db = AnyPool::connect(url).await?;
    // Neither gives an id out twice, as a key with a version requires.
    let id = if url.starts_with("sqlite") {
        "INTEGER PRIMARY KEY AUTOINCREMENT"
    } else {
        "BIGSERIAL PRIMARY KEY"
    };
    let schema = include_str!("schema.sql").replace("{id}", id);
    sqlx::raw_sql(AssertSqlSafe(schema)).execute(&db).await?;
    Ok(db)
}

/// What a change of each table invalidates, whoever makes it. Entries that are built from these need no rule.
pub fn feed(url: &str) -> Postgres {
    Postgres::new(url)
        .key("users", ["id"], &users::USERS)
        .key("users", ["email"], &users::BY_EMAIL)
        .key("tokens", ["token"], &tokens::SESSIONS)
        .key("articles", ["slug"], &articles::BY_SLUG)
        .tag("articles", ["author"], &articles::AUTHOR)
        .all("articles", &articles::RECENT)
        .key("follows", ["reader"], &follows::FOLLOWED)
}

/// An error from the database itself says that the statement failed. A broken connection does not.
fn may_have_committed(error: &sqlx::Error) -> bool {
    error.as_database_error().is_none()
}
