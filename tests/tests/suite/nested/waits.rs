//! Nested reads wait for other loads, but never in a cycle.

use futures_util::future::join_all;
use mtc_runtime::{Region, cached_read};
use mtc_tests::{Mode, Node, Point, Rig, in_modes, pass};
use std::time::Duration;
use tokio::time::Instant;

use super::{PAGES, SECTIONS, builds, page, rows, section, truth};

static RINGS: [Region<i64, ()>; 2] = [Region::new("ring"), Region::new("other ring")];

/// Reads the next key of a ring of `size`, `steps` times over. Each body waits for the others to begin.
#[cached_read(RINGS[key as usize % 2], key = key, cache = node.cache, skip(node, size, steps))]
async fn ring(node: &Node, key: i64, size: i64, steps: i64) {
    pass(5).await;
    if steps > 0 {
        Box::pin(ring(node, (key + 1) % size, size, steps - 1)).await;
    }
}

/// Each node starts at the key of its place. Those of a second turn only wait for others at first.
async fn time_of(nodes: &[&Node], turns: i64) -> Duration {
    let (began, size) = (Instant::now(), nodes.len() as i64);
    let starts =
        (0..turns).flat_map(|turn| nodes.iter().zip(turn..).map(move |start| (turn, start)));
    join_all(starts.map(async |(turn, (node, key))| {
        pass(turn as u64).await;
        ring(node, key % size, size, 2 * size).await;
    }))
    .await;
    began.elapsed()
}

in_modes!(#[tokio::test(start_paused = true)] a_cycle_on_one_node_takes_no_time: l1_only, l2_only, both);
async fn a_cycle_on_one_node_takes_no_time(mode: Mode) {
    for (size, most_loads) in [(1, 99), (2, 99), (3, 99), (1, 1), (2, 1), (4, 1)] {
        let rig = Rig::paused_with(mode, |builder| builder.max_loads(most_loads)).await;
        let took = time_of(&vec![&rig.a; size], 1).await;
        assert!(took < Duration::from_millis(200), "{size} keys, {most_loads} loads: {took:?}");
    }
}

in_modes!(#[tokio::test(start_paused = true)] a_cycle_across_nodes_is_found_within_a_moment: l2_only, both);
async fn a_cycle_across_nodes_is_found_within_a_moment(mode: Mode) {
    for (turns, most_loads) in [(1, 99), (2, 99), (1, 1), (2, 1)] {
        for shape in ["ab", "aab", "abab", "ababab"] {
            let rig = Rig::paused_with(mode, |builder| builder.max_loads(most_loads)).await;
            let nodes =
                Vec::from_iter(shape.chars().map(|node| if node == 'a' { &rig.a } else { &rig.b }));
            let took = time_of(&nodes, turns).await;
            assert!(
                took < Duration::from_secs(2),
                "{shape}, {turns} turns, {most_loads} loads: {took:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_cycle_across_nodes_on_redis_ends_although_no_lease_or_wait_would() {
    let rig = Rig::racing(Mode::Both).await;
    tokio::time::timeout(mtc_tests::PATIENCE, time_of(&[&rig.a, &rig.b], 2)).await.unwrap();
}

in_modes!(#[tokio::test(start_paused = true)] a_chain_of_waits_is_no_cycle: l1_only, l2_only, both);
async fn a_chain_of_waits_is_no_cycle(mode: Mode) {
    let rig = Rig::paused(mode).await;
    let slow = rig.db.hold(Point::Loaded);
    // The page on `a` waits for the section on `b`, which waits for the row on `a`.
    let row = rig.a.spawn_read(0);
    pass(5).await;
    let middle = rig.b.spawn(async |node| section(&node, 0).await);
    pass(5).await;
    let pages = [&rig.a, &rig.a, &rig.b].map(|node| node.spawn(async |node| page(&node).await));
    pass(5_000).await;
    slow.open();
    assert_eq!((row.await.unwrap(), middle.await.unwrap()), (None, truth(&rig, 0..3)));
    assert!(join_all(pages).await.into_iter().all(|page| page.unwrap() == truth(&rig, 0..6)));
    let built = [SECTIONS.name(), PAGES.name()].map(|region| builds(&rig, mode, region));
    assert_eq!((rig.db.loads(), built), (6, [2, 1]));
}

in_modes!(#[tokio::test(start_paused = true)] nested_reads_keep_to_the_max_loads_of_their_region: l1_only, both);
async fn nested_reads_keep_to_the_max_loads_of_their_region(mode: Mode) {
    let rig = Rig::paused_with(mode, |builder| builder.max_loads(2)).await;
    let held: Vec<_> = (0..9).map(|_| rig.db.hold(Point::Loaded)).collect();
    let reading = rig
        .a
        .spawn(async |node| node.cache.scope(PAGES.get_or_load((), || rows(&node, 0..9))).await);
    pass(1_000).await;
    assert_eq!(rig.db.loads(), 2);
    drop(held);
    assert_eq!(reading.await.unwrap(), truth(&rig, 0..9));
}
