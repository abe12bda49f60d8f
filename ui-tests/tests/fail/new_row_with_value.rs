use mtc_runtime::cache_update;
use mtc_ui_tests::User;

#[cache_update(USERS, key = ret.id, new_row = true)]
pub async fn write(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
