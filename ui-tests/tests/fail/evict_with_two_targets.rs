use mtc_runtime::cache_evict;
use mtc_ui_tests::User;

#[cache_evict(USERS, key = id, all)]
pub async fn method(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
