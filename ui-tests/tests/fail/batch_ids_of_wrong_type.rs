use mtc_runtime::cached_batch;
use mtc_ui_tests::{USERS, User};

#[cached_batch(USERS, keys = ids, row_key = ret.id)]
pub async fn method(ids: &[u8]) -> Vec<User> {
    ids.iter().filter_map(|id| User::find((*id).into())).collect()
}

fn main() {}
