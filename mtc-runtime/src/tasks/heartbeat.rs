//! Sends one server's heartbeats. One that it takes closes the breaker; one that comes back renews trust.

use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until, timeout};

use super::handover;
use crate::{
    clock::Moment,
    l2::{
        L2Error,
        topology::{Notice, Standing},
    },
    node::{Link, Loss, Node, Server, bounded},
    protocol::{Message, Token},
};

/// `predecessor` had some of the server's partitions until now.
pub(super) async fn run(
    node: &Arc<Node>,
    link: &Link,
    server: &Arc<Server>,
    mut predecessor: Option<Arc<Server>>,
) {
    let interval = node.settings.heartbeat_interval();
    let mut health = server.health.subscribe();
    let mut next_connect = Instant::now();
    loop {
        let mut outcome = Ok(());
        if !server.is_up() {
            sleep_until(next_connect).await;
            next_connect = Instant::now() + interval;
            outcome = connect(node, server).await;
        }
        let (subscription, sent_at) = (health.borrow().subscription, node.now());
        let outcome = match outcome {
            Ok(()) => beat(node, link, server, sent_at, Vec::new()).await,
            Err(error) => Err(error),
        };
        match outcome {
            Ok(standing) => {
                if let (Some(old), Some(standing)) = (predecessor.take(), &standing) {
                    handover::attempt(node, link, &old, server, standing).await;
                }
                confirm(node, link, server, sent_at, standing);
                if server.recovered() {
                    resume(node, link, server);
                }
            }
            Err(error) => {
                server.failed(&error);
                link.locate_now.notify_one();
            }
        }
        let news = health.wait_for(|health| !health.up || health.subscription != subscription);
        let _ = timeout(interval, news).await;
    }
}

/// The address may lead to another server now, so nothing is read from it before it has said who it is.
async fn connect(node: &Node, server: &Server) -> Result<(), L2Error> {
    server.health.send_modify(|health| {
        health.connected_at = Moment::NEVER;
        health.confirmed_at.take_if(|_| health.term.is_some());
    });
    let outcome = bounded(node.settings.connect_timeout, server.store.connect()).await;
    server.health.send_modify(|health| health.connected_at = node.now());
    outcome
}

/// One heartbeat. A store that has no terms gives no standing.
pub(super) async fn beat(
    node: &Node,
    link: &Link,
    server: &Arc<Server>,
    sent_at: Moment,
    inherits: Vec<u64>,
) -> Result<Option<Standing>, L2Error> {
    let subscription = server.health.borrow().subscription.unwrap_or(Token::NONE);
    let message = Message::Heartbeat { subscription, sent_at: sent_at.0 };
    // Resharding takes a server's lowest slots first, and the note of a handover should stay.
    let partition = link.routes.load().partitions_of(server).last().unwrap_or_default();
    let heartbeat = [node.heartbeat(link, partition, message, inherits)];
    let reply = server.send(&heartbeat, node.settings.l2_timeout).await?.pop();
    Ok(match reply.and_then(|reply| reply.notice).map(|notice| *notice) {
        Some(Notice::Primary(standing)) => Some(standing),
        _ => None,
    })
}

fn confirm(
    node: &Arc<Node>,
    link: &Link,
    server: &Arc<Server>,
    sent_at: Moment,
    standing: Option<Standing>,
) {
    let term = standing.as_ref().map(|standing| standing.term);
    if server.health.borrow().term.is_some_and(|known| Some(known) != term) {
        let partitions = link.routes.load().partitions_of(server).collect();
        let as_of = link.last_known_primary(server);
        node.reroute(link, None, &[Loss { server, partitions, as_of, resharded: false }]);
        // The subscription may be on the old server, which relays messages while it is a replica.
        server.resubscribe.notify_waiters();
    }
    let confirmed_at = Some(if term.is_some() { sent_at } else { Moment::NEVER });
    server.health.send_modify(|health| (health.term, health.confirmed_at) = (term, confirmed_at));
    node.renew_trust(link);

    let Some(standing) = standing else { return };
    server.standings.lock().push(sent_at, standing);
    let begin = node.journals_begin(link.last_known_primary(server));
    server.standings.lock().forget_before(begin);
    server.taken.lock().forget_before(begin);
    server.announced.lock().forget_before(begin);
}

fn resume(node: &Arc<Node>, link: &Link, server: &Arc<Server>) {
    node.renew(std::mem::take(&mut *server.unreleased.lock()), Duration::ZERO);
    node.replay_now.notify_one();
    // A load asks ahead only about the tags in its own partition. For the others it goes by the age
    // of their shared generation, so that has to exist before the load begins.
    if link.partitions.count() > 1 {
        let routes = link.routes.load();
        let owned = routes.partitions_of(server);
        node.send_unawaited(owned.map(|partition| node.any_tag_command(link, partition)).collect());
    }
}
