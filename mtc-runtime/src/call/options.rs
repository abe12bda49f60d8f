//! What an attribute's `when`, `ttl`, `version` and `value` come to.

use std::time::Duration;

use crate::Region;

/// The settings of one call.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub(crate) when: bool,
    pub(crate) ttl: Option<Duration>,
    version: Option<i64>,
}

impl Options {
    /// No option given.
    #[must_use]
    #[expect(clippy::new_without_default, reason = "only expansions make one")]
    pub const fn new() -> Self {
        Self { when: true, ttl: None, version: None }
    }

    /// `when = ..`
    pub fn when(&mut self, when: bool) {
        self.when = when;
    }

    /// `ttl = ..`
    pub fn ttl(&mut self, ttl: Duration) {
        self.ttl = Some(ttl.min(crate::clock::LONGEST));
    }

    /// `version = ..`
    pub fn version(&mut self, version: &impl Version) {
        self.version = Some(version.to_i64());
    }

    pub(crate) fn version_of<K, V>(&self, region: &Region<K, V>, value: Option<&V>) -> Option<i64> {
        self.version.or_else(|| Some(region.version?(value?)))
    }
}

#[diagnostic::on_unimplemented(
    message = "a version must be a signed integer, but this is `{Self}`",
    label = "not a signed integer",
    note = "give the row's own version as an `i64`; unsigned types are refused so that a row count cannot pass for one"
)]
pub trait Version {
    fn to_i64(&self) -> i64;
}

macro_rules! versions {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Version for $type {
            fn to_i64(&self) -> i64 {
                (*self).into()
            }
        }
    )*};
}

versions!(i8, i16, i32, i64);

#[diagnostic::do_not_recommend]
impl<T: Version> Version for &T {
    fn to_i64(&self) -> i64 {
        T::to_i64(self)
    }
}

#[diagnostic::on_unimplemented(
    message = "the region holds `{V}`, but this is `{Self}`",
    label = "not a `{V}`",
    note = "give `value` a `{V}`, or a reference to one"
)]
pub trait AsValue<V, Via> {
    fn as_value(&self) -> &V;
}

#[diagnostic::do_not_recommend]
impl<V> AsValue<V, ()> for V {
    fn as_value(&self) -> &V {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<V, Via, T: AsValue<V, Via>> AsValue<V, (Via,)> for &T {
    fn as_value(&self) -> &V {
        T::as_value(self)
    }
}

#[diagnostic::do_not_recommend]
impl<V, Via, T: AsValue<V, Via>> AsValue<V, (Via,)> for &mut T {
    fn as_value(&self) -> &V {
        T::as_value(self)
    }
}
