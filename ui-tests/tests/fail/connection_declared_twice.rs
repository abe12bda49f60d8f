use mtc_runtime::cache_update;
use mtc_ui_tests::{PgConnection, User};

#[cache_update(USERS, key = id, transactional(_db), autocommit(_db))]
pub async fn method(_db: &mut PgConnection, id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
