//! `cargo run -p mtc-triggers` changes a table in plain SQL, and shows the cache following.
//!
//! | Variable | Default |
//! |---|---|
//! | `DATABASE_URL` | Required: PostgreSQL 14 or later. Only the schema `mtc_triggers` is written. |
//! | `REDIS_URL` | None: L1 only. |

use anyhow::{Context, Result};
use mtc_runtime::Cache;
use mtc_triggers::{Follower, SCHEMA, products};
use sqlx::{PgPool, raw_sql};
use std::{env::var, time::Duration};
use tokio::time::{sleep, timeout};

const PERIOD: Duration = Duration::from_secs(2);

/// Each statement, and the names of products 1 and 2 after it.
const STEPS: [(&str, [Option<&str>; 2]); 6] = [
    ("TRUNCATE mtc_triggers.products", [None, None]),
    ("INSERT INTO mtc_triggers.products VALUES (1, 'kettle')", [Some("kettle"), None]),
    ("UPDATE mtc_triggers.products SET name = 'teapot'", [Some("teapot"), None]),
    ("UPDATE mtc_triggers.products SET id = 2", [None, Some("teapot")]),
    ("INSERT INTO mtc_triggers.products VALUES (1, 'mug')", [Some("mug"), Some("teapot")]),
    ("DELETE FROM mtc_triggers.products WHERE id = 2", [Some("mug"), None]),
];

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let db = PgPool::connect(&var("DATABASE_URL").context("set DATABASE_URL")?).await?;
    raw_sql(SCHEMA).execute(&db).await?;
    let cache = match var("REDIS_URL") {
        Ok(url) => Cache::builder("triggers").redis(url).install().await?,
        Err(_) => Cache::builder("triggers").install().await?,
    };
    let follower = Follower::start(&cache, &db, PERIOD);
    until(async || Ok(follower.is_listening())).await.context("the follower hears nothing")?;

    println!("{:56}{:8}2", "statement", "1");
    for (statement, expected) in STEPS {
        raw_sql(statement).execute(&db).await?;
        let caught_up = async || {
            let names = [products::name(&db, 1).await?, products::name(&db, 2).await?];
            Ok(names.each_ref().map(Option::as_deref) == expected)
        };
        until(caught_up).await.context("the cache stays stale")?;
        let [first, second] = expected.map(|name| name.unwrap_or("-"));
        println!("{statement:56}{first:8}{second}");
    }

    follower.stop().await;
    cache.shutdown().await;
    Ok(())
}

async fn until(condition: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let waiting = async {
        while !condition().await? {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    };
    timeout(3 * PERIOD, waiting).await?
}
