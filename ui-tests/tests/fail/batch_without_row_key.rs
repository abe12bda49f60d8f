use mtc_runtime::cached_batch;
use mtc_ui_tests::{USERS, User};

#[cached_batch(USERS, keys = ids)]
pub async fn method(ids: &[i64]) -> Vec<User> {
    ids.iter().filter_map(|id| User::find(*id)).collect()
}

fn main() {}
