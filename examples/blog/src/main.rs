//! `cargo run -p mtc-blog`
//!
//! | Variable | Default |
//! |---|---|
//! | `DATABASE_URL` | SQLite, in `blog.db`. A `postgres://` URL works too. |
//! | `REDIS_URL` | None: L1 only, which is right for one process. |
//! | `LISTEN` | `127.0.0.1:3000` |

use mtc_runtime::Cache;
use std::env::var;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt::init();
    let db = mtc_blog::connect(&var("DATABASE_URL").unwrap_or("sqlite://blog.db?mode=rwc".into()))
        .await?;
    let cache = match var("REDIS_URL") {
        Ok(url) => Cache::builder("blog").redis(url).install().await?,
        Err(_) => Cache::builder("blog").install().await?,
    };
    let listener =
        tokio::net::TcpListener::bind(var("LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, mtc_blog::router(db)).with_graceful_shutdown(interrupted).await?;
    cache.shutdown().await;
    Ok(())
}
