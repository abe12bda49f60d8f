//! A two-tier cache for Rust services: an in-process cache (L1) over a shared Redis (L2) that stays
//! right under races, lost messages and outages.
//!
//! Declare a [`Region`], put [`cached_read`], [`cache_update`] and [`cache_evict`] on the methods
//! that read and write its rows, and install a [`Cache`] at start-up.
//!
//! ```
//! use mtc_runtime::{Cache, Region, cache_evict, cached_read};
//!
//! static NAMES: Region<i64, String> = Region::new("name");
//!
//! #[cached_read(NAMES, key = id)]
//! async fn name(id: i64) -> Option<String> {
//!     Some(format!("SELECT name FROM users WHERE id = {id}"))
//! }
//!
//! #[cache_evict(NAMES, key = id)]
//! async fn rename(id: i64, name: &str) { /* UPDATE users .. */ }
//!
//! # mtc_runtime::block_on(async {
//! // With `.redis("redis://127.0.0.1:6379")`, nodes share entries and invalidations.
//! let cache = Cache::builder("shop").install().await?;
//! name(7).await;
//! name(7).await;
//! assert_eq!(cache.stats().region("name").loads(), 1);
//! rename(7, "Ada").await;
//! name(7).await;
//! assert_eq!(cache.stats().region("name").loads(), 2);
//! cache.shutdown().await;
//! # Ok::<(), mtc_runtime::BuildError>(()) }).unwrap();
//! ```
//!
//! For more than one row at a time, see [`transaction`], [`Tag`] and [`cached_batch`].
//! To bring a part of your own, see [`codec`], [`l1`], [`l2`] and [`outbox`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | `rediss://`, through rustls |
//! | `postgres`, `mysql`, `sqlite` | A durable outbox, through sqlx |
//! | `follow-postgres` | `Builder::follow`, so that any commit to PostgreSQL invalidates |
//! | `metrics` | Counters and histograms, through the `metrics` facade |
//! | `config` | `Config`, for settings from a file or the environment |
//! | `credentials` | `Builder::redis_credentials`, for a login that expires |
//! | `bloom` | `Region::keep_filter`, against reads of keys that have no row |
//! | `json`, `bincode` | A codec |
//! | `quick_cache` | Another L1 store |
//! | `contract` | Tests for your own parts |

// Each module imports only those above it. `tests/tests/suite/layers.rs` checks that.
mod protocol;

mod runtime;

pub mod codec;

mod key;

pub mod outbox;

mod settings;

mod telemetry;

mod store;

mod local;

mod redis;

mod shared;

mod write;

mod read;

mod policy;

#[cfg(feature = "follow-postgres")]
mod follow;

mod engine;

mod api;

#[cfg(feature = "contract")]
pub mod contract;

#[cfg(feature = "config")]
pub use api::config::Config;
pub use api::{
    builder::Builder,
    cache::Cache,
    inherit::{inherit, inherit_blocking},
    region::{Keys, Progress, Region},
    tag::Tag,
    transaction::{committed, transaction, transaction_blocking},
    value::{Returns, ReturnsMany},
};
pub use codec::value::Value;
pub use key::{AsKey, Key, Label};
pub use mtc_macros::{cache_evict, cache_update, cached_batch, cached_read};
pub use policy::detect_stale;
pub use read::{DependencyKind, EntryDependency, EntryState, Inspection, TierEntry};
pub use runtime::block_on;
pub use settings::BuildError;
pub use telemetry::{FeedHealth, FeedRole, Health, RegionStats, Stats};

/// Following a database, so that its writers need not tell the cache.
#[cfg(feature = "follow-postgres")]
pub mod feed {
    pub use crate::api::feed::Postgres;
}

/// The in-process tier: what a store has to do, and the stores that come with the crate.
pub mod l1 {
    #[cfg(feature = "quick_cache")]
    pub use crate::local::QuickCacheStore;
    pub use crate::local::{L1Room, L1Store, MokaStore};
}

/// The shared tier: what a store has to do, and the stores that come with the crate.
pub mod l2 {
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub use crate::store::topology;
    pub use crate::{
        redis::RedisStore,
        store::{
            Change, Command, CommandKind, L2Error, L2Store, Listener, MemoryStore, Reply,
            Subscription,
        },
    };
}

/// What the attributes expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        Cache,
        api::{
            call::{
                HandleCheck, Plan, Write, batch, call_once, fields, finish, key_in, named,
                not_found, probe, read, region,
            },
            region::linked,
            tag::tag_region,
            value::Keyed,
        },
        block_on,
        key::owned_key,
        read::{Options, Tagging, WriteBody, bypass, bypass_blocking},
        write::begin,
    };
    pub use inventory;
    pub use std::{boxed::Box, mem::drop, ops::ControlFlow, option::Option, vec::Vec};
}
