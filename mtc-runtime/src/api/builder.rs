//! Configuration at start-up.

use std::{fmt, sync::Arc, time::Duration};

use super::{context, region::linked};
#[cfg(feature = "follow-postgres")]
use crate::follow::{Feed, Follower};
use crate::{
    BuildError, Cache, Region,
    codec::{AnyCodec, Codec},
    engine::{Blueprint, Engine},
    local::{L1Factory, L1Room, L1Store, MokaStore},
    outbox::{MemoryOutbox, Outbox},
    redis::{Access, Directory, RedisStore},
    settings::{RegionSpec, Role, Settings, require},
    shared::{Names, Router},
    store::{L2Store, topology::Topology},
};

/// Configures a [`Cache`]. From [`Cache::builder`].
#[must_use = "a builder does nothing until `install` or `build` is awaited"]
pub struct Builder {
    app: String,
    settings: Settings,
    redis: Option<Redis>,
    access: Access,
    key_prefix: String,
    channel: Option<String>,
    l2_store: Option<Box<dyn L2Store>>,
    topology: Option<Box<dyn Topology>>,
    l1_store: L1Factory,
    outbox: Option<Box<dyn Outbox>>,
    codec: AnyCodec,
    regions: Vec<&'static RegionSpec>,
    discover_regions: bool,
    runtime: Option<tokio::runtime::Handle>,
    share_runtime: bool,
    #[cfg(feature = "follow-postgres")]
    feeds: Vec<crate::feed::Postgres>,
    #[cfg(feature = "config")]
    pub(crate) configured: super::config::Deferred,
}

enum Redis {
    Standalone(String),
    Cluster(Vec<String>),
    /// With the primary's name.
    Sentinel(Vec<String>, String),
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $stored:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $stored;
            self
        }
    )*};
}

impl Builder {
    pub(crate) fn new(app: String) -> Self {
        Self {
            app,
            settings: Settings::default(),
            redis: None,
            access: Access::default(),
            key_prefix: "mtc".into(),
            channel: None,
            l2_store: None,
            topology: None,
            l1_store: Box::new(|room| Box::new(MokaStore::new(room))),
            outbox: None,
            codec: AnyCodec::default(),
            regions: Vec::new(),
            discover_regions: true,
            runtime: None,
            share_runtime: cfg!(panic = "unwind"),
            #[cfg(feature = "follow-postgres")]
            feeds: Vec::new(),
            #[cfg(feature = "config")]
            configured: super::config::Deferred::default(),
        }
    }

