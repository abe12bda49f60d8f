//! The keys of one region whose loads have failed lately, and when to try each again.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::time::Duration;

use crate::{clock::Moment, protocol::Id};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Further keys have no pauses.
const MOST_KEYS: usize = 100_000;

#[derive(Default)]
pub(crate) struct Backoff(Mutex<HashMap<u64, Pause>>);

struct Pause {
    length: Duration,
    ends: Moment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// No load has failed.
    Free,
    /// This call tries again, and the others wait on.
    Retry,
    Wait,
}

impl Backoff {
    pub fn turn(&self, id: Id, now: Moment) -> Turn {
        match self.0.lock().get_mut(&id.short()) {
            None => Turn::Free,
            Some(pause) if now < pause.ends => Turn::Wait,
            Some(pause) => {
                pause.length = LONGEST_PAUSE.min(2 * pause.length);
                pause.ends = now + pause.length;
                Turn::Retry
            }
        }
    }

    pub fn failed(&self, id: Id, now: Moment) {
        let mut pauses = self.0.lock();
        if pauses.len() < MOST_KEYS || pauses.contains_key(&id.short()) {
            let pause =
                pauses.entry(id.short()).or_insert(Pause { length: FIRST_PAUSE, ends: now });
            pause.ends = now + pause.length;
        }
    }

    pub fn succeeded(&self, id: Id) {
        self.0.lock().remove(&id.short());
    }

    /// Forgets the keys that nobody has tried again.
    pub fn tidy(&self, now: Moment) {
        self.0.lock().retain(|_, pause| now < pause.ends + LONGEST_PAUSE);
    }
}
