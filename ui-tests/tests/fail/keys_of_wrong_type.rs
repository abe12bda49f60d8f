use mtc_runtime::cache_evict;
use mtc_ui_tests::USERS;

#[cache_evict(USERS, keys = names)]
pub async fn method(names: &[String]) -> usize {
    names.len()
}

fn main() {}
