//! Keeps a subscription, and applies what arrives on it.

use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    clock::Moment,
    node::{Link, Node, Server, bounded},
    protocol::{Message, Target, Token, Unreadable},
};

/// A retired server is listened to for as long as its subscription lasts, for the handover.
pub(super) async fn run(node: &Arc<Node>, link: &Link, server: &Arc<Server>) {
    let settings = &node.settings;
    let channels = [link.channel.to_string(), link.heartbeat_channel(node.id)];
    let patience = settings.max_staleness + settings.l2_timeout;
    let mut first = true;
    while !server.retired.is_cancelled() {
        let mut next_attempt = Instant::now() + settings.heartbeat_interval();
        let (id, heard) = (node.token(), Notify::new());
        let ear = Arc::new(Ear { node: Arc::clone(node), server: Arc::clone(server), id, heard });
        let (hearing, outdated) = (Arc::clone(&ear), server.resubscribe.notified());
        let subscribing =
            server.store.subscribe(&channels, Arc::new(move |bytes| hearing.hear(bytes)));
        match bounded(settings.connect_timeout, subscribing).await {
            Ok(ended) => {
                // Heartbeats name the subscription only from here, so none vouches for the gap.
                ear.note_gap();
                node.counters.resyncs.add((!first).into());
                server.health.send_modify(|health| {
                    (health.subscription, health.deafness) = (Some(ear.id), None);
                });
                tokio::select! {
                    biased;
                    () = ended => tracing::debug!("the subscription has ended"),
                    () = outdated => next_attempt = Instant::now(),
                    () = ear.until_silent(patience) => tracing::debug!("the subscription is silent"),
                }
                server.health.send_modify(|health| health.subscription = None);
            }
            Err(error) => {
                if error.is_news(server.health.borrow().deafness.as_ref()) {
                    let server = server.name();
                    tracing::warn!(
                        server,
                        "cannot subscribe, so L1 entries last `max_staleness`: {error}"
                    );
                }
                server.health.send_modify(|health| health.deafness = Some(error));
            }
        }
        first = false;
        sleep_until(next_attempt).await;
    }
}

/// The receiving end of one subscription.
struct Ear {
    node: Arc<Node>,
    server: Arc<Server>,
    id: Token,
    heard: Notify,
}

impl Ear {
    fn hear(&self, bytes: &[u8]) {
        let Some(link) = &self.node.link else { return };
        match Message::decode(bytes) {
            Ok(Message::Written { sender, target, generation }) => {
                if link.topology.is_some() {
                    self.server.announced.lock().push(self.node.now(), target);
                }
                if sender != self.node.id {
                    self.apply(target, generation);
                }
            }
            Ok(Message::Heartbeat { subscription, sent_at }) if subscription == self.id => {
                let sent_at = Some(Moment(sent_at).min(self.node.now().next()));
                self.server
                    .health
                    .send_modify(|health| health.heard_at = health.heard_at.max(sent_at));
                self.node.renew_trust(link);
                self.heard.notify_one();
            }
            Ok(Message::Heartbeat { .. }) => {}
            Err(unreadable) => {
                if unreadable == Unreadable::UnknownFormat {
                    self.note_gap();
                    self.node.counters.resyncs.bump();
                }
                self.node.counters.messages_malformed.bump();
            }
        }
    }

    fn apply(&self, target: Target, generation: Token) {
        let node = &self.node;
        match (node.regions.by_id(target.region()), target) {
            (Some(region), Target::Region { part, .. }) => node.cleared(&region, part, generation),
            _ => node.forget(target),
        }
        node.counters.messages_received.bump();
    }

    /// Writes may have gone unheard until now.
    fn note_gap(&self) {
        self.node.resync();
        self.server.announced.lock().note_gap(self.node.now());
    }

    /// A link can go silent without closing.
    async fn until_silent(&self, patience: Duration) {
        while timeout(patience, self.heard.notified()).await.is_ok() {}
    }
}
