//! `cargo run -p mtc-blog`
//!
//! | Variable | Default |
//! |---|---|
//! | `DATABASE_URL` | SQLite, in `blog.db`. A `postgres://` URL works too. |
//! | `REDIS_URL` | None: L1 only, which is right for one process. |
//! | `FEED_URL` | None. With the URL of the same PostgreSQL, writes by other programs reach the cache too. |
//! | `LISTEN` | `127.0.0.1:3000` |
//! | `MTC__<SETTING>`, `MTC__REGIONS__<REGION>__<SETTING>` | Those in `cache.toml`, if there is one. |

use mtc_runtime::{Cache, Config};
use std::{env::var, fs::exists};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt::init();
    // Before the cache, which reports to whatever recorder is there.
    let metrics = mtc_blog::record_metrics()?;
    let file = exists("cache.toml")?.then(|| Config::from_file("cache.toml")).transpose()?;
    let db = mtc_blog::connect(&var("DATABASE_URL").unwrap_or("sqlite://blog.db?mode=rwc".into()))
        .await?;
    let mut builder = Cache::builder("blog").config(file.unwrap_or_default().with_env());
    if let Ok(url) = var("REDIS_URL") {
        builder = builder.redis(url);
    }
    if let Ok(url) = var("FEED_URL") {
        builder = builder.follow(mtc_blog::feed(&url));
    }
    let cache = builder.install().await?;
    let listener =
        tokio::net::TcpListener::bind(var("LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let routes = mtc_blog::router(db).merge(mtc_blog::operations(cache.clone(), metrics));
    let mut terminate = signal(SignalKind::terminate())?;
    let interrupted = async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    };
    axum::serve(listener, routes).with_graceful_shutdown(interrupted).await?;
    cache.shutdown().await;
    Ok(())
}
