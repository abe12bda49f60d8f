use mtc_runtime::cached_read;
use mtc_ui_tests::{USERS, User};

#[cached_read(USERS, key = id)]
pub async fn find(id: i64) -> Option<User> {
    User::find(id.to_string())
}

fn main() {}
