use mtc_runtime::cached_read;
use mtc_ui_tests::{USERS, User};

#[cached_read(USERS, key = id, min_version = seen)]
pub async fn read(id: i64, seen: u64) -> Option<User> {
    User::find(id)
}

fn main() {}
