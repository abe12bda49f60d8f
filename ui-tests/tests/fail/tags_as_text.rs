use mtc_runtime::cached_read;
use mtc_ui_tests::{USERS, User};

#[cached_read(USERS, key = id, tags = ["users"])]
pub async fn method(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
