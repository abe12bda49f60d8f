use mtc_runtime::cached_batch;
use mtc_ui_tests::User;

#[cached_batch(USERS, keys = ids, row_key = ret.id)]
pub async fn method(ids: impl Iterator<Item = i64>) -> Vec<User> {
    ids.filter_map(User::find).collect()
}

fn main() {}
