//! Entries that are built from other cached reads: their hits, and building them again.

use mtc_bench::{Series, builder, heading, interleave};
use mtc_runtime::{Cache, Region, cache_update, cached_read};
use mtc_tests::{Postgres, Redis};
use sqlx::PgPool;
use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::runtime::Runtime;

const ROUNDS: usize = 21;
const PAGES: i64 = 20;

type Row = (i64, i64, String);
type Page = Arc<Vec<Row>>;
/// A page's first row, how many it has, and whether it reads them through the cache.
type Key = (i64, i64, bool);

static ROWS: Region<i64, Row> = Region::new("row").version(|row| row.1);
static NEAR: Region<Key, Page> = Region::new("page");
static FAR: Region<Key, Page> = Region::new("page in Redis").l2_only(true);

#[derive(Clone)]
struct Site {
    cache: Cache,
    db: PgPool,
}

impl Site {
    async fn select(&self, id: i64) -> Row {
        let select = "SELECT id, version, text FROM items WHERE id = $1";
        sqlx::query_as(select).bind(id).fetch_one(&self.db).await.unwrap()
    }

    #[cached_read(ROWS, key = id, cache = self.cache, skip(self))]
    async fn row(&self, id: i64) -> Row {
        self.select(id).await
    }

    #[cache_update(ROWS, key = id, cache = self.cache)]
    async fn update(&self, id: i64) -> Row {
        let update =
            "UPDATE items SET version = version + 1 WHERE id = $1 RETURNING id, version, text";
        sqlx::query_as(update).bind(id).fetch_one(&self.db).await.unwrap()
    }

    async fn build(&self, (first, count, nests): Key) -> Page {
        let mut rows = Vec::new();
        for id in first..first + count {
            rows.push(if nests { self.row(id).await } else { self.select(id).await });
        }
        Arc::new(rows)
    }

    #[cached_read(NEAR, key = key, cache = self.cache, skip(self))]
    async fn page(&self, key: Key) -> Page {
        self.build(key).await
    }

    #[cached_read(FAR, key = key, cache = self.cache, skip(self))]
    async fn page_in_redis(&self, key: Key) -> Page {
        self.build(key).await
    }
}

#[derive(Clone, Copy)]
enum Case {
    L1Hit,
    L2Hit,
    /// The read after a write of one of the page's rows. Without nesting, the writer evicts the page by hand.
    Rebuild,
}

/// Microseconds for each read.
async fn time(site: Site, case: Case, rows: i64, nests: bool) -> f64 {
    let calls = if matches!(case, Case::L1Hit) { 200_000 } else { 100 };
    let (mut began, mut took) = (Instant::now(), Duration::ZERO);
    for key in (0..PAGES).map(|page| (page * 100, rows, nests)).cycle().take(calls) {
        match case {
            Case::L1Hit => drop(black_box(site.page(key).await)),
            Case::L2Hit => drop(black_box(site.page_in_redis(key).await)),
            Case::Rebuild => {
                took += began.elapsed();
                let row = site.update(key.0).await;
                if !nests {
                    site.cache.scope(NEAR.invalidate(key)).await;
                }
                began = Instant::now();
                assert_eq!(site.page(key).await[0], row);
            }
        }
    }
    (took + began.elapsed()).as_secs_f64() * 1e6 / calls as f64
}

pub fn run() {
    let (postgres, redis, runtime) = (Postgres::start(), Redis::start(), Runtime::new().unwrap());
    let (with_redis, without) = runtime.block_on(async {
        let db = PgPool::connect(&postgres.database("nested")).await.unwrap();
        let schema = "CREATE TABLE items (id BIGINT PRIMARY KEY, version BIGINT, text TEXT);
            INSERT INTO items SELECT id, 1, repeat('x', 200) FROM generate_series(0, 10000) AS id";
        sqlx::raw_sql(schema).execute(&db).await.unwrap();
        let cache = builder("nested").redis(redis.url()).build().await.unwrap();
        let alone = builder("nested").build().await.unwrap();
        (Site { cache, db: db.clone() }, Site { cache: alone, db })
    });
    heading(&["Case", "Rows", "From cached reads, µs", "From queries, µs", "Ratio"]);
    for (name, site, case, sizes) in [
        ("L1 hit", &with_redis, Case::L1Hit, &[100][..]),
        ("L2 hit", &with_redis, Case::L2Hit, &[5, 100]),
        ("Read after a write", &with_redis, Case::Rebuild, &[5, 50]),
        ("The same, without Redis", &without, Case::Rebuild, &[50]),
    ] {
        for &rows in sizes {
            let run = |nests| {
                runtime.block_on(runtime.spawn(time(site.clone(), case, rows, nests))).unwrap()
            };
            let [nested, plain]: [Series; 2] =
                interleave(ROUNDS, [&mut || run(true), &mut || run(false)]);
            let digits = if matches!(case, Case::L1Hit) { 3 } else { 0 };
            println!(
                "| {name} | {rows} | {nested:.digits$} | {plain:.digits$} | {:.2} |",
                nested.over(&plain)
            );
        }
    }
    runtime.block_on(with_redis.cache.shutdown());
}
