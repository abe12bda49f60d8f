use mtc_runtime::cached_batch;
use mtc_ui_tests::User;

#[cached_batch(USERS, keys = ids, row_key = ret.id)]
pub async fn method(tenant: i64, ids: &[i64]) -> Vec<User> {
    ids.iter().filter_map(|id| User::find(tenant + id)).collect()
}

fn main() {}
