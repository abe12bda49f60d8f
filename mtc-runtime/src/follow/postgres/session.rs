//! A follower's connection for SQL: markers, snapshots, and the watch on the catalog.

use std::{fmt::Write, sync::Arc};

use super::{SharedCatalog, connection::Connection, refuse};
use crate::{
    follow::{
        Rule,
        source::{Session, SourceError, Transaction},
    },
    protocol::Token,
};

pub(super) struct Control {
    pub connection: Connection,
    pub rules: Arc<[Rule]>,
    pub catalog: SharedCatalog,
    /// That of this feed's messages in the log.
    pub prefix: String,
}

/// Which transactions a query sees. The log has only the low 32 bits of their ids.
struct Snapshot {
    first_unseen: u32,
    running: Vec<u32>,
}

impl Snapshot {
    fn parse(text: &str) -> Option<Self> {
        let low_bits = |id: &str| u32::try_from(id.parse::<u64>().ok()? & u64::from(u32::MAX)).ok();
        let (first_unseen, running) = text.split_once(':')?.1.split_once(':')?;
        let running = running.split_terminator(',').map(low_bits).collect::<Option<_>>()?;
        Some(Self { first_unseen: low_bits(first_unseen)?, running })
    }

    fn sees(&self, transaction: Transaction) -> bool {
        let is_seen = |id: u32| {
            id.wrapping_sub(self.first_unseen).cast_signed() < 0 && !self.running.contains(&id)
        };
        u32::try_from(transaction).is_ok_and(is_seen)
    }
}

impl Control {
    /// A snapshot lists only the transactions that are older than one that has ended, so one is ended first.
    pub async fn running(&mut self) -> Result<Vec<Transaction>, SourceError> {
        self.connection.run("SELECT pg_current_xact_id()").await?;
        Ok(self.snapshot().await?.running.into_iter().map(Into::into).collect())
    }

    async fn snapshot(&mut self) -> Result<Snapshot, SourceError> {
        let rows = self.connection.query("SELECT pg_current_snapshot()").await?;
        let snapshot = rows.first().and_then(|[text]| Snapshot::parse(text));
        snapshot.ok_or_else(|| SourceError::Unavailable("PostgreSQL: unexpected snapshot".into()))
    }
}

#[async_trait::async_trait]
impl Session for Control {
    /// The message has a word for each rule whose table has changed, and then one for the marker.
    async fn mark(&mut self, marker: Option<Token>) -> Result<(), SourceError> {
        let (known, mut message) = (Arc::clone(&self.catalog.lock()), String::new());
        if let Some(catalog) = known.read_again(&mut self.connection).await? {
            refuse(&catalog.problems(&self.rules))?;
            catalog.changed_since(&known).for_each(|rule| _ = write!(message, "c{rule} "));
            *self.catalog.lock() = Arc::new(catalog);
        }
        marker.inspect(|marker| _ = write!(message, "m{}", marker.0));
        if message.is_empty() {
            return Ok(());
        }
        self.connection
            .run(&format!("SELECT pg_logical_emit_message(true, '{}', '{message}')", self.prefix))
            .await
    }

    async fn unseen(
        &mut self,
        transactions: &[Transaction],
    ) -> Result<Vec<Transaction>, SourceError> {
        if transactions.is_empty() {
            return Ok(Vec::new());
        }
        let snapshot = self.snapshot().await?;
        Ok(transactions
            .iter()
            .copied()
            .filter(|transaction| !snapshot.sees(*transaction))
            .collect())
    }
}

#[test]
fn a_snapshot_sees_what_has_ended_also_across_the_wraparound() {
    let snapshot = Snapshot::parse("4294967290:4294967298:4294967290,4294967297").unwrap();
    let seen = [4_294_967_289, 4_294_967_290, 4_294_967_295, 1, 2, 3].map(|id| snapshot.sees(id));
    assert_eq!(seen, [true, false, true, false, false, false]);
    assert!(Snapshot::parse("7:7:").unwrap().sees(6));
}
