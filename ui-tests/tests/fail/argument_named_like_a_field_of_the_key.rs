use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = user.id)]
pub async fn find(user: &User, id: i64) -> Option<User> {
    User::find(user.id + id)
}

fn main() {}
