use mtc_runtime::cached_read;
use mtc_ui_tests::{DbError, USERS, User};

#[cached_read(USERS, key = id, not_found = DbError::NotFound)]
pub async fn method(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
