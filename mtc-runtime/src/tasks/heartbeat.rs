//! Sends the heartbeats. One that L2 takes closes the breaker; one that comes back renews trust.

use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    clock::Moment,
    l2::L2Error,
    node::{Link, Node, bounded},
    protocol::{Message, Token},
};

pub(super) async fn run(node: Arc<Node>) {
    let Some(link) = &node.link else { return };
    let interval = node.settings.heartbeat_interval();
    let mut health = link.health.subscribe();
    let mut next_connect = Instant::now();
    loop {
        let mut outcome = Ok(());
        if !link.is_up() {
            sleep_until(next_connect).await;
            next_connect = Instant::now() + interval;
            *link.connected_at.lock() = Moment::NEVER;
            outcome = bounded(node.settings.connect_timeout, link.store.connect()).await;
            *link.connected_at.lock() = node.now();
        }
        let subscription = health.borrow().subscription;
        if outcome.is_ok() {
            outcome = beat(&node, link, subscription).await;
        }
        match outcome {
            Ok(()) if link.recovered() => {
                node.renew(std::mem::take(&mut *link.unreleased.lock()), Duration::ZERO);
                node.replay_now.notify_one();
            }
            Ok(()) => {}
            Err(error) => link.failed(&error),
        }
        let news = health.wait_for(|health| !health.up || health.subscription != subscription);
        let _ = timeout(interval, news).await;
    }
}

async fn beat(node: &Node, link: &Link, subscription: Option<Token>) -> Result<(), L2Error> {
    let subscription = subscription.unwrap_or(Token::NONE);
    let message = Message::Heartbeat { subscription, sent_at: node.now().0 };
    link.send(&[link.heartbeat(node.id, message)], node.settings.l2_timeout).await.map(drop)
}
