//! Keeps a subscription, and applies what arrives on it.

use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    clock::Moment,
    node::{Link, Node, bounded},
    protocol::{Message, Target, Token, Unreadable},
};

pub(super) async fn run(node: Arc<Node>) {
    let Some(link) = &node.link else { return };
    let settings = &node.settings;
    let channels = [link.channel.to_string(), link.heartbeat_channel(node.id)];
    let patience = settings.max_staleness + settings.l2_timeout;
    let (mut first, mut failing) = (true, false);
    loop {
        let next_attempt = Instant::now() + settings.heartbeat_interval();
        let ear = Arc::new(Ear { node: Arc::clone(&node), id: node.token(), heard: Notify::new() });
        let hearing = Arc::clone(&ear);
        let subscribing =
            link.store.subscribe(&channels, Arc::new(move |bytes| hearing.hear(bytes)));
        match bounded(settings.connect_timeout, subscribing).await {
            Ok(ended) => {
                failing = false;
                // Heartbeats name the subscription only from here, so none vouches for the gap.
                resync(&node, first);
                link.health.send_modify(|health| health.subscription = Some(ear.id));
                tokio::select! {
                    biased;
                    () = ended => tracing::debug!("the subscription has ended"),
                    () = ear.until_silent(link, patience) => tracing::debug!("the subscription is silent"),
                }
                link.health.send_modify(|health| health.subscription = None);
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot subscribe, so L1 entries last `max_staleness`: {error}");
                }
                link.health.send_modify(|health| health.failure = Some(error));
            }
        }
        first = false;
        sleep_until(next_attempt).await;
    }
}

/// Messages may have been lost, so everything in L1 and in flight is void.
fn resync(node: &Node, at_start_up: bool) {
    for region in node.regions.all() {
        region.begin_era(None);
    }
    node.counters.resyncs.add((!at_start_up).into());
}

/// The receiving end of one subscription.
struct Ear {
    node: Arc<Node>,
    id: Token,
    heard: Notify,
}

impl Ear {
    fn hear(&self, bytes: &[u8]) {
        let node = &self.node;
        match Message::decode(bytes) {
            Ok(Message::Written { sender, .. }) if sender == node.id => {}
            Ok(Message::Written { target, generation, .. }) => {
                match (node.regions.by_id(target.region()), target) {
                    (Some(region), Target::Region(_)) => node.cleared(&region, generation),
                    _ => node.forget(target),
                }
                node.counters.messages_received.bump();
            }
            Ok(Message::Heartbeat { subscription, sent_at }) if subscription == self.id => {
                node.heard_heartbeat(Moment(sent_at));
                self.heard.notify_one();
            }
            Ok(Message::Heartbeat { .. }) => {}
            Err(unreadable) => {
                if unreadable == Unreadable::UnknownFormat {
                    resync(node, false);
                }
                node.counters.messages_malformed.bump();
            }
        }
    }

    /// A link can go silent without closing.
    async fn until_silent(&self, link: &Link, patience: Duration) {
        while timeout(patience, self.heard.notified()).await.is_ok() {
            link.health.send_if_modified(|health| !std::mem::replace(&mut health.heard, true));
        }
    }
}
