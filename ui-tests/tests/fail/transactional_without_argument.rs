use mtc_runtime::cache_update;
use mtc_ui_tests::User;

#[cache_update(USERS, key = id, transactional)]
pub async fn method(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
