//! PostgreSQL as a [`Source`]: logical replication with `pgoutput`, through a temporary slot.

mod address;
mod catalog;
mod connection;
mod keys;
mod log;
mod server;
mod session;

use parking_lot::Mutex;
use std::sync::Arc;

use self::{catalog::Catalog, connection::Connection, log::Stream, session::Control};
use super::{
    Rule, Source,
    source::{Opened, SourceError},
};
use crate::protocol::Token;

pub(crate) struct PostgresSource {
    /// As the user gave it.
    pub address: String,
    pub publication: String,
}

impl PostgresSource {
    /// A connection for SQL, on a server that has all that the rules need.
    async fn connect(&self, rules: &[Rule]) -> Result<(Connection, Catalog), SourceError> {
        let mut connection = Connection::open(address::for_queries(&self.address, rules)?).await?;
        let mut problems = server::problems(&mut connection).await?;
        let catalog = Catalog::prepare(&mut connection, &self.publication, rules).await?;
        problems.extend(catalog.problems(rules));
        refuse(&problems).map(|()| (connection, catalog))
    }
}

#[async_trait::async_trait]
impl Source for PostgresSource {
    fn name(&self) -> &str {
        &self.publication
    }

    async fn check(&self, rules: &Arc<[Rule]>) -> Result<(), SourceError> {
        let replication =
            Connection::open(address::for_replication(&self.address, rules)?).await.map(drop);
        // Nothing is left on a pooler's connections. Other failures have a fix, which the queries find.
        if replication == Err(connection::pooler()) {
            return replication;
        }
        let (mut connection, catalog) = self.connect(rules).await?;
        replication?;
        refuse(&keys::problems_of_rows(&mut connection, &catalog, rules).await?)
    }

    async fn open(
        &self,
        rules: &Arc<[Rule]>,
        feed: Token,
        follower: Token,
    ) -> Result<Opened, SourceError> {
        // The catalog is from before the slot, so that any later change of it is noticed.
        let (connection, catalog) = self.connect(rules).await?;
        let (catalog, prefix) =
            (Arc::new(Mutex::new(Arc::new(catalog))), format!("mtc:{:016x}", feed.0));
        let replication = Connection::open(address::for_replication(&self.address, rules)?).await?;
        let slot = format!("mtc_{:016x}", follower.0);
        let log =
            Stream::start(replication, &slot, &self.publication, rules, &catalog, &prefix).await?;
        let mut session = Control { connection, rules: Arc::clone(rules), catalog, prefix };
        let earlier = session.running().await?;
        Ok(Opened { log: Box::new(log), session: Box::new(session), earlier })
    }
}

/// The latest catalog that a follower's session has read, for its log.
type SharedCatalog = Arc<Mutex<Arc<Catalog>>>;

/// Each problem is a line, and its fixes are in an order in which they can be run.
fn refuse(problems: &[String]) -> Result<(), SourceError> {
    let is_new = |(at, problem): &(usize, &String)| !problems[..*at].contains(problem);
    let lines: Vec<_> =
        problems.iter().enumerate().filter(is_new).map(|(_, problem)| &**problem).collect();
    if lines.is_empty() { Ok(()) } else { Err(SourceError::Refused(lines.join("\n"))) }
}
