//! `sliding_ttl`: a read puts a value's end in L2 off, once a quarter of its TTL has gone.

use std::sync::Arc;

use crate::{
    protocol::{Op, State, millis},
    read::{Fetch, Hit, Next, Policy, Source},
    shared::SharedCache,
    store::Command,
};

pub(super) struct SlidingExpiry {
    shared: Option<Arc<SharedCache>>,
    /// They go out together, when the call ends.
    extensions: Vec<Command>,
}

impl SlidingExpiry {
    pub fn new(fetch: &Fetch) -> Self {
        Self { shared: fetch.reader.shared.clone(), extensions: Vec::new() }
    }
}

impl Policy for SlidingExpiry {
    fn on_hit(&mut self, fetch: &Fetch, place: usize, hit: &Hit) -> Next {
        let ttl = fetch.region.settings.ttl;
        if let (Source::L2(hit), Some(shared)) = (&hit.source, &self.shared)
            && hit.reply.record.state == State::Value
            && !hit.has_deadline
            && hit.ends < hit.asked + ttl * 3 / 4
        {
            let extend =
                Op::Extend { serial: hit.reply.record.serial, ttl: millis(ttl) + hit.grace };
            self.extensions.push(shared.commands().on_entry(fetch.id(place), extend));
        }
        Next::Serve
    }
}

impl Drop for SlidingExpiry {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            shared.send_unawaited(std::mem::take(&mut self.extensions));
        }
    }
}
