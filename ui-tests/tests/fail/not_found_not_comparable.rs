use mtc_runtime::cached_read;
use mtc_ui_tests::{DbError, USERS, User};

#[cached_read(USERS, key = id, not_found = DbError::Io(std::io::Error::other("gone")))]
pub async fn method(id: i64) -> Result<User, DbError> {
    User::find(id).ok_or(DbError::NotFound)
}

fn main() {}
