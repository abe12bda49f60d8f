use mtc_runtime::cached_read;
use mtc_ui_tests::{PgConnection, User};

#[cached_read(USERS, key = id, skip(_db))]
pub async fn method(_db: &mut PgConnection, id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
