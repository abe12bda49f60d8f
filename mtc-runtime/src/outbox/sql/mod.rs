//! Outboxes in the application's own database, through sqlx.
//!
//! Rows are only ever inserted and deleted by id. So a user's transaction takes no lock that another
//! could want, and two replayers can at worst both send an invalidation.

use sqlx::{Database, Pool, QueryBuilder, Row, Transaction, pool::PoolOptions};
use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use super::{Outbox, OutboxError, OutboxRow};
use crate::{call::transaction::Scope, committed};

struct Table<DB: Database> {
    options: Arc<<DB::Connection as sqlx::Connection>::Options>,
    application: OnceLock<String>,
    /// Its own, so that a busy pool cannot starve it. Made at first use, on the cache's runtime.
    pool: OnceLock<Pool<DB>>,
}

impl<DB: Database> Table<DB> {
    fn pool(&self) -> &Pool<DB> {
        let options = || (*self.options).clone();
        self.pool.get_or_init(|| PoolOptions::new().max_connections(2).connect_lazy_with(options()))
    }

    fn application(&self) -> sqlx::Result<&str> {
        let unused = || {
            sqlx::Error::Configuration(
                "this outbox is no cache's; pass it to `Builder::outbox`".into(),
            )
        };
        self.application.get().map(String::as_str).ok_or_else(unused)
    }

    fn insert(&self, subject: &[u8], floor: Option<i64>) -> sqlx::Result<QueryBuilder<DB>>
    where
        for<'a> &'a str: sqlx::Encode<'a, DB> + sqlx::Type<DB>,
        for<'a> &'a [u8]: sqlx::Encode<'a, DB> + sqlx::Type<DB>,
        for<'a> Option<i64>: sqlx::Encode<'a, DB> + sqlx::Type<DB>,
    {
        let mut insert = QueryBuilder::new(
            "INSERT INTO mtc_outbox (application, subject, version_floor) VALUES (",
        );
        insert.separated(", ").push_bind(self.application()?).push_bind(subject).push_bind(floor);
        insert.push(")");
        Ok(insert)
    }
}

