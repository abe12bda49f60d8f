use std::{sync::Arc, time::Duration};

use crate::{
    clock::Moment,
    l1::{Claim, Held, L1Entry, L1Limits, L1Store, Tickets},
    protocol::{Id, State},
};

fn entry() -> L1Entry {
    weighing(0)
}

fn weighing(bytes: u32) -> L1Entry {
    let ticket = Tickets::default().take(Id::region("", ""));
    let claim = Claim { ticket, era: 0, tag_writes: 0, began: Moment::default() };
    let row = Arc::new(());
    L1Entry(Held {
        bytes,
        claim,
        expires: Moment::NEVER,
        state: State::Value,
        version: None,
        row,
        tags: None,
        timed: false,
    })
}

/// Checks that a store gives back what it was given, lets go of it when told, and keeps its bounds.
///
/// # Panics
///
/// If it does not.
pub fn l1_store<S: L1Store>(make: impl Fn(&L1Limits) -> S) {
    let limits =
        L1Limits { capacity: 100, max_bytes: None, ttl: Duration::from_hours(1), idle_ttl: None };
    let store = make(&limits);
    let holds = |slot, entry: &L1Entry| {
        let (same, mut lent) = (|held: &L1Entry| Arc::ptr_eq(&held.0.row, &entry.0.row), false);
        store.read(slot, &mut |held| lent = same(held));
        lent && store.get(slot).as_ref().is_some_and(same)
    };
    let (first, second) = (entry(), entry());
    assert!(store.get(1).is_none(), "a new store holds something");
    store.insert(1, first.clone());
    store.insert(u64::MAX, first.clone());
    assert!(holds(1, &first), "a store with room refused an entry");
    store.insert(1, second.clone());
    assert!(
        holds(1, &second) && holds(u64::MAX, &first),
        "an insert did not replace just its slot"
    );
    assert_eq!(store.usage().entries, 2);
    store.remove(1);
    assert!(
        store.get(1).is_none() && holds(u64::MAX, &first),
        "a remove did not drop just its slot"
    );
    store.clear();
    assert!(store.get(u64::MAX).is_none(), "a clear left an entry");
    assert_eq!(store.usage().evictions, 0, "what was dropped on request counts as evicted");

    store.insert(u64::MAX, second.clone());
    assert!(store.usage().entries == 1 && holds(u64::MAX, &second), "a clear took a later entry");

    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (store, mut random) = (&store, fastrand::Rng::with_seed(seed));
            scope.spawn(move || (0..500).for_each(|_| store.insert(random.u64(..), entry())));
        }
    });
    let usage = store.usage();
    assert!((1..=100).contains(&usage.entries), "{} entries in a store for 100", usage.entries);
    assert!(usage.evictions > 0, "no eviction was counted");

    for (bytes, fitting) in [(1, 100), (500, 20), (10_001, 0)] {
        let store = make(&L1Limits { max_bytes: Some(10_000), ..limits });
        for slot in 0..500 {
            store.insert(slot, weighing(bytes));
        }
        let entries = store.usage().entries;
        assert!(
            (fitting / 2..=fitting).contains(&entries),
            "{entries} of {bytes} bytes in a store for 10,000"
        );
    }
}
