use mtc_runtime::cache_update;
use mtc_ui_tests::User;

#[cache_update(USERS, key = id, new_row)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