/// sqlx's drivers share no bounds that are short enough to be generic over.
macro_rules! sql_outbox {
    ($Outbox:ident, $DB:ty, $name:literal, $feature:literal, |$insert:ident, $connection:ident| $inserted_id:expr) => {
        #[doc = concat!("A durable outbox in ", $name, ", with the `", $feature, "` feature.")]
        ///
        /// An application's nodes share its table, so any of them replays what another could not.
        /// Give one clone to [`Builder::outbox`](crate::Builder::outbox), and keep another for
        /// [`commit`](Self::commit). It serves that one cache.
        #[derive(Clone)]
        pub struct $Outbox(Arc<Table<$DB>>);

        impl $Outbox {
            /// Creates the table `mtc_outbox`. Run it, or copy it into a migration.
            pub const SCHEMA: &str = include_str!(concat!($feature, ".sql"));

            /// An outbox in the database that `pool` connects to. It opens up to two connections of
            /// its own, with the pool's connect options.
            #[must_use]
            pub fn new(pool: &Pool<$DB>) -> Self {
                let (application, own_pool) = Default::default();
                Self(Arc::new(Table {
                    options: pool.connect_options(),
                    application,
                    pool: own_pool,
                }))
            }

            /// Commits `transaction` together with a row for each write that the enclosing
            /// [`transaction`](crate::transaction) scope holds, in place of
            /// [`committed`](crate::committed). Should the process then die, another node replays them.
            ///
            /// # Errors
            ///
            /// If the database gives one, there is no scope, or no cache has this outbox. Unless it is
            /// the commit itself that failed, the transaction is rolled back.
            pub async fn commit(&self, mut transaction: Transaction<'_, $DB>) -> sqlx::Result<()> {
                let outside = || {
                    sqlx::Error::Configuration(
                        "call `commit` inside `mtc_runtime::transaction`".into(),
                    )
                };
                let (scope, application) =
                    (Scope::current().ok_or_else(outside)?, self.0.application()?);
                let mut rows = Vec::new();
                for (target, floor) in scope.to_record(application) {
                    let (mut $insert, $connection) =
                        (self.0.insert(&target.to_subject(), floor)?, &mut *transaction);
                    rows.push($inserted_id);
                }
                committed(transaction.commit().await)?;
                scope.recorded(application, Box::new(self.clone()), rows);
                Ok(())
            }
        }

        #[async_trait::async_trait]
        impl Outbox for $Outbox {
            fn open(&self, application: &str) -> Result<(), OutboxError> {
                let taken = "it serves another cache already; make one for each";
                self.0.application.set(application.to_owned()).map_err(|_| taken.into())
            }

            async fn close(&self) {
                if let Some(pool) = self.0.pool.get() {
                    pool.close().await;
                }
            }

            /// The new row is in before those that it replaces go, so a replayer always finds one.
            async fn save(&self, subject: &[u8], floor: Option<i64>) -> Result<(), OutboxError> {
                let mut select = QueryBuilder::new(
                    "SELECT id, version_floor FROM mtc_outbox WHERE application = ",
                );
                select
                    .push_bind(self.0.application()?)
                    .push(" AND subject = ")
                    .push_bind(subject)
                    .push(" LIMIT 100");
                let earlier = select.build().fetch_all(self.0.pool()).await?;
                let floor = earlier.iter().filter_map(|row| row.try_get(1).ok()).chain(floor).max();
                self.0.insert(subject, floor)?.build().execute(self.0.pool()).await?;
                let ids = earlier.iter().map(|row| row.try_get(0).map(i64::cast_unsigned));
                self.acknowledge(&ids.collect::<Result<Vec<_>, _>>()?).await
            }

            async fn fetch(&self, after: u64, limit: usize) -> Result<Vec<OutboxRow>, OutboxError> {
                let mut select = QueryBuilder::new(
                    "SELECT id, subject, version_floor FROM mtc_outbox WHERE application = ",
                );
                select
                    .push_bind(self.0.application()?)
                    .push(" AND id > ")
                    .push_bind(after.cast_signed());
                // An acknowledgement has a parameter for each row.
                select.push(" ORDER BY id LIMIT ").push_bind(i64::try_from(limit.min(10_000))?);
                let rows = select.build().fetch_all(self.0.pool()).await?;
                // A column that cannot be read costs its own row at most, and never the batch.
                let rows = rows.iter().map(|row| {
                    let (subject, floor) =
                        (row.try_get(1).unwrap_or_default(), row.try_get(2).unwrap_or_default());
                    Ok(OutboxRow {
                        sequence: row.try_get::<i64, _>(0)?.cast_unsigned(),
                        subject,
                        floor,
                    })
                });
                rows.collect()
            }

            async fn acknowledge(&self, sequences: &[u64]) -> Result<(), OutboxError> {
                if sequences.is_empty() {
                    return Ok(());
                }
                let mut delete = QueryBuilder::<$DB>::new("DELETE FROM mtc_outbox WHERE id IN (");
                let mut ids = delete.separated(", ");
                for sequence in sequences {
                    ids.push_bind(sequence.cast_signed());
                }
                delete.push(")").build().execute(self.0.pool()).await?;
                Ok(())
            }
        }

        impl fmt::Debug for $Outbox {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($Outbox)).finish_non_exhaustive()
            }
        }
    };
}

#[cfg(feature = "mysql")]
sql_outbox!(MySqlOutbox, sqlx::MySql, "MySQL or MariaDB", "mysql", |insert, connection| {
    insert.build().execute(connection).await?.last_insert_id()
});

#[cfg(feature = "postgres")]
sql_outbox!(PostgresOutbox, sqlx::Postgres, "PostgreSQL", "postgres", |insert, connection| {
    let id = insert.push(" RETURNING id").build_query_scalar().fetch_one(connection).await?;
    i64::cast_unsigned(id)
});

#[cfg(feature = "sqlite")]
sql_outbox!(SqliteOutbox, sqlx::Sqlite, "SQLite", "sqlite", |insert, connection| {
    insert.build().execute(connection).await?.last_insert_rowid().cast_unsigned()
});
