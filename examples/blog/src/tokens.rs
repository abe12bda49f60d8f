//! Bearer tokens, which expire at a known time and can be revoked, singly or all of a user's.

use mtc_runtime::{Region, Tag, cache_evict, cached_read};
use serde::{Deserialize, Serialize};
use sqlx::{AnyExecutor, AnyPool, Result, query, query_as};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const LIFETIME_SECONDS: i64 = 3600;

#[derive(Clone, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Session {
    pub user_id: i64,
    /// Seconds since 1970.
    expires_at: i64,
}

impl Session {
    fn time_left(&self) -> Duration {
        let end = UNIX_EPOCH + Duration::from_secs(self.expires_at.try_into().unwrap_or(0));
        end.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed()
}

pub static SESSIONS: Region<String, Session> = Region::new("session");
static OWNER: Tag<i64> = Tag::new("token owner");

#[cached_read(SESSIONS, key = token, skip(db), tags = [OWNER.of(ret.user_id)], ttl = ret.time_left())]
pub async fn find(db: &AnyPool, token: &str) -> Result<Option<Session>> {
    let select =
        query_as("SELECT user_id, expires_at FROM tokens WHERE token = $1 AND expires_at > $2");
    select.bind(token).bind(now()).fetch_optional(db).await
}

#[cache_evict(SESSIONS, key = token)]
pub async fn issue(db: &AnyPool, user: i64, token: &str) -> Result<()> {
    let insert = query("INSERT INTO tokens VALUES ($1, $2, $3)");
    insert.bind(token).bind(user).bind(now() + LIFETIME_SECONDS).execute(db).await.map(drop)
}

#[cache_evict(SESSIONS, key = token)]
pub async fn revoke(db: &AnyPool, token: &str) -> Result<()> {
    query("DELETE FROM tokens WHERE token = $1").bind(token).execute(db).await.map(drop)
}

/// It gets the pool, or a transaction that is inside a scope.
#[cache_evict(tag = OWNER.of(user), autocommit(db))]
pub async fn revoke_all(db: impl AnyExecutor<'_>, user: i64) -> Result<()> {
    query("DELETE FROM tokens WHERE user_id = $1").bind(user).execute(db).await.map(drop)
}
