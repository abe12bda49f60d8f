//! Dates a feed's progress on this node's own clock.
//!
//! A follower publishes `Started` before it writes a marker into the database's log, and `Confirmed` once every
//! commit before that marker has been invalidated. A `Started` that arrives after one of this node's heartbeats
//! was published after that heartbeat was sent. So its `Confirmed` vouches for that moment, whatever delays or
//! pauses there were in between.

use parking_lot::Mutex;
use std::collections::VecDeque;

use super::{Server, SharedCache};
use crate::protocol::{FeedMessage, FeedNews, Moment, Token};

/// About half a minute of one follower's.
const MOST_MARKERS: usize = 256;

/// The markers that have been started on one subscription, each with a moment from before that.
#[derive(Default)]
pub(super) struct Markers(Mutex<VecDeque<(Token, Moment)>>);

impl Markers {
    pub fn hear(&self, shared: &SharedCache, server: &Server, message: FeedMessage) {
        // A copy that a Cluster relays from another server is in no order with this one's messages.
        let routes = shared.router.routes.load();
        if !routes
            .owner(message.partition.into())
            .is_some_and(|owner| std::ptr::eq(&raw const **owner, server))
        {
            return;
        }
        let _ = shared.feed_news.as_ref().map(|listeners| listeners.send(message));
        let mut markers = self.0.lock();
        match message.news {
            FeedNews::Started(marker) => {
                markers.truncate(MOST_MARKERS - 1);
                server
                    .health
                    .borrow()
                    .heard_at
                    .inspect(|before| markers.push_front((marker, *before)));
            }
            FeedNews::Confirmed(marker) => {
                let as_of =
                    markers.iter().find(|started| started.0 == marker).map(|started| started.1);
                server.health.modify(|health| health.feed_as_of = health.feed_as_of.max(as_of));
                let all =
                    routes.owners.iter().map(|owner| owner.as_ref()?.health.borrow().feed_as_of);
                all.min().flatten().inspect(|as_of| shared.local.extend_feed_trust(*as_of));
            }
            _ => {}
        }
    }
}
