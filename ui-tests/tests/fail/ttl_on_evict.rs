use mtc_runtime::cache_evict;
use mtc_ui_tests::User;

#[cache_evict(USERS, key = id, ttl = 60)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
