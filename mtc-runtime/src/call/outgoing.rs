//! Writes whose bodies have ended, on their way to their nodes.

use std::{sync::Arc, time::Duration};

use crate::node::{Intent, Node};

pub(super) struct Outgoing {
    pub node: Arc<Node>,
    pub intent: Intent,
}

/// Starts the delivery, in one round trip for each node. The future only waits for it. `spent` is
/// the time that the call has had from L2 already.
pub(super) fn send(writes: Vec<Outgoing>, spent: Duration) -> impl Future<Output = ()> {
    let deliveries = by_node(writes).into_iter().filter_map(|(node, intents)| {
        node.submit(intents, node.settings.l2_timeout.saturating_sub(spent))
    });
    let deliveries: Vec<_> = deliveries.collect();
    async move {
        for delivery in deliveries {
            let _ = delivery.await;
        }
    }
}

pub(super) fn send_unawaited(writes: Vec<Outgoing>) {
    for (node, intents) in by_node(writes) {
        node.submit_unawaited(intents);
    }
}

pub(super) fn send_in_doubt(mut writes: Vec<Outgoing>) {
    for write in &mut writes {
        write.node.doubt(&mut write.intent);
    }
    send_unawaited(writes);
}

fn by_node(writes: Vec<Outgoing>) -> Vec<(Arc<Node>, Vec<Intent>)> {
    let mut batches: Vec<(Arc<Node>, Vec<Intent>)> = Vec::new();
    for Outgoing { node, intent } in writes {
        match batches.iter_mut().find(|batch| Arc::ptr_eq(&batch.0, &node)) {
            Some((_, intents)) => intents.push(intent),
            None => batches.push((node, vec![intent])),
        }
    }
    batches
}
