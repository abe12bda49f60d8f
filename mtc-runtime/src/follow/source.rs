//! What a follower needs of a database. Nothing else in the cache knows which kind of database that is.

use std::sync::Arc;

use super::Rule;
use crate::{key::Encoded, protocol::Token};

/// The text names the cause and, for a refusal, the fix. It holds no password and no row's data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SourceError {
    #[error("{0}")]
    Unavailable(String),
    /// It cannot work as it is set up.
    #[error("{0}")]
    Refused(String),
}

/// Names a transaction for [`Session::unseen`].
pub(crate) type Transaction = u64;

#[async_trait::async_trait]
pub(crate) trait Source: Send + Sync {
    /// Whatever tells two feeds of one application apart, besides their rules. Not the address.
    fn name(&self) -> &str;

    /// Whether the rules can be followed.
    async fn check(&self, rules: &Arc<[Rule]>) -> Result<(), SourceError>;

    /// The log starts about now, and has only the markers of this `feed`. Dropping it leaves nothing in the
    /// database.
    async fn open(
        &self,
        rules: &Arc<[Rule]>,
        feed: Token,
        follower: Token,
    ) -> Result<Opened, SourceError>;
}

pub(crate) struct Opened {
    pub log: Box<dyn Log>,
    pub session: Box<dyn Session>,
    /// Those that may have committed before the log's start, and may not be visible yet.
    pub earlier: Vec<Transaction>,
}

#[async_trait::async_trait]
pub(crate) trait Log: Send {
    /// Gives `sink` the changes of the next committed transaction, as they are read.
    async fn next_commit(&mut self, sink: &mut dyn Sink) -> Result<Transaction, SourceError>;
}

/// A rule is named by its place among the rules.
pub(crate) trait Sink: Send {
    /// False if the rule's whole region is to be cleared already.
    fn needs_keys(&self, rule: usize) -> bool;

    fn changed(&mut self, rule: usize, key: &Encoded);

    fn changed_all(&mut self, rule: usize);

    fn marker(&mut self, marker: Token);
}

#[async_trait::async_trait]
pub(crate) trait Session: Send {
    /// Writes `marker` into the log, after every commit that is visible now. Changes that the log does not have by
    /// itself, such as those of a table's definition, go in ahead of it, also if there is no marker.
    async fn mark(&mut self, marker: Option<Token>) -> Result<(), SourceError>;

    /// Those of the `transactions` that a query which starts now would not see.
    async fn unseen(
        &mut self,
        transactions: &[Transaction],
    ) -> Result<Vec<Transaction>, SourceError>;
}
