//! A node that is killed between its commit and its cache write: `dies_after_commit REDIS DATABASE`.

use mtc_runtime::{
    Cache,
    outbox::{MySqlOutbox, PostgresOutbox, SqliteOutbox},
    transaction,
};
use mtc_tests::USERS;
use rustix::process::{Signal, getpid, kill_process};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, redis, database] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("two arguments".into());
    };
    macro_rules! run {
        ($Outbox:ty) => {{
            let pool = sqlx::Pool::connect(database).await?;
            let outbox = <$Outbox>::new(&pool);
            let builder = Cache::builder("test").redis(redis).outbox(outbox.clone());
            builder.replay_interval(std::time::Duration::MAX).install().await?;
            transaction(async {
                let mut tx = pool.begin().await?;
                sqlx::query("UPDATE users SET version = version + 1").execute(&mut *tx).await?;
                USERS.invalidate(1).await;
                outbox.commit(tx).await?;
                Ok(kill_process(getpid(), Signal::KILL)?)
            })
            .await
        }};
    }
    match database.split(':').next() {
        Some("mysql") => run!(MySqlOutbox),
        Some("postgres") => run!(PostgresOutbox),
        _ => run!(SqliteOutbox),
    }
}