    setters! {
        /// Uses a standalone Redis as L2: `redis://[[user]:password@]host[:port][/database]`, a bare
        /// `host:port`, or `unix:///path`; with the `tls` feature also `rediss://`. Without an L2 the
        /// cache is L1 only, for a single node.
        redis(url: impl Into<String>) => redis = Some(Redis::Standalone(url.into()));
        /// Uses a Redis Cluster as L2. Any few of its servers will do, each as a URL like that of
        /// [`redis`](Self::redis), or several in one string with commas. The first one's scheme and
        /// login hold for all.
        redis_cluster(servers: impl IntoIterator<Item: Into<String>>) =>
            redis = Some(Redis::Cluster(servers.into_iter().map(Into::into).collect()));
        /// The ACL user, in place of the URL's.
        redis_username(username: impl Into<String>) => access.username = Some(username.into());
        /// The password, in place of the URL's. It needs no percent-encoding.
        redis_password(password: impl Into<String>) => access.password = Some(password.into());
        /// What every Redis key, and the default channel, start with. Default: `mtc`.
        key_prefix(prefix: impl Into<String>) => key_prefix = prefix.into();
        /// The channel for invalidations. Each node also uses `<channel>:<random>` for heartbeats.
        /// Default: `<prefix>:events:<application>`, then `:<database>` unless that is 0.
        channel(channel: impl Into<String>) => channel = Some(channel.into());

        /// How long a value lives in L2. Default: 5 min.
        ttl(ttl: Duration) => settings.regions.ttl = ttl;
        /// The most by which a TTL is shortened at random, as a fraction. Default: 0.1.
        ttl_jitter(fraction: f64) => settings.regions.ttl_jitter = fraction;
        /// How long "no such row" is cached, up to the TTL; zero for not at all. Default: 30 s.
        missing_ttl(ttl: Duration) => settings.regions.missing_ttl = ttl;
        /// How long a delete or an invalidation keeps older writes out. Default: 5 min.
        tombstone_ttl(ttl: Duration) => settings.regions.tombstone_ttl = ttl;
        /// How long an entry lives in L1; never past its end in L2. Default: 60 s.
        l1_ttl(ttl: Duration) => settings.regions.l1_ttl = ttl;
        /// Also drops an L1 entry that nobody has read for this long. Default: off.
        l1_idle_ttl(ttl: Duration) => settings.regions.l1_idle_ttl = Some(ttl);
        /// How many entries L1 holds for each region. Default: 10,000.
        l1_capacity(entries: u64) => settings.regions.l1_capacity = entries;
        /// How much memory L1 may take, for all regions together. Each value counts for an estimate
        /// from its `Serialize`, or for what its region's [`weigher`](Region::weigher) says. When L1
        /// is full, the largest region gives way. Default: 256 MiB.
        l1_total_bytes(bytes: u64) => settings.l1_total_bytes = bytes;
        /// Also bounds the values of each region, by the same measure. Default: off.
        l1_max_bytes(bytes: u64) => settings.regions.l1_max_bytes = Some(bytes);
        /// Turns L1 off, so that every read goes to L2. Default: off.
        l2_only(on: bool) => settings.regions.l2_only = on;
        /// The largest encoded value to store in L2. A larger one is kept in L1 alone. Default: 1 MiB.
        max_value_size(bytes: usize) => settings.regions.max_value_size = bytes;
        /// How long a read waits for another's load before it loads too. Default: 10 s.
        load_wait(wait: Duration) => settings.regions.load_wait = wait;
        /// If off, reads go to the database and writes only invalidate. Default: on.
        enabled(on: bool) => settings.regions.enabled = on;

        /// Reloads a value that is read within this long of its end, and in the second half of its
        /// life, once across all nodes. Other callers get the cached value meanwhile. Default: off.
        refresh_ahead(window: Duration) => settings.regions.refresh_ahead = window;
        /// Answers with a value that expired up to this long ago if its load fails, unless it is known
        /// to be replaced. [`detect_stale`](crate::detect_stale) tells the caller. Default: off.
        stale_if_error(window: Duration) => settings.regions.stale_if_error = window;
        /// How long a read may take that has another answer to fall back on: a stale one, or the one
        /// that it refreshes or audits. Its load is then dropped. Default: off.
        load_deadline(deadline: Duration) => settings.regions.load_deadline = deadline;
        /// How many loads of each region may run at once on this node. If none can start for
        /// [`load_wait`](Self::load_wait), one more does. Default: no limit.
        max_loads(loads: u32) => settings.regions.max_loads = Some(loads);
        /// Keeps a value in L2 for at least half of its TTL after each read. Default: off.
        sliding_ttl(on: bool) => settings.regions.sliding_ttl = on;
        /// The fraction of hits that run the body as well, to find and repair wrong entries. Default: 0.
        audit(fraction: f64) => settings.regions.audit = fraction;
        /// Counts each L1 entry's hits, for [`Region::hot_keys`]. Default: off.
        track_hot_keys(on: bool) => settings.regions.track_hot_keys = on;
        /// Gives L1 hits a `tracing` span too, as all other reads have. Default: off.
        trace_hits(on: bool) => settings.regions.trace_hits = on;

        /// How long after a write another node may still serve what it replaced.
        /// Default: 1 s.
        max_staleness(staleness: Duration) => settings.max_staleness = staleness;
        /// How far a replica may lag, and how soon a failed write is invalidated again. Default: 5 s.
        settle(span: Duration) => settings.settle = span;
        /// How long a statement may still commit after its write has failed, was cancelled or has lost
        /// its process. Its entries are invalidated again and again for that long. Default: 60 s.
        max_commit_delay(delay: Duration) => settings.max_commit_delay = delay;
        /// How long L2 may answer nothing before it counts as down. Default: 250 ms.
        l2_timeout(timeout: Duration) => settings.l2_timeout = timeout;
        /// How many commands of one kind may wait for a busy L2. Past that, reads wait for room, and up to 16
        /// at a time load without L2. Default: 250,000.
        l2_queue_capacity(commands: usize) => settings.l2_queue_capacity = commands;
        /// How long connecting may take. Only start-up waits for it. Default: 1 s.
        connect_timeout(timeout: Duration) => settings.connect_timeout = timeout;
        /// Whether calls leave L2 alone from a failure until it answers a heartbeat. Default: on.
        breaker(on: bool) => settings.breaker = on;
        /// How long other nodes wait for a load whose node has died. Default: 1.5 s.
        lease(span: Duration) => settings.lease = span;
        /// How many writes are taken from the outbox at a time. Default: 1,000.
        replay_batch(writes: usize) => settings.replay_batch = writes;
        /// How often the outbox is looked at, besides when L2 comes back. Default: 1 s.
        replay_interval(interval: Duration) => settings.replay_interval = interval;
        /// How many keys may wait for replay before their regions are cleared instead.
        /// Default: 100,000.
        outbox_capacity(keys: usize) => settings.outbox_capacity = keys;
        /// How long [`Cache::shutdown`] may spend on writes that have not reached L2. Default: 5 s.
        shutdown_timeout(timeout: Duration) => settings.shutdown_timeout = timeout;

        /// How values are encoded for L2. Default: [`MessagePack`](crate::codec::MessagePack).
        codec(codec: impl Codec) => codec = AnyCodec::new(codec);
        /// Uses another L2 than Redis, such as a [`MemoryStore`](crate::l2::MemoryStore).
        l2_store(store: impl L2Store) => l2_store = Some(Box::new(store));
        /// Where writes wait for replay. Default: a [`MemoryOutbox`].
        outbox(outbox: impl Outbox) => outbox = Some(Box::new(outbox));
        /// Runs the cache's tasks on this runtime, and on its clock, instead of on a thread of its
        /// own: for tests in paused time. It needs timers, and I/O for Redis. A non-async cached
        /// method that blocks the runtime's only thread cannot reach L2, and so loads for itself.
        runtime(runtime: tokio::runtime::Handle) => runtime = Some(runtime);
        /// Whether async callers on the multi-threaded Tokio runtime that builds the cache make their
        /// round trips there, which spares each two thread wake-ups. A runtime without timers or I/O
        /// is not shared. Default: on, but off with `panic = "abort"`, where such a runtime cannot be
        /// detected.
        share_runtime(on: bool) => share_runtime = on;
        /// Whether start-up checks every region and kind of tag that an attribute names. Turn it off in
        /// a program whose several caches each have regions of their own, so that their names may be
        /// the same. [`region`](Self::region) still has one checked. Default: on.
        discover_regions(on: bool) => discover_regions = on;
        /// Fixes what the node draws at random, for a simulation that has to replay exactly.
        #[cfg(feature = "simulation")]
        #[doc(hidden)]
        seed(seed: u64) => settings.seed = seed;
        /// Has the node pass for one that runs another executable.
        #[cfg(feature = "simulation")]
        #[doc(hidden)]
        build_id(id: u64) => settings.build = id;
        /// Looks host names up in another way than the system's.
        #[cfg(feature = "simulation")]
        #[doc(hidden)]
        lookup(lookup: impl Fn(&str, u16) -> std::io::Result<Vec<std::net::SocketAddr>> + Send + Sync + 'static) =>
            access.lookup = Some(Arc::new(lookup));
        /// Uses simulated servers.
        #[cfg(feature = "simulation")]
        #[doc(hidden)]
        topology(topology: impl Topology) => topology = Some(Box::new(topology));
    }

    /// Uses as L2 the primary that Sentinels know as `name`. They are given as the servers of
    /// [`redis_cluster`](Self::redis_cluster) are, and their port is 26379 by default.
    ///
    /// The first URL's scheme, login and database hold for the primary too. If the primary has
    /// another login, give that to [`redis_username`](Self::redis_username) and
    /// [`redis_password`](Self::redis_password).
    pub fn redis_sentinel(
        mut self,
        sentinels: impl IntoIterator<Item: Into<String>>,
        name: impl Into<String>,
    ) -> Self {
        self.redis =
            Some(Redis::Sentinel(sentinels.into_iter().map(Into::into).collect(), name.into()));
        self
    }

    /// Takes the user's name and password from `fetch`, for a login that expires, such as an IAM or Entra ID
    /// token. It is called at start-up, again `every` so often, and after Redis has turned a login down. Open
    /// connections then log in anew, and lose nothing.
    ///
    /// If `fetch` fails, its error is logged, the last login stays in use, and it is called again a second later.
    #[cfg(feature = "credentials")]
    pub fn redis_credentials<F, E: fmt::Display>(
        mut self,
        every: Duration,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
    {
        self.access.login = Some(crate::redis::login::Login::new(every, fetch));
        self
    }

    /// Follows a database, so that any commit to the feed's tables is seen on every node within
    /// [`max_staleness`](Self::max_staleness). While the feed is down or behind, the entries that depend on it
    /// come from the database. Give every node the same feed.
    #[cfg(feature = "follow-postgres")]
    pub fn follow(mut self, feed: crate::feed::Postgres) -> Self {
        self.feeds.push(feed);
        self
    }

    /// Trusts only these PEM certificates for a `rediss://` server, and not the system's.
    #[cfg(feature = "tls")]
    pub fn redis_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.access.ca = Some(pem.into());
        self
    }

    /// Shows a `rediss://` server this PEM certificate chain, with its PEM key.
    #[cfg(feature = "tls")]
    pub fn redis_certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.access.certificate = Some((chain.into(), key.into()));
        self
    }

