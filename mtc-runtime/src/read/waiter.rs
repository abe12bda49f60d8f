//! Who waits for whom in this process, so that no wait closes a cycle.
//!
//! A body waits for each read in it, a nested read may wait for another call's flight, and a call that is
//! queued under `max_loads` waits for the running loads. Each wait is noted before its check. So of the waits
//! in a cycle, the last to begin finds it.

use foldhash::HashSet;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

use crate::shared::SharedCache;

/// A call that holds up more than this many others does not wait.
const MOST_HELD_UP: usize = 1_000;

#[derive(Default)]
pub(crate) struct Waiter {
    /// The call whose body this one is part of.
    parent: Option<Arc<Self>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The others that wait for this one, each under a number of its own.
    waiting: BTreeMap<u64, Arc<Waiter>>,
    last_number: u64,
    leases: Option<Leases>,
}

/// Where a call may hold leases, and their rank.
pub(super) type Leases = (Arc<SharedCache>, u64);

/// One wait, until it is dropped.
pub(crate) struct Wait {
    awaited: Arc<Waiter>,
    number: u64,
}

impl Waiter {
    pub(super) fn new(parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { parent, state: Mutex::default() })
    }

    /// Without a check, which is right only while `awaited` waits for nothing.
    pub fn follow(self: &Arc<Self>, awaited: &Arc<Self>) -> Wait {
        let state = &mut *awaited.state.lock();
        state.last_number += 1;
        state.waiting.insert(state.last_number, Arc::clone(self));
        Wait { awaited: Arc::clone(awaited), number: state.last_number }
    }

    /// `None` if one of them waits for this call.
    pub fn wait_for<'a>(
        self: &Arc<Self>,
        all: impl Iterator<Item = &'a Arc<Self>>,
    ) -> Option<Vec<Wait>> {
        let mut awaited = HashSet::default();
        let all = all.filter(|one| awaited.insert(Arc::as_ptr(one)));
        let waits = all.map(|one| self.follow(one)).collect();
        self.held_up()?.iter().all(|one| !awaited.contains(&Arc::as_ptr(one))).then_some(waits)
    }

    /// All that wait for this call, directly or not. `None` if they are too many.
    pub(super) fn held_up(self: &Arc<Self>) -> Option<Vec<Arc<Self>>> {
        let (mut found, mut seen) =
            (vec![Arc::clone(self)], HashSet::from_iter([Arc::as_ptr(self)]));
        let mut visited = 0;
        while let Some(call) = found.get(visited).cloned() {
            let state = call.state.lock();
            let waiting = call.parent.iter().chain(state.waiting.values().take(MOST_HELD_UP + 2));
            found.extend(waiting.filter(|one| seen.insert(Arc::as_ptr(one))).cloned());
            (found.len() <= MOST_HELD_UP + 1).then(|| visited += 1)?;
        }
        Some(found.split_off(1))
    }

    pub(super) fn leases(&self) -> Option<Leases> {
        self.state.lock().leases.clone()
    }

    pub(super) fn set_leases(&self, leases: Leases) {
        self.state.lock().leases = Some(leases);
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.awaited.state.lock().waiting.remove(&self.number);
    }
}

#[test]
fn the_wait_that_would_close_a_cycle_is_refused() {
    let [one, two] = [(); 2].map(|()| Waiter::new(None));
    let [in_one, in_two] = [&one, &two].map(|parent| Waiter::new(Some(Arc::clone(parent))));
    let first = in_one.wait_for([&two].into_iter());
    assert!(first.is_some() && in_two.wait_for([&one].into_iter()).is_none());
    drop(first);
    assert!(in_two.wait_for([&one].into_iter()).is_some());

    let crowd: Vec<_> = (0..MOST_HELD_UP).map(|_| Waiter::new(None).follow(&two)).collect();
    assert!(
        two.held_up().is_some_and(|all| all.len() == crowd.len()) && in_two.held_up().is_none()
    );
}
