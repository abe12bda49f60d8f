use mtc_runtime::{Region, cached_read};

static NAMES: Region<(String, i64), String> = Region::new("name");

#[cached_read(NAMES, key = (tenant, id))]
pub async fn name(tenant: &str, id: u32) -> String {
    format!("{tenant}{id}")
}

fn main() {}