    #[cfg(feature = "config")]
    pub(crate) fn region_defaults(mut self, overrides: &crate::settings::Overrides) -> Self {
        self.settings.regions = overrides.over(&self.settings.regions);
        self
    }

    /// Makes the store that decides what stays in each region's L1. Default: [`MokaStore::new`].
    pub fn l1_store<S: L1Store>(
        mut self,
        make: impl Fn(L1Room) -> S + Send + Sync + 'static,
    ) -> Self {
        self.l1_store = Box::new(move |room| Box::new(make(room)));
        self
    }

    /// Checks a region at start-up, and lets a configuration name it.
    ///
    /// A `static` that an attribute names needs no such call. Any other region is otherwise checked
    /// at its first use, where the cache can only log an error and let its reads go to the database.
    pub fn region<K, V>(mut self, region: &'static Region<K, V>) -> Self {
        self.regions.push(&region.spec);
        self
    }

    /// Builds the cache and makes it the one that calls use unless they are given another.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build), or if a cache is installed and has not been shut down.
    pub async fn install(self) -> Result<Cache, BuildError> {
        let cache = self.start(true).await?;
        context::install(&cache.0).map(|()| cache)
    }

    /// Builds a free-standing cache, for `cache = ..` in an attribute or for [`Cache::scope`].
    ///
    /// It waits for L2 for `connect_timeout` at most, and starts without it if it has to. It waits for a followed
    /// database for a few seconds, and starts without that too.
    ///
    /// # Errors
    ///
    /// If a setting cannot work, which includes a password or rights that Redis turns down. Also if two
    /// regions, or two kinds of tag, have the same name.
    pub async fn build(self) -> Result<Cache, BuildError> {
        self.start(false).await
    }

