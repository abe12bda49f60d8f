use mtc_runtime::cache_evict;
use mtc_ui_tests::AUTHOR;

#[cache_evict(tag = AUTHOR.of(name))]
pub async fn method(name: &str) -> usize {
    name.len()
}

fn main() {}
