use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = id)]
pub async fn find(id: i64, with_deleted: bool) -> Option<User> {
    User::find(id).filter(|_| with_deleted)
}

fn main() {}
