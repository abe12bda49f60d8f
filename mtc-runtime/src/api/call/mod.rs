//! The two paths of a call, in the steps that an attribute's expansion takes.
//!
//! The expansion awaits the steps one by one, and the body in between, so that the arguments stay
//! with the method. No step holds an error across an await, so errors need not even be `Send`.

mod batch;
pub mod fields;
mod handle;
pub mod not_found;
mod options;
pub mod probe;
mod read;
mod write;

pub use batch::batch;
pub use handle::HandleCheck;
pub use read::read;
pub use write::{Plan, Write, finish};

use crate::{AsKey, Cache, Region};

/// Takes any expression that leads to a `&'static Region`.
#[must_use]
pub fn region<K, V>(region: &'static Region<K, V>) -> &'static Region<K, V> {
    region
}

/// `cache = ..` on a read. A bare `Some` would give a worse error for a wrong type.
#[must_use]
pub fn named(cache: &Cache) -> Option<&Cache> {
    Some(cache)
}

/// Calls a closure that is there only to give `?` and `return` their type.
pub fn call_once<R>(closure: impl FnOnce() -> R) -> R {
    closure()
}

/// An owned key, for a read whose future cannot borrow the arguments.
pub fn key_in<K, V, Via>(_: &Region<K, V>, key: &(impl AsKey<K, Via> + ?Sized)) -> K {
    key.to_key()
}
