//! Lifetimes, generics, patterns, `impl Trait`, and arguments that the body moves or changes.

use mtc_runtime::{Region, cache_evict, cache_update, cached_read};
use mtc_ui_tests::{USERS, User, assert_loads_and_hits, sendable};
use std::{cell::Cell, fmt::Display};

static NAMES: Region<String, usize> = Region::new("name");
static PAIRS: Region<(String, Option<String>), usize> = Region::new("pair");

#[cached_read(NAMES, key = name, skip(error))]
async fn lifetimes<'a>(name: &str, error: &'a str) -> Result<usize, &'a str> {
    if name.is_empty() { Err(error) } else { Ok(name.len()) }
}

#[cached_read(NAMES, key = name.as_ref())]
async fn opaque(name: impl AsRef<str>) -> usize {
    name.as_ref().len()
}

#[cached_read(NAMES, key = format!("{first}{second}"))]
fn generic<T>(first: T, second: &T) -> usize
where
    T: Display + Copy,
{
    format!("{first}{second}").len()
}

#[cached_read(NAMES, key = name)]
async fn moved(name: String) -> usize {
    name.into_bytes().len()
}

#[cached_read(PAIRS, key = (r#type, filter))]
async fn optional(r#type: &str, filter: Option<&str>) -> usize {
    r#type.len() + filter.map_or(0, str::len)
}

#[cached_read(USERS, key = id, skip(offset))]
async fn patterns(&User { id, .. }: &User, (offset, _): (i64, u8), _: bool) -> Option<User> {
    User::find(id + offset)
}

#[cached_read(USERS, key = id, skip(seen))]
async fn not_sync(mut id: i64, seen: Cell<i64>) -> Option<User> {
    seen.set(id);
    id = seen.get();
    User::find(id)
}

#[cache_update(USERS, key = user.id, value = user)]
async fn moved_value(user: User) -> bool {
    !user.name.into_bytes().is_empty()
}

#[cache_evict(NAMES, key = format!("{prefix}{ret}"))]
async fn needed_afterwards(prefix: String) -> usize {
    prefix.len()
}

#[cache_evict(NAMES, key = name)]
fn borrowed_back(name: &mut String) -> &mut String {
    name
}

fn main() {
    assert_loads_and_hits(
        (3, 6),
        sendable(async {
            let user = User::find(7).unwrap();
            assert_eq!(lifetimes("11", "empty").await, Ok(2));
            assert_eq!([opaque("11").await, generic(1, &1), moved("11".into()).await], [2; 3]);
            assert_eq!(optional("a", Some("b")).await, optional("a", Some("b")).await);
            assert!(moved_value(user.clone()).await);
            assert_eq!(patterns(&user, (0, 0), true).await, not_sync(7, Cell::new(0)).await);
            assert_eq!(needed_afterwards("1".into()).await, 1);
            assert_eq!(opaque(borrowed_back(&mut "other".into()).replace("other", "11")).await, 2);
        }),
    );
}
