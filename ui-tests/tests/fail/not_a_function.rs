use mtc_runtime::cached_read;

#[cached_read(USERS, key = id)]
pub struct Repository;

fn main() {}
