//! The real runtime on three nodes, in virtual time, against a faulty L2. A seed decides everything.
//!
//! `MTC_SEEDS=17..18` picks the seeds, and a single seed prints its history. The default is `0..200`.

mod deadlines;
mod faults;
mod features;
mod l1;
mod network;
mod repository;
mod run;
mod servers;
mod trees;

use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("MTC_SEEDS") else { return 0..200 };
    let ends = range
        .split_once("..")
        .and_then(|(from, to)| Some(from.trim().parse().ok()?..to.trim().parse().ok()?));
    ends.expect("MTC_SEEDS is a range, such as 0..1000")
}

#[test]
fn the_promises_hold_for_every_seed() {
    let seeds = seeds();
    let (next, reads, hits) = (AtomicU64::new(seeds.start), AtomicU64::new(0), AtomicU64::new(0));
    let (handovers, counts) = (AtomicU64::new(0), Mutex::new(BTreeMap::<_, u64>::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|seed| *seed < seeds.end)
        {
            let history = std::panic::catch_unwind(|| run::simulate(seed));
            let verdict = history.map_err(|_| "a panic".to_owned()).and_then(|history| {
                if seeds.end - seeds.start == 1 {
                    println!("{history}");
                }
                reads.fetch_add(history.reads.len() as u64, Relaxed);
                hits.fetch_add(
                    history.reads.iter().filter(|read| !read.loaded).count() as u64,
                    Relaxed,
                );
                handovers.fetch_add(history.handovers as u64, Relaxed);
                for (name, count) in &history.counts {
                    *counts.lock().entry(*name).or_default() += count;
                }
                history.check()
            });
            if let Err(breach) = verdict {
                next.store(seeds.end, Relaxed);
                panic!("seed {seed}: {breach}\nto see it again: MTC_SEEDS={seed}..{}", seed + 1);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let (reads, hits) = (reads.into_inner(), hits.into_inner());
    println!("seeds {seeds:?}: {reads} answers checked, {hits} of them from the cache");
    println!("{} handovers to a new primary", handovers.into_inner());
    let counts = counts.into_inner();
    println!("{counts:?}");
    for (name, _) in features::COUNTS.iter().filter(|_| seeds.end - seeds.start >= 1_000) {
        assert!(counts[name] > 0, "there were no {name}");
    }
    assert!(counts["takeovers"] > 0 || seeds.end - seeds.start < 200, "no writer died");
    assert!(counts["suspensions"] > 0 || seeds.end - seeds.start < 200, "no replay was long");
    assert!(counts["hits of trees"] > 0 || seeds.end - seeds.start < 200, "no tree was shared");
    assert!(hits > reads / 4, "a cache that answers so little proves nothing");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in seeds().take((seeds().count() / 10).max(20)) {
        let [first, second] = [(); 2].map(|()| run::simulate(seed).to_string());
        let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
        assert!(first == second, "seed {seed}: {difference:#?}");
    }
}

#[test]
fn the_lua_scripts_give_the_same_replies_to_the_same_histories() {
    let (redis, mut compared) = (mtc_tests::Redis::start(), 0);
    for seed in seeds().take((seeds().count() / 100).max(20)) {
        let mut replay = mtc_runtime::contract::Replay::new(&redis.url());
        for event in run::trace(seed) {
            match event {
                servers::Event::Ran(ran) => compared += usize::from(replay.check(&ran.0, &ran.1)),
                servers::Event::Evicted(key) => replay.remove(&key),
            }
        }
    }
    println!("{compared} replies compared");
    assert!(compared > 100);
}
