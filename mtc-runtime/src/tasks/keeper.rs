//! Renews the leases of loads that are running, and frees the waiters of those that are not.

use std::sync::Arc;

use crate::node::{Flight, Node, Outcome};

pub(super) async fn run(node: Arc<Node>) {
    loop {
        tokio::time::sleep(node.settings.lease / 3).await;
        let mut leases = Vec::new();
        for crew in node.flights.crews() {
            if crew.pulse.probe() {
                let held =
                    |flight: &Arc<Flight>| flight.lease.lock().map(|lease| (flight.id, lease));
                leases.extend(crew.flights.iter().filter_map(held));
            } else {
                node.end_flights(&crew.flights, &Outcome::Abandoned);
            }
        }
        node.renew(leases, node.settings.lease);
    }
}
