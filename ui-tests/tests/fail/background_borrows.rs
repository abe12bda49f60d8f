use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = id, background)]
pub async fn read(id: &i64) -> Option<User> {
    User::find(*id)
}

fn main() {}
