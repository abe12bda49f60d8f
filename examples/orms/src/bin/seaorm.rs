//! SeaORM: `cargo run -p mtc-orms --bin seaorm`

use anyhow::{Context, Result, ensure};
use mtc_runtime::{Cache, Region, cache_evict, cached_read, committed, transaction};
use sea_orm::{
    ActiveValue::Set, Database, DatabaseConnection, TransactionTrait, entity::prelude::*,
};

mod post {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, DeriveEntityModel)]
    #[sea_orm(table_name = "posts")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i32,
        pub title: String,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

static POSTS: Region<i32, post::Model> = Region::new("post");

// `db` is the pool or a transaction. `autocommit` says that this program opens one only inside
// `transaction`.

#[cached_read(POSTS, key = id, autocommit(db))]
async fn find(db: &impl ConnectionTrait, id: i32) -> Result<Option<post::Model>, DbErr> {
    post::Entity::find_by_id(id).one(db).await
}

#[cache_evict(POSTS, key = id, autocommit(db))]
async fn retitle(db: &impl ConnectionTrait, id: i32, title: &str) -> Result<post::Model, DbErr> {
    post::ActiveModel { id: Set(id), title: Set(title.to_owned()) }.update(db).await
}

async fn retitle_all(db: &DatabaseConnection, ids: &[i32], title: &str) -> Result<(), DbErr> {
    transaction(async {
        let tx = db.begin().await?;
        for id in ids {
            retitle(&tx, *id, title).await?;
        }
        committed(tx.commit().await)
    })
    .await
}

#[tokio::main]
async fn main() -> Result<()> {
    let cache = Cache::builder("seaorm").install().await?;
    let db = Database::connect("sqlite::memory:").await?;
    db.execute_unprepared(
        "CREATE TABLE posts (id INTEGER PRIMARY KEY, title TEXT NOT NULL);
         INSERT INTO posts VALUES (1, 'draft'), (2, 'draft')",
    )
    .await?;
    let title = async || anyhow::Ok(find(&db, 1).await?.context("the post is gone")?.title);

    ensure!(title().await? == "draft" && title().await? == "draft");
    retitle_all(&db, &[1, 2], "final").await?;
    ensure!(title().await? == "final");
    ensure!(retitle_all(&db, &[1, 3], "lost").await.is_err());
    ensure!(title().await? == "final", "the first update was rolled back");

    let stats = cache.stats().region("post");
    ensure!((stats.l1_hits, stats.loads()) == (1, 3));
    println!("one transaction committed and one rolled back, with {} loads", stats.loads());
    cache.shutdown().await;
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
