//! `return`, `?`, items and coercions work in a body as they do without the attribute.

use mtc_runtime::{cache_evict, cache_update, cached_read};
use mtc_ui_tests::{USERS, User, assert_loads_and_hits};
use std::error::Error;

#[cached_read(USERS, key = id)]
async fn early(id: i64) -> Result<Option<User>, Box<dyn Error + Send + Sync>> {
    const FIRST: i64 = 1;
    if id < FIRST {
        return Ok(None);
    }
    let small = u8::try_from(id)?;
    Ok(User::find(small.into()))
}

#[cache_update(USERS, key = id)]
fn early_blocking(id: i64) -> Option<User> {
    let user = User::find(id)?;
    if user.id > 1 {
        return Some(user);
    }
    None
}

#[cache_evict(USERS, key = id)]
async fn coerced(id: i64) -> Box<dyn ToString> {
    if id > 0 {
        return Box::new(id);
    }
    Box::new("none")
}

#[cache_evict(USERS, key = id)]
async fn diverging(id: i64) -> u64 {
    unimplemented!("{id}")
}

fn main() {
    assert_loads_and_hits((3, 2), async {
        assert_eq!(early(0).await.unwrap(), early(0).await.unwrap());
        assert!(early(300).await.is_err());
        assert_eq!(early_blocking(7), early(7).await.unwrap());
        assert_eq!(coerced(7).await.to_string(), "7");
        assert_eq!(early(7).await.unwrap(), User::find(7));
        drop(diverging(1));
    });
}
