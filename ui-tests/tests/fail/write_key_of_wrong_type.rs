use mtc_runtime::cache_evict;
use mtc_ui_tests::{USERS, User};

#[cache_evict(USERS, key = ret.name)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
