use mtc_runtime::cache_update;
use mtc_ui_tests::{Transaction, User};

#[cache_update(USERS, key = id, autocommit(_tx))]
pub async fn method(_tx: &mut Transaction<'_>, id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