    /// A cache that `serves_all` regions has to suit each one.
    async fn start(mut self, serves_all: bool) -> Result<Cache, BuildError> {
        let linked: Vec<_> =
            self.discover_regions.then(linked::all).into_iter().flatten().collect();
        let l2_setting = match self.redis {
            Some(Redis::Standalone(_)) => "redis",
            Some(Redis::Cluster(_)) => "redis_cluster",
            Some(Redis::Sentinel(..)) => "redis_sentinel",
            None => "l2_store",
        };
        #[cfg(feature = "follow-postgres")]
        let feed = self.take_feed().map_err(|problem| BuildError::setting("follow", problem))?;
        #[cfg(feature = "config")]
        let configured = self.configured.resolve(self.regions.iter().chain(&linked))?;
        #[cfg(not(feature = "config"))]
        let configured = crate::engine::Configured::default();
        let settings =
            self.check().map_err(|(name, problem)| BuildError::setting(name, problem))?;
        let l2 = self.l2(&settings).map_err(|problem| BuildError::setting(l2_setting, problem))?;
        #[cfg(feature = "follow-postgres")]
        let l2 = l2.map(|(router, mut names)| {
            let channel = |(source, rules): &Feed| {
                format!(
                    "{}:feed:{:016x}",
                    names.channel,
                    Follower::feed_id(&self.app, &**source, rules).0
                )
                .into()
            };
            names.feed_channel = feed.as_ref().map(channel);
            (router, names)
        });
        let outbox =
            self.outbox.unwrap_or_else(|| Box::new(MemoryOutbox::new(settings.outbox_capacity)));
        outbox.open(&self.app).map_err(|error| BuildError::setting("outbox", error.to_string()))?;
        let Self { app, l1_store, codec, runtime, share_runtime, regions, .. } = self;
        let (engine, running) = Engine::new(Blueprint {
            app,
            settings,
            configured,
            l1_store,
            l2,
            outbox,
            codec,
            runtime,
            share_runtime,
            #[cfg(feature = "follow-postgres")]
            feed,
        })?;
        let linked =
            linked.into_iter().filter(|spec| serves_all || !engine.bindings.lacks_l2_for(spec));
        for spec in regions.into_iter().chain(linked) {
            engine.bindings.bind(spec).map_err(|problem| match spec.role {
                Role::Tag => BuildError::Tag { name: spec.name, problem },
                _ => BuildError::Region { name: spec.name, problem },
            })?;
        }
        engine.start(running).await.map_err(|refusal| BuildError::setting(l2_setting, refusal))?;
        #[cfg(feature = "follow-postgres")]
        engine.start_feed().await.map_err(|refusal| BuildError::setting("follow", refusal))?;
        Ok(Cache(Arc::new(engine)))
    }

