//! Keeps a subscription, and applies what arrives on it.

use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use super::{Server, SharedCache, feed::Markers};
use crate::{
    protocol::{FeedMessage, Message, Moment, Target, Token, Unreadable},
    store::{L2Error, bounded},
};

/// A retired server is listened to for as long as its subscription lasts, for the handover.
pub(super) async fn run(shared: &Arc<SharedCache>, server: &Arc<Server>) {
    let settings = &shared.settings;
    let channels = shared.commands.channels();
    let patience = settings.max_staleness + settings.l2_timeout;
    let mut first = true;
    while !server.retired.is_cancelled() {
        let mut next_attempt = Instant::now() + settings.heartbeat_interval();
        let (id, heard) = (shared.runtime.random().token(), Notify::new());
        let subscriber = Arc::new(Subscriber {
            shared: Arc::clone(shared),
            server: Arc::clone(server),
            id,
            heard,
            markers: Markers::default(),
        });
        let (receiver, outdated) = (Arc::clone(&subscriber), server.resubscribe.notified());
        let subscribing =
            server.store.subscribe(&channels, Arc::new(move |bytes| receiver.receive(bytes)));
        match bounded(settings.connect_timeout, subscribing).await {
            Ok(ended) => {
                // Heartbeats name the subscription only from here, so none vouches for the gap.
                subscriber.note_gap(
                    &shared.router.routes.load().partitions_of(server).collect::<Vec<_>>(),
                );
                shared.counters.resyncs.add((!first).into());
                server.health.modify(|health| {
                    (health.subscription, health.subscribe_failure) = (Some(subscriber.id), None);
                });
                tokio::select! {
                    biased;
                    () = ended => tracing::debug!("the subscription has ended"),
                    () = outdated => next_attempt = Instant::now(),
                    () = subscriber.until_silent(patience) => tracing::debug!("the subscription is silent"),
                }
                server.health.modify(|health| health.subscription = None);
            }
            Err(error) => {
                let is_news = error.is_news(server.health.borrow().subscribe_failure.as_ref());
                if is_news && matches!(error, L2Error::Refused(_)) {
                    tracing::error!(
                        server = server.name(),
                        "L2 refuses to be subscribed to: {error}"
                    );
                } else if is_news {
                    let server = server.name();
                    tracing::warn!(
                        server,
                        "cannot subscribe, so L1 entries last `max_staleness`: {error}"
                    );
                }
                server.health.modify(|health| health.subscribe_failure = Some(error));
            }
        }
        first = false;
        sleep_until(next_attempt).await;
    }
}

/// The receiving end of one subscription.
struct Subscriber {
    shared: Arc<SharedCache>,
    server: Arc<Server>,
    id: Token,
    heard: Notify,
    markers: Markers,
}

impl Subscriber {
    fn receive(&self, bytes: &[u8]) {
        if let Some(message) = FeedMessage::decode(bytes) {
            return self.markers.hear(&self.shared, &self.server, message);
        }
        match Message::decode(bytes) {
            Ok(Message::Written { sender, target, generation }) => {
                if self.shared.router.topology.is_some() {
                    self.server.announced.lock().push(self.shared.runtime.now(), target);
                }
                if !self.shared.commands.is_own(sender) {
                    self.apply(target, generation);
                }
            }
            Ok(Message::Heartbeat { subscription, sent_at }) if subscription == self.id => {
                let sent_at = Some(Moment(sent_at).min(self.shared.runtime.now().next()));
                self.server.health.modify(|health| health.heard_at = health.heard_at.max(sent_at));
                self.shared.renew_trust();
                self.heard.notify_one();
            }
            Ok(Message::Heartbeat { .. }) => {}
            Err(unreadable) => {
                if unreadable == Unreadable::UnknownFormat {
                    self.note_gap(&self.shared.router.partitions().all());
                    self.shared.counters.resyncs.bump();
                }
                self.shared.counters.messages_malformed.bump();
            }
        }
    }

    fn apply(&self, target: Target, generation: Token) {
        let shared = &self.shared;
        match (shared.local.region(target.region()), target) {
            (Some(region), Target::Region { part, .. }) => {
                shared.cleared(&region, part, generation);
            }
            _ => shared.local.forget(target),
        }
        shared.counters.messages_received.bump();
    }

    /// Writes in these partitions may have gone unheard until now.
    fn note_gap(&self, partitions: &[usize]) {
        self.shared.local.resync(partitions);
        self.server.announced.lock().note_gap(self.shared.runtime.now());
    }

    /// A link can go silent without closing.
    async fn until_silent(&self, patience: Duration) {
        while timeout(patience, self.heard.notified()).await.is_ok() {}
    }
}
