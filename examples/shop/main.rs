//! Two nodes serve products from one SQLite database. Each step prints which tier answered, from
//! the cache's counters, and fails if the answer is not the database's.
//!
//! `cargo run --example shop` needs no server. With `REDIS_URL` set, it uses that Redis as L2.

mod products;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use mtc_runtime::{Cache, RegionStats, l2::MemoryStore};
use products::{PRODUCTS, Product, Products};
use sqlx::sqlite::SqlitePoolOptions;
use std::time::Duration;

struct Node {
    name: &'static str,
    products: Products,
}

#[tokio::main]
async fn main() -> Result<()> {
    // The database lives in its one connection.
    let db = SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    sqlx::query(products::SCHEMA).execute(&db).await?;
    let stock =
        "INSERT INTO products (id, name, cents) VALUES (1, 'kettle', 3000), (2, 'mug', 800)";
    sqlx::query(stock).execute(&db).await?;

    let redis = std::env::var("REDIS_URL").ok().filter(|url| !url.trim().is_empty());
    println!(
        "L2 is {}\n",
        if redis.is_some() { "the Redis at REDIS_URL" } else { "in this process" }
    );
    // The database is new on every run, so the entries of an earlier run must not count.
    let (application, shared) = (format!("shop-{}", fastrand::u64(..)), MemoryStore::new());
    let node = async |name| {
        let builder = Cache::builder(&application).region(&PRODUCTS);
        let cache = match &redis {
            Some(url) => builder.redis(url).build().await?,
            None => builder.l2_store(shared.clone()).build().await?,
        };
        ensure!(cache.health().l2_up, "no Redis answers at REDIS_URL");
        Ok(Node { name, products: Products { db: db.clone(), cache } })
    };
    let (a, b) = (node("A").await?, node("B").await?);

    let outcome = tour(&a, &b).await;
    a.products.cache.shutdown().await;
    b.products.cache.shutdown().await;
    outcome
}

async fn tour(a: &Node, b: &Node) -> Result<()> {
    println!("{:<26}{:<6}{:<13}answer", "step", "node", "answered by");
    a.read("first read", 1).await?;
    a.read("hit", 1).await?;
    b.read("hit on the peer", 1).await?;

    a.products.reprice(1, 2800).await?;
    b.has_heard(1).await?;
    b.read("update seen by the peer", 1).await?;

    // A commits version 3, but tells the cache only after B has written version 4.
    let late = products::update(&a.products.db, 1, 2600).await?.context("the kettle is gone")?;
    b.products.reprice(1, 2400).await?;
    a.products.cache.scope(PRODUCTS.update(1, late)).await;
    ensure!(a.stats().l2_writes_rejected == 1, "L2 took the late write");
    a.has_heard(1).await?;
    a.read("late old write refused", 1).await?;

    a.products.delete(1).await?;
    b.has_heard(3).await?;
    b.read("delete", 1).await?;

    a.products.create(1, "teapot", 1900).await?;
    b.has_heard(4).await?;
    b.read("re-create", 1).await?;

    a.read("absent id", 99).await?;
    b.read("absent id on the peer", 99).await?;

    stampede([a, b], 2).await
}

async fn stampede(nodes: [&Node; 2], id: i64) -> Result<()> {
    let loads = || nodes.iter().map(|node| node.stats().loads()).sum::<u64>();
    let before = loads();
    let reads = nodes.repeat(500).into_iter().map(|node| node.products.find(id));
    let answers = try_join_all(reads).await?;
    let truth = products::select(&nodes[0].products.db, id).await?;
    ensure!(answers.iter().all(|answer| *answer == truth), "stampede: an answer is not {truth:?}");
    let by = format!("{} load", loads() - before);
    let answer = format!("{} times {}", answers.len(), describe(truth.as_ref()));
    println!("{:<26}{:<6}{by:<13}{answer}", "stampede", "A, B");
    Ok(())
}

impl Node {
    fn stats(&self) -> RegionStats {
        self.products.cache.stats().region(PRODUCTS.name())
    }

    async fn read(&self, step: &str, id: i64) -> Result<()> {
        let before = self.stats();
        let answer = self.products.find(id).await?;
        let after = self.stats();
        let tiers = [
            ("L1", after.l1_hits > before.l1_hits),
            ("L2", after.l2_hits > before.l2_hits),
            ("database", after.loads() > before.loads()),
        ];
        let (tier, _) = tiers.iter().find(|tier| tier.1).context("no counter moved")?;
        println!("{step:<26}{:<6}{tier:<13}{}", self.name, describe(answer.as_ref()));
        let truth = products::select(&self.products.db, id).await?;
        ensure!(answer == truth, "{step}: the database has {truth:?}");
        Ok(())
    }

    /// A peer hears of a write a moment after it returns.
    async fn has_heard(&self, writes: u64) -> Result<()> {
        let hearing = async {
            while self.products.cache.stats().messages_received < writes {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(5), hearing).await.context("a message is missing")
    }
}

fn describe(product: Option<&Product>) -> String {
    product.map_or("no such product".into(), |Product { name, cents, version, .. }| {
        format!("{name} at {cents} cents, version {version}")
    })
}
