use mtc_runtime::cache_evict;
use mtc_ui_tests::USERS;

#[cache_evict(USERS, key = id, version = ret)]
pub async fn write(id: i64) -> Result<u64, String> {
    Ok(id.unsigned_abs())
}

fn main() {}
