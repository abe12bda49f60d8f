//! Renews the leases of loads that are running, and frees the waiters of those that are not.

use std::sync::Arc;

use crate::node::{Node, Outcome};

pub(super) async fn run(node: Arc<Node>) {
    loop {
        tokio::time::sleep(node.settings.lease / 3).await;
        let mut leases = Vec::new();
        for flight in node.flights.led() {
            if flight.pulse.probe() {
                leases.extend(flight.lease.lock().map(|lease| (flight.id, lease)));
            } else {
                node.end_flight(&flight, Outcome::Abandoned);
            }
        }
        node.renew(leases, node.settings.lease);
    }
}
