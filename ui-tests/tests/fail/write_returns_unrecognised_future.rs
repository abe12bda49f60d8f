use mtc_runtime::cache_evict;
use mtc_ui_tests::USERS;

type Later = std::future::Ready<()>;

#[cache_evict(USERS, key = id)]
pub fn touch(id: i64) -> Later {
    std::future::ready(())
}

fn main() {}
