use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = id, key = id + 1)]
pub async fn find(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
