use mtc_runtime::cache_evict;
use mtc_ui_tests::User;

#[cache_evict(tag = AUTHOR.of(ret.id), new_row)]
pub async fn create(id: i64) -> Option<User> {
    User::find(id)
}

fn main() {}
