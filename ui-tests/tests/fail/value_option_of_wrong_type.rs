use mtc_runtime::cache_update;
use mtc_ui_tests::{USERS, User};

#[cache_update(USERS, key = id, value = ret.name)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
