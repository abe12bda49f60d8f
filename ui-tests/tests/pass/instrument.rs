//! `#[tracing::instrument]` goes before or after.

use async_trait::async_trait;
use mtc_runtime::{cache_evict, cache_update, cached_read};
use mtc_ui_tests::{USERS, User, assert_loads_and_hits, sendable};
use tracing::instrument;

#[instrument(ret, err)]
#[cached_read(USERS, key = id)]
async fn before(id: i64) -> Result<User, String> {
    Ok(User::find(id).ok_or("no such user")?)
}

#[cached_read(USERS, key = id)]
#[instrument(ret, err)]
async fn after(id: i64) -> Result<User, String> {
    Ok(User::find(id).ok_or("no such user")?)
}

#[cache_update(USERS, key = id)]
#[instrument]
#[cache_evict(USERS, key = id + 1)]
fn between(id: i64) -> Option<User> {
    User::find(id)
}

#[async_trait]
trait Users {
    async fn before(&self, id: i64) -> Option<User>;
    async fn after(&self, id: i64) -> Option<User>;
}

#[derive(Debug)]
struct Repo(i64);

#[async_trait]
impl Users for Repo {
    #[instrument]
    #[cached_read(USERS, key = id + self.0)]
    async fn before(&self, id: i64) -> Option<User> {
        User::find(id + self.0)
    }

    #[cached_read(USERS, key = id + self.0)]
    #[instrument]
    async fn after(&self, id: i64) -> Option<User> {
        User::find(id + self.0)
    }
}

fn main() {
    assert_loads_and_hits(
        (0, 4),
        sendable(async {
            let user = between(7);
            assert_eq!([before(7).await.ok(), after(7).await.ok()], [user.clone(), user.clone()]);
            assert_eq!([Repo(1).before(6).await, Repo(1).after(6).await], [user.clone(), user]);
        }),
    );
}
