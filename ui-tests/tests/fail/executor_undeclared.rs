use mtc_runtime::cache_update;
use mtc_ui_tests::User;

pub trait Executor {}

#[cache_update(USERS, key = id)]
pub async fn method<E: Executor>(_db: E, id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
