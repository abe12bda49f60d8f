//! How many reads L1 answers when it is too small, beside bare moka on the same trace.

use fastrand::Rng;
use mtc_bench::{heading, zipf};
use mtc_runtime::{Cache, Region, block_on, cached_read};
use std::time::Duration;

const KEYS: usize = 100_000;
const READS: usize = 1_000_000;

static NUMBERS: Region<i64, i64> = Region::new("number");

#[cached_read(NUMBERS, key = id, cache = cache, skip(cache))]
fn number(cache: &Cache, id: i64) -> i64 {
    id
}

pub fn run() {
    let skewed = zipf(KEYS, READS, &mut Rng::with_seed(2));
    // After every 40,000 reads, 10,000 keys that are never read again.
    let mut unseen = KEYS as i64..;
    let scan = |reads: &[i64]| {
        reads.iter().copied().chain(unseen.by_ref().take(10_000)).collect::<Vec<_>>()
    };
    let polluted: Vec<_> = skewed.chunks(40_000).flat_map(scan).collect();

    heading(&["Hit rate", "mtc", "moka", "Points apart"]);
    for (name, trace) in [("Zipf", &skewed), ("Zipf with scans", &polluted)] {
        for percent in [1, 10] {
            let capacity = (KEYS * percent / 100) as u64;
            let cache = block_on(Cache::builder("bench").l1_capacity(capacity).build()).unwrap();
            let moka = moka::sync::Cache::builder()
                .max_capacity(capacity)
                .time_to_live(Duration::from_mins(1))
                .build();
            let mut hits = 0;
            for &id in trace {
                number(&cache, id);
                moka.get(&id).map_or_else(|| moka.insert(id, id), |_| hits += 1);
            }
            let [ours, moka] = [cache.stats().region("number").l1_hits, hits]
                .map(|hits| 100.0 * hits as f64 / trace.len() as f64);
            println!(
                "| {name}, {percent}% capacity | {ours:.2}% | {moka:.2}% | {:+.2} |",
                ours - moka
            );
        }
    }
}
