//! Allocations in a hit, and heap bytes for each entry.

use mtc_bench::{Product, heading};
use mtc_runtime::{Cache, Region, block_on, cached_read};
use mtc_tests::Redis;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use std::{alloc::System, hint::black_box, sync::Arc, time::Duration};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

static NUMBERS: Region<i64, i64> = Region::new("number");
static PRODUCTS: Region<String, Arc<Product>> = Region::new("product");

#[cached_read(NUMBERS, key = id)]
fn number(id: i64) -> i64 {
    id
}

#[cached_read(PRODUCTS, key = name)]
async fn product(name: &str) -> Arc<Product> {
    Arc::new(Product::new(1, 1))
}

/// Bytes for each entry that `fill` leaves on the heap, less its key and value.
fn overhead(entries: i64, fill: impl FnOnce()) -> f64 {
    let live = || HEAP.stats().bytes_allocated as f64 - HEAP.stats().bytes_deallocated as f64;
    let before = live();
    fill();
    (live() - before) / entries as f64 - 2.0 * size_of::<i64>() as f64
}

fn main() {
    let redis = Redis::start();
    let start = |capacity| {
        block_on(Cache::builder("bench").redis(redis.url()).l1_capacity(capacity).install())
            .unwrap()
    };
    heading(&["Heap bytes for an entry, beyond key and value", "mtc", "moka", "Ratio"]);
    for entries in [10_000, 100_000] {
        let cache = start(entries as u64);
        let ours = overhead(entries, || {
            (0..entries).for_each(|id| _ = number(id));
            assert_eq!(cache.stats().region("number").l1_size, entries as u64);
        });
        block_on(cache.shutdown());
        let mut kept = None;
        let moka = overhead(entries, || {
            let moka = moka::sync::Cache::builder()
                .max_capacity(entries as u64)
                .time_to_live(Duration::from_mins(1))
                .build();
            (0..entries).for_each(|id| moka.insert(id, id));
            moka.run_pending_tasks();
            kept = Some(moka);
        });
        println!("| {entries} entries | {ours:.0} | {moka:.0} | {:.2} |", ours / moka);
    }

    let cache = start(10_000);
    let hits = async |count| {
        let before = HEAP.stats().allocations;
        for _ in 0..count {
            black_box(product("kettle").await);
        }
        HEAP.stats().allocations - before
    };
    block_on(hits(1_000));
    heading(&["Allocations, the cache's own thread included", "In a million hits"]);
    println!("| `Arc`, `&str` | {} |", block_on(hits(1_000_000)));
    block_on(cache.shutdown());
}
