//! A repository as a service would write it. The attributes are all that it knows of the cache.

use mtc_runtime::{Cache, Region, cache_evict, cache_update, cached_read};
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;

pub const SCHEMA: &str = "CREATE TABLE products (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    cents INTEGER NOT NULL,
    version INTEGER NOT NULL DEFAULT 1
)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Product {
    pub id: i64,
    pub name: String,
    pub cents: i64,
    pub version: i64,
}

pub static PRODUCTS: Region<i64, Product> =
    Region::new("product").version(|product: &Product| product.version);

pub struct Products {
    pub db: SqlitePool,
    /// Two nodes run in this process, so each names its cache. A service would install one.
    pub cache: Cache,
}

impl Products {
    #[cached_read(PRODUCTS, key = id, cache = self.cache)]
    pub async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        select(&self.db, id).await
    }

    #[cache_update(PRODUCTS, key = id, cache = self.cache)]
    pub async fn create(&self, id: i64, name: &str, cents: i64) -> sqlx::Result<Product> {
        let insert = "INSERT INTO products (id, name, cents) VALUES (?, ?, ?) RETURNING *";
        sqlx::query_as(insert).bind(id).bind(name).bind(cents).fetch_one(&self.db).await
    }

    #[cache_update(PRODUCTS, key = id, cache = self.cache)]
    pub async fn reprice(&self, id: i64, cents: i64) -> sqlx::Result<Option<Product>> {
        update(&self.db, id, cents).await
    }

    #[cache_evict(PRODUCTS, key = id, version = ret, cache = self.cache)]
    pub async fn delete(&self, id: i64) -> sqlx::Result<Option<i64>> {
        let delete = "DELETE FROM products WHERE id = ? RETURNING version";
        sqlx::query_scalar(delete).bind(id).fetch_optional(&self.db).await
    }
}

pub async fn select(db: &SqlitePool, id: i64) -> sqlx::Result<Option<Product>> {
    sqlx::query_as("SELECT * FROM products WHERE id = ?").bind(id).fetch_optional(db).await
}

pub async fn update(db: &SqlitePool, id: i64, cents: i64) -> sqlx::Result<Option<Product>> {
    let update = "UPDATE products SET cents = ?, version = version + 1 WHERE id = ? RETURNING *";
    sqlx::query_as(update).bind(cents).bind(id).fetch_optional(db).await
}
