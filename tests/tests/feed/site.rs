//! Nodes that have read attributes alone, on one database.

use mtc_runtime::{Builder, Cache, FeedHealth, FeedRole, Region, Tag, cached_read, feed};
use mtc_tests::{PATIENCE, Postgres, Redis, pass, until};
use sqlx::{PgPool, query_scalar};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};
use tokio::sync::MutexGuard;

use crate::MAX_STALENESS;

pub static NAMES: Region<i64, String> = Region::new("name");
static MEMBERS: Region<i64, Vec<i64>> = Region::new("members");
static ROSTERS: Region<i64, String> = Region::new("roster");
static COUNT: Region<(), i64> = Region::new("count");
static UNFOLLOWED: Region<(), i64> = Region::new("unfollowed");
static TEAM: Tag<i64> = Tag::new("team");

const SCHEMA: &str = "
    CREATE TABLE teams (id BIGINT PRIMARY KEY);
    CREATE TABLE users (id BIGINT PRIMARY KEY, name TEXT NOT NULL, team BIGINT REFERENCES teams ON DELETE CASCADE);
    ALTER TABLE users REPLICA IDENTITY FULL;
    CREATE PUBLICATION mtc FOR TABLE users;
    INSERT INTO teams VALUES (1), (2);
    INSERT INTO users VALUES (1, 'ann', 1), (2, 'bob', 2)";

/// The view after `SCHEMA`.
pub const AT_FIRST: &str = "ann bob - | ann | bob | 2";

pub struct Node {
    pub cache: Cache,
    db: PgPool,
    loads: Arc<AtomicUsize>,
}

impl Node {
    fn db(&self) -> &PgPool {
        self.loads.fetch_add(1, Relaxed);
        &self.db
    }

    #[cached_read(NAMES, key = id, cache = self.cache, skip(self))]
    pub async fn name(&self, id: i64) -> Option<String> {
        query_scalar("SELECT name FROM users WHERE id = $1")
            .bind(id)
            .fetch_optional(self.db())
            .await
            .unwrap()
    }

    #[cached_read(MEMBERS, key = team, cache = self.cache, skip(self), tags = [TEAM.of(team)])]
    async fn members(&self, team: i64) -> Vec<i64> {
        let select = query_scalar("SELECT id FROM users WHERE team = $1 ORDER BY id");
        select.bind(team).fetch_all(self.db()).await.unwrap()
    }

    /// No rule names its region.
    #[cached_read(ROSTERS, key = team, cache = self.cache, skip(self))]
    async fn roster(&self, team: i64) -> String {
        let mut names = Vec::new();
        for id in self.members(team).await {
            names.extend(self.name(id).await);
        }
        names.join(" ")
    }

    #[cached_read(COUNT, key = (), cache = self.cache, skip(self))]
    async fn count(&self) -> i64 {
        query_scalar("SELECT count(*) FROM users").fetch_one(self.db()).await.unwrap()
    }

    #[cached_read(UNFOLLOWED, key = (), cache = self.cache, skip(self))]
    pub async fn teams(&self) -> i64 {
        query_scalar("SELECT count(*) FROM teams").fetch_one(self.db()).await.unwrap()
    }

    /// Users 1 to 3, the rosters of teams 1 and 2, and the number of users.
    pub async fn view(&self) -> String {
        let (first, second) = (self.roster(1).await, self.roster(2).await);
        let mut names = Vec::new();
        for id in 1..=3 {
            names.push(self.name(id).await.unwrap_or("-".into()));
        }
        format!("{} | {first} | {second} | {}", names.join(" "), self.count().await)
    }

    pub fn feed(&self) -> FeedHealth {
        self.cache.health().feed.unwrap()
    }
}

pub struct Site {
    pub nodes: Vec<Node>,
    pub postgres: Postgres,
    pub redis: Redis,
    loads: Arc<AtomicUsize>,
    _alone: MutexGuard<'static, ()>,
}

impl Site {
    /// With this many nodes on one Redis, which have the view cached.
    pub async fn start(nodes: usize) -> Self {
        let (_alone, postgres, redis) =
            (crate::alone().await, Postgres::start_logical(), Redis::start());
        postgres.psql(SCHEMA);
        let mut site = Self { nodes: Vec::new(), postgres, redis, loads: Arc::default(), _alone };
        for _ in 0..nodes {
            site.add_node().await;
        }
        site.warm().await;
        site
    }

    pub async fn add_node(&mut self) {
        self.add(Cache::builder("test").redis(self.redis.url()), &self.postgres.url()).await;
    }

    pub async fn add(&mut self, builder: Builder, feed_url: &str) {
        let feed = feed::Postgres::new(feed_url)
            .key("users", ["id"], &NAMES)
            .tag("public.users", ["team"], &TEAM)
            .all("users", &COUNT);
        let cache = builder.follow(feed).build().await.unwrap();
        let db = PgPool::connect(&self.postgres.url()).await.unwrap();
        self.nodes.push(Node { cache, db, loads: Arc::clone(&self.loads) });
    }

    pub fn loads(&self) -> usize {
        self.loads.load(Relaxed)
    }

    pub fn clears(&self) -> u64 {
        self.nodes.iter().map(|node| node.cache.stats().feed_clears).sum()
    }

    pub fn place_of(&self, role: FeedRole) -> Option<usize> {
        self.nodes.iter().position(|node| node.feed().role == role)
    }

    /// Waits for the followers, and reads until every node has the whole view cached.
    pub async fn warm(&self) {
        let roles = [FeedRole::Active, FeedRole::Standby].into_iter().take(self.nodes.len());
        until("the followers", || roles.clone().all(|role| self.place_of(role).is_some())).await;
        self.caught_up().await;
        let began = Instant::now();
        while self.loads_of_views().await > 0 {
            assert!(began.elapsed() < PATIENCE, "the view is never cached");
        }
    }

    /// Waits until every commit so far has reached every node.
    pub async fn caught_up(&self) {
        futures_util::future::join_all(self.nodes.iter().map(|node| caught_up(&node.cache))).await;
    }

    pub async fn loads_of_views(&self) -> usize {
        let before = self.loads();
        for node in &self.nodes {
            node.view().await;
        }
        self.loads() - before
    }

    /// Runs `sql`, whose effect every node has to show within the bound.
    pub async fn write(&self, sql: &str, view: &str) {
        self.postgres.psql(sql);
        self.assert_seen(view).await;
    }

    /// For a commit that has just returned.
    pub async fn assert_seen(&self, view: &str) {
        let written = Instant::now();
        for node in &self.nodes {
            loop {
                let (is_overdue, seen) = (written.elapsed() >= MAX_STALENESS, node.view().await);
                if seen == view {
                    break;
                }
                assert!(!is_overdue, "`{seen}` was served past the bound, in place of `{view}`");
                pass(1).await;
            }
        }
    }
}

/// Waits until every commit so far has reached this node.
pub async fn caught_up(cache: &Cache) {
    let now = Instant::now();
    until("the feed", || now.elapsed() > cache.health().feed.unwrap().lag).await;
}
