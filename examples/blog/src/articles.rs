//! Articles: by slug, and in paged lists.

use mtc_runtime::{Region, Tag, cache_evict, cached_read};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyPool, Result, query, query_as, query_scalar};
use std::sync::Arc;

use crate::may_have_committed;

pub const PAGE_SIZE: u16 = 5;

#[derive(Clone, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Article {
    pub id: i64,
    pub slug: String,
    pub author: i64,
    pub title: String,
}

/// A hit hands out the same list, and copies no article.
pub type Page = Arc<Vec<Article>>;

pub static BY_SLUG: Region<String, Article> = Region::new("article");
pub static BY_AUTHOR: Region<(i64, u16), Page> = Region::new("articles by author");
pub static RECENT: Region<u16, Page> = Region::new("recent articles");
/// On every page of an author's articles.
pub static AUTHOR: Tag<i64> = Tag::new("author");

#[cached_read(BY_SLUG, key = slug, skip(db), not_found = sqlx::Error::RowNotFound)]
pub async fn get(db: &AnyPool, slug: &str) -> Result<Article> {
    query_as("SELECT * FROM articles WHERE slug = $1").bind(slug).fetch_one(db).await
}

#[cached_read(BY_AUTHOR, key = (author, page), skip(db), tags = [AUTHOR.of(author)])]
pub async fn by_author(db: &AnyPool, author: i64, page: u16) -> Result<Page> {
    let select =
        query_as("SELECT * FROM articles WHERE author = $1 ORDER BY id DESC LIMIT $2 OFFSET $3");
    select
        .bind(author)
        .bind(i64::from(PAGE_SIZE))
        .bind(offset(page))
        .fetch_all(db)
        .await
        .map(Arc::new)
}

#[cached_read(RECENT, key = page, skip(db))]
pub async fn recent(db: &AnyPool, page: u16) -> Result<Page> {
    let select = query_as("SELECT * FROM articles ORDER BY id DESC LIMIT $1 OFFSET $2");
    select.bind(i64::from(PAGE_SIZE)).bind(offset(page)).fetch_all(db).await.map(Arc::new)
}

fn offset(page: u16) -> i64 {
    i64::from(page) * i64::from(PAGE_SIZE)
}

#[cache_evict(BY_SLUG, key = slug, transactional(tx))]
#[cache_evict(tag = AUTHOR.of(author))]
#[cache_evict(RECENT, all)]
pub async fn create(
    tx: &mut AnyConnection,
    author: i64,
    slug: &str,
    title: &str,
) -> Result<Article> {
    let insert =
        query_as("INSERT INTO articles (slug, author, title) VALUES ($1, $2, $3) RETURNING *");
    insert.bind(slug).bind(author).bind(title).fetch_one(tx).await
}

#[cache_evict(BY_SLUG, keys = [slug, new_slug])]
#[cache_evict(tag = AUTHOR.of(author))]
#[cache_evict(RECENT, all)]
pub async fn update(
    db: &AnyPool,
    author: i64,
    slug: &str,
    new_slug: &str,
    title: &str,
) -> Result<Article> {
    let update =
        "UPDATE articles SET slug = $1, title = $2 WHERE slug = $3 AND author = $4 RETURNING *";
    query_as(update).bind(new_slug).bind(title).bind(slug).bind(author).fetch_one(db).await
}

#[cache_evict(BY_SLUG, key = slug, transactional(tx))]
#[cache_evict(tag = AUTHOR.of(author))]
#[cache_evict(RECENT, all)]
pub async fn delete(tx: &mut AnyConnection, author: i64, slug: &str) -> Result<bool> {
    let delete = query("DELETE FROM articles WHERE slug = $1 AND author = $2");
    Ok(delete.bind(slug).bind(author).execute(tx).await?.rows_affected() > 0)
}

#[cache_evict(BY_SLUG, keys = ret, clear_on_error = may_have_committed, transactional(tx))]
#[cache_evict(tag = AUTHOR.of(author))]
#[cache_evict(RECENT, all)]
pub async fn delete_all(tx: &mut AnyConnection, author: i64) -> Result<Vec<String>> {
    query_scalar("DELETE FROM articles WHERE author = $1 RETURNING slug")
        .bind(author)
        .fetch_all(tx)
        .await
}
