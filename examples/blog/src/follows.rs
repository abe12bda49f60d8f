//! Who follows whom, and the feed that comes of it: a list that is built from other cached lists.

use mtc_runtime::{Region, cache_evict, cached_read};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyPool, Result, query, query_scalar};
use std::cmp::Reverse;

use crate::{
    articles::{Article, PAGE_SIZE, by_author},
    may_have_committed,
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    authors: Vec<i64>,
    articles: Vec<Article>,
}

pub static FEEDS: Region<(i64, u16), Feed> = Region::new("feed");
pub static FOLLOWED: Region<i64, Vec<i64>> = Region::new("followed authors");

#[cached_read(FOLLOWED, key = reader, skip(db))]
async fn followed(db: &AnyPool, reader: i64) -> Result<Vec<i64>> {
    let select = query_scalar("SELECT author FROM follows WHERE reader = $1 ORDER BY author");
    select.bind(reader).fetch_all(db).await
}

/// No write names it. It is invalidated along with any of the lists that it is built from.
#[cached_read(FEEDS, key = (reader, page), skip(db))]
pub async fn feed(db: &AnyPool, reader: i64, page: u16) -> Result<Feed> {
    let (authors, mut articles) = (followed(db, reader).await?, Vec::new());
    for &author in &authors {
        for number in 0..=page {
            let listed = by_author(db, author, number).await?;
            articles.extend_from_slice(&listed);
            if listed.len() < PAGE_SIZE.into() {
                break;
            }
        }
    }
    articles.sort_by_key(|article: &Article| Reverse(article.id));
    let articles = articles.chunks(PAGE_SIZE.into()).nth(page.into()).unwrap_or_default().to_vec();
    Ok(Feed { authors, articles })
}

#[cache_evict(FOLLOWED, key = reader)]
pub async fn set(db: &AnyPool, reader: i64, author: i64, follows: bool) -> Result<()> {
    let statement = if follows {
        "INSERT INTO follows VALUES ($1, $2) ON CONFLICT DO NOTHING"
    } else {
        "DELETE FROM follows WHERE reader = $1 AND author = $2"
    };
    query(statement).bind(reader).bind(author).execute(db).await.map(drop)
}

#[cache_evict(FOLLOWED, keys = ret, clear_on_error = may_have_committed, transactional(tx))]
pub async fn delete_all(tx: &mut AnyConnection, user: i64) -> Result<Vec<i64>> {
    let delete =
        query_scalar("DELETE FROM follows WHERE reader = $1 OR author = $1 RETURNING reader");
    delete.bind(user).fetch_all(tx).await
}