    /// The feed's regions are checked at start-up like any that the builder is given.
    #[cfg(feature = "follow-postgres")]
    fn take_feed(&mut self) -> Result<Option<Feed>, &'static str> {
        let Some((source, rules)) = self.feeds.pop().map(crate::feed::Postgres::into_parts) else {
            return Ok(None);
        };
        if !self.feeds.is_empty() {
            return Err("a cache follows one database; give the other a cache of its own");
        }
        if rules.is_empty() {
            return Err("the feed has no tables; add some with `key`, `tag` or `all`");
        }
        self.regions.extend(rules.iter().map(|rule| rule.spec));
        self.settings.followed = rules.iter().map(|rule| rule.spec.id(&self.app)).collect();
        Ok(Some((source, rules)))
    }

    fn check(&self) -> Result<Settings, (&'static str, String)> {
        let (redis, other) =
            (self.redis.is_some(), self.l2_store.is_some() || self.topology.is_some());
        let blank = |text: &str| text.trim().is_empty();
        require("builder", !blank(&self.app), "the application's name is empty")?;
        require("l2_store", !(redis && other), "cannot be combined with `redis`")?;
        require("redis_username", redis || self.access.username.is_none(), "needs `redis`")?;
        require("redis_password", redis || self.access.password.is_none(), "needs `redis`")?;
        #[cfg(feature = "credentials")]
        require("redis_credentials", redis || self.access.login.is_none(), "needs `redis`")?;
        require("redis_ca", redis || self.access.ca.is_none(), "needs `redis`")?;
        require("redis_certificate", redis || self.access.certificate.is_none(), "needs `redis`")?;
        require("outbox", redis || other || self.outbox.is_none(), "needs `redis` or `l2_store`")?;
        require("key_prefix", !blank(self.prefix()), "is empty")?;
        let tagged = self.prefix().contains('{') && matches!(self.redis, Some(Redis::Cluster(_)));
        require("key_prefix", !tagged, "cannot have a { in a Cluster, where that picks the slot")?;
        require("channel", !self.channel.as_deref().is_some_and(blank), "is empty")?;
        self.settings.clone().checked(redis || other)
    }

    fn prefix(&self) -> &str {
        self.key_prefix.trim().trim_end_matches(':')
    }

    fn l2(&mut self, settings: &Settings) -> Result<Option<(Router, Names)>, String> {
        let (access, patience) = (&self.access, settings.connect_timeout);
        let mut database = 0;
        match &self.redis {
            Some(Redis::Standalone(url)) => {
                let store = RedisStore::with_access(url, access)?;
                database = store.database();
                self.l2_store = Some(Box::new(store));
            }
            Some(Redis::Cluster(servers)) => {
                self.topology = Some(Box::new(Directory::cluster(servers, access, patience)?));
            }
            Some(Redis::Sentinel(sentinels, name)) => {
                let directory = Directory::sentinel(sentinels, name, access, patience)?;
                database = directory.database();
                self.topology = Some(Box::new(directory));
            }
            None => {}
        }
        let (store, topology, prefix) = (self.l2_store.take(), self.topology.take(), self.prefix());
        let mut channel = format!("{prefix}:events:{}", self.app);
        // Messages cross database numbers, which people use to keep deployments apart.
        if database != 0 {
            channel = format!("{channel}:{database}");
        }
        let channel = self.channel.as_deref().map_or(&*channel, str::trim);
        let key_suffixes =
            topology.as_ref().map_or(vec![String::new()], |topology| topology.key_suffixes());
        let names = Names {
            prefix: prefix.to_owned(),
            channel: channel.into(),
            feed_channel: None,
            key_suffixes,
        };
        let router = match topology {
            Some(topology) => Some(Router::to_topology(topology)?),
            None => store.map(|store| Router::to_server(store, settings)),
        };
        Ok(router.map(|router| (router, names)))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder.field("application", &self.app).field("settings", &self.settings);
        builder.finish_non_exhaustive()
    }
}
