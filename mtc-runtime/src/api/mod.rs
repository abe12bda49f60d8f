//! What users call, and what the attributes expand to.

pub(crate) mod builder;
pub(crate) mod cache;
pub(crate) mod call;
#[cfg(feature = "config")]
pub(crate) mod config;
mod context;
#[cfg(feature = "follow-postgres")]
pub(crate) mod feed;
pub(crate) mod inherit;
pub(crate) mod region;
pub(crate) mod tag;
pub(crate) mod transaction;
pub(crate) mod value;
