//! A connection whose every wait is bounded, and whose errors tell an outage from a wrong set-up.

use pg_walstream::{PgReplicationConnection, ReplicationError, sql_builder};
use std::time::Duration;

use crate::follow::source::SourceError;

const PATIENCE: Duration = Duration::from_secs(5);

/// A marker needs no standby. The server ends a connection that has gone silent, and with it its slot.
const SETTINGS: &str = "SET application_name = mtc; SET synchronous_commit = local; SET DateStyle = ISO; \
    SET default_transaction_read_only = off; SET wal_sender_timeout = '60s'; SET lock_timeout = '30s'; SET jit = off";

/// `None` once a call has been given up: its thread has the client then.
pub(super) struct Connection {
    client: Option<PgReplicationConnection>,
    pub server_version: i32,
}

/// `NULL` is empty text.
pub(super) type Rows<const N: usize> = Vec<[String; N]>;

impl Connection {
    pub async fn open(address: String) -> Result<Self, SourceError> {
        let client =
            on_thread(PATIENCE, move || PgReplicationConnection::connect(&address)).await?;
        let mut connection = Self { server_version: client.server_version(), client: Some(client) };
        connection.run(SETTINGS).await?;
        Ok(connection)
    }

    /// For the client's methods that do not block.
    pub fn client(&mut self) -> Result<&mut PgReplicationConnection, SourceError> {
        self.client.as_mut().ok_or_else(given_up)
    }

    /// For those that do.
    pub async fn call<T: Send + 'static>(
        &mut self,
        limit: Duration,
        call: impl FnOnce(&mut PgReplicationConnection) -> Result<T, ReplicationError> + Send + 'static,
    ) -> Result<T, SourceError> {
        let mut client = self.client.take().ok_or_else(given_up)?;
        let (outcome, client) = on_thread(limit, move || Ok((call(&mut client), client))).await?;
        self.client = Some(client);
        outcome.map_err(|error| classify(&error))
    }

    pub async fn run(&mut self, sql: &str) -> Result<(), SourceError> {
        self.query::<0>(sql).await.map(drop)
    }

    pub async fn query<const N: usize>(&mut self, sql: &str) -> Result<Rows<N>, SourceError> {
        let rows = self.query_nullable(sql).await?.into_iter();
        let fixed = |mut row: Vec<Option<String>>| {
            std::array::from_fn(|at| row.get_mut(at).and_then(Option::take).unwrap_or_default())
        };
        Ok(rows.map(fixed).collect())
    }

    pub async fn query_nullable(
        &mut self,
        sql: &str,
    ) -> Result<Vec<Vec<Option<String>>>, SourceError> {
        let sql = sql.to_owned();
        let result = self.call(PATIENCE, move |client| client.exec(&sql)).await?;
        let row = |row| (0..result.nfields()).map(|column| result.get_value(row, column)).collect();
        Ok((0..result.ntuples()).map(row).collect())
    }
}

/// Not `spawn_blocking`: a runtime waits for those calls when it ends, and so would wait for a hung server.
async fn on_thread<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> Result<T, ReplicationError> + Send + 'static,
) -> Result<T, SourceError> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("mtc-feed".into());
    let started = thread.spawn(move || drop(sender.send(call())));
    started.map_err(|error| SourceError::Unavailable(format!("cannot start a thread: {error}")))?;
    within(limit, async {
        receiver.await.unwrap_or_else(|_| Err(ReplicationError::protocol("the client has failed")))
    })
    .await
}

pub(super) fn pooler() -> SourceError {
    SourceError::Refused("the address leads to a pooler, which cannot carry replication; use the server's own address".into())
}

fn given_up() -> SourceError {
    SourceError::Unavailable("PostgreSQL: an earlier call had no answer".into())
}

pub(super) async fn within<T>(
    limit: Duration,
    future: impl Future<Output = Result<T, ReplicationError>>,
) -> Result<T, SourceError> {
    let late = |_| SourceError::Unavailable(format!("PostgreSQL: no answer within {limit:?}"));
    tokio::time::timeout(limit, future).await.map_err(late)?.map_err(|error| classify(&error))
}

pub(super) fn literal(text: &str) -> Result<String, SourceError> {
    sql_builder::quote_literal(text).map_err(|_| bad_name())
}

pub(super) fn identifier(name: &str) -> Result<String, SourceError> {
    sql_builder::quote_ident(name).map_err(|_| bad_name())
}

fn bad_name() -> SourceError {
    SourceError::Refused(
        "the name of a table, a column or the publication is empty or has a NUL character".into(),
    )
}

pub(super) fn classify(error: &ReplicationError) -> SourceError {
    // The lines after the first may quote a row.
    let text = format!("PostgreSQL: {}", error.to_string().lines().next().unwrap_or_default());
    match error {
        // Its text may quote any part of the address.
        ReplicationError::Config(problem) => {
            let option = problem
                .split_once("connection option \"")
                .and_then(|(_, rest)| rest.split(['"', '=']).next());
            let option = option
                .filter(|name| name.chars().all(|c| c.is_ascii_lowercase() || "_-".contains(c)));
            SourceError::Refused(match option {
                Some(option) => {
                    format!("the feed does not support the address's option `{option}`; remove it")
                }
                None => "the address has a port or an option with a value that is not valid".into(),
            })
        }
        _ if text.contains("unsupported startup parameter") => pooler(),
        ReplicationError::Authentication(_) | ReplicationError::PermanentConnection(_) => {
            SourceError::Refused(text)
        }
        _ if text.contains("invalid peer certificate") => SourceError::Refused(text),
        _ => SourceError::Unavailable(text),
    }
}
