use mtc_runtime::cached_read;
use mtc_ui_tests::{USERS, User};

#[cached_read(USERS, key = name)]
pub async fn find(name: &str) -> Option<User> {
    User::find(name.parse().ok()?)
}

fn main() {}
