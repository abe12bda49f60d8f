//! Transaction scopes: reads in one bypass the cache, and writes wait for its end.

use crate::{
    read::{bypass, bypass_blocking},
    runtime::block_on,
    write::{OpenScope, Scope},
};

/// Runs one database transaction, from its beginning to its commit or rollback.
///
/// Inside, cached reads go to the database and store nothing, and cached writes are held. When the
/// scope ends, in any way, they invalidate their entries. They never store a row, because only the
/// database knows what was committed: PostgreSQL reports the commit of an aborted transaction as a
/// success.
///
/// Unless [`committed`] has seen the commit succeed and the scope returns `Ok`, the commit may still be
/// on its way. The entries are then invalidated again, for [`max_commit_delay`](crate::Builder::max_commit_delay).
///
/// Scopes nest, as savepoints do: the outermost one decides. Tasks that `work` spawns are outside it, unless
/// they [`inherit`](crate::inherit) it.
///
/// ```
/// # use mtc_runtime::{Region, cache_evict, committed, transaction};
/// # struct Tx; impl Tx { async fn commit(self) -> std::io::Result<()> { Ok(()) } }
/// # async fn begin() -> std::io::Result<Tx> { Ok(Tx) }
/// static BALANCES: Region<i64, i64> = Region::new("balance");
///
/// #[cache_evict(BALANCES, key = account, transactional(tx))]
/// async fn add(tx: &mut Tx, account: i64, cents: i64) -> std::io::Result<()> {
///     Ok(()) // UPDATE ..
/// }
///
/// # mtc_runtime::block_on(async {
/// transaction(async {
///     let mut tx = begin().await?;
///     add(&mut tx, 1, -500).await?;
///     add(&mut tx, 2, 500).await?;
///     committed(tx.commit().await)
/// })
/// .await
/// # }).unwrap();
/// ```
///
/// # Errors
///
/// The one that `work` returns.
pub async fn transaction<T, E>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let scope = OpenScope::new();
    let outcome = scope.enter(bypass(work)).await;
    scope.end(outcome.is_ok()).await;
    outcome
}

/// [`transaction`], for code that is not async.
///
/// # Errors
///
/// The one that `work` returns.
pub fn transaction_blocking<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let scope = OpenScope::new();
    let outcome = scope.enter_blocking(|| bypass_blocking(work));
    block_on(scope.end(outcome.is_ok()));
    outcome
}

/// Passes on the outcome of a commit, and tells the enclosing [`transaction`] scope.
///
/// `Ok` says that the transaction is over, which spares its writes those invalidations. Outside a
/// scope it does nothing.
///
/// # Errors
///
/// The one that it is given.
pub fn committed<T, E>(outcome: Result<T, E>) -> Result<T, E> {
    if let Some(scope) = Scope::current() {
        scope.note_commit(outcome.is_ok());
    }
    outcome
}

/// Each SQL outbox's way to commit.
macro_rules! durable_commits {
    ($($feature:literal: $Outbox:ident, $DB:ident;)*) => {$(
        #[cfg(feature = $feature)]
        impl crate::outbox::$Outbox {
            /// Commits `transaction` together with a row for each write that the enclosing
            /// [`transaction`] scope holds, in place of [`committed`]. Should the process then die,
            /// another node replays them.
            ///
            /// # Errors
            ///
            /// If the database gives one, there is no scope, or no cache has this outbox. Unless it is
            /// the commit itself that failed, the transaction is rolled back.
            pub async fn commit(&self, mut transaction: sqlx::Transaction<'_, sqlx::$DB>) -> sqlx::Result<()> {
                let outside = || sqlx::Error::Configuration("call `commit` inside `mtc_runtime::transaction`".into());
                let (scope, application) = (Scope::current().ok_or_else(outside)?, self.application()?);
                let mut rows = Vec::new();
                for (target, floor) in scope.to_record(application) {
                    rows.push(self.insert(&mut transaction, &target.to_subject(), floor).await?);
                }
                let deleted = self.delete_acknowledged(&mut transaction).await?;
                committed(transaction.commit().await)?;
                self.forget_acknowledged(&deleted);
                scope.recorded(application, Box::new(self.clone()), rows);
                Ok(())
            }
        }
    )*};
}

durable_commits! {
    "mysql": MySqlOutbox, MySql;
    "postgres": PostgresOutbox, Postgres;
    "sqlite": SqliteOutbox, Sqlite;
}
