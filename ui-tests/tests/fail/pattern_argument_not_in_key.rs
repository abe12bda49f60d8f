use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = id)]
pub async fn find((tenant, id): (i64, i64)) -> Option<User> {
    User::find(tenant + id)
}

fn main() {}
