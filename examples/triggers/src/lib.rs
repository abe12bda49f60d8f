//! Caches a PostgreSQL table whose writers do not use the cache.
//!
//! The triggers in [`SCHEMA`] announce each change, and a [`Follower`] invalidates it.
//! `docs/triggers.md` has the bound on staleness, and the limits.

mod changes;
mod follower;
pub mod products;

pub use follower::Follower;

/// Creates the table and its triggers, in the schema `mtc_triggers`. It can be run again.
pub const SCHEMA: &str = include_str!("schema.sql");
