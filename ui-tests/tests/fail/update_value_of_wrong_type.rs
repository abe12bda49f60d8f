use mtc_runtime::cache_update;
use mtc_ui_tests::USERS;

#[cache_update(USERS, key = id)]
pub async fn write(id: i64) -> Result<u64, String> {
    Ok(id.unsigned_abs())
}

fn main() {}
