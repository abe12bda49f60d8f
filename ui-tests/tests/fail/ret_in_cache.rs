use mtc_runtime::cache_update;
use mtc_ui_tests::User;

#[cache_update(USERS, key = id, cache = ret.cache)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
