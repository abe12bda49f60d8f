//! The rows that a durable outbox keeps of a scope's writes, inside its transaction.

use std::sync::Arc;

use crate::{
    node::Node,
    outbox::{self, Outbox},
};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
use {
    super::{Outgoing, Scope},
    crate::protocol::Target,
};

pub(super) struct Recorded {
    node: Arc<Node>,
    outbox: Box<dyn Outbox>,
    rows: Vec<u64>,
}

impl Recorded {
    /// The rows are spare once L2 has had the writes. If that is unsure, a replay removes them.
    pub fn remove_if_spare(self) {
        let Self { node, outbox, rows } = self;
        if node.pending.len() == 0 {
            let open = node.writes.token();
            node.executor.spawn(async move {
                let _ = outbox::bounded(outbox::deadline(), outbox.acknowledge(&rows)).await;
                drop(open);
            });
        }
    }
}

#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
impl Scope {
    /// What to replay for the writes that are held for `application`, should this process die.
    pub fn to_record(&self, application: &str) -> Vec<(Target, Option<i64>)> {
        /// Each row is a statement in the user's transaction.
        const MOST_ROWS: usize = 100;
        let held = self.held.lock();
        let writes =
            held.iter().flat_map(|held| &held.writes).filter(|write| write.node.app == application);
        let mut rows = std::collections::BTreeMap::new();
        for Outgoing { intent, .. } in writes {
            rows.insert(intent.target, intent.change.floor());
        }
        if rows.len() > MOST_ROWS {
            rows = rows.into_keys().map(|target| (target.whole(), None)).collect();
        }
        rows.into_iter().collect()
    }

    /// Notes the rows, so that they are removed once the writes have reached L2.
    pub fn recorded(&self, application: &str, outbox: Box<dyn Outbox>, rows: Vec<u64>) {
        let Some(held) = &mut *self.held.lock() else { return };
        let mut nodes =
            held.writes.iter().map(|write| &write.node).filter(|node| node.app == application);
        if let Some(node) = nodes.next().filter(|first| nodes.all(|node| Arc::ptr_eq(node, first)))
        {
            held.recorded.push(Recorded { node: Arc::clone(node), outbox, rows });
        }
    }
}
