//! Tells the return types of writes apart, by type and so through any alias.
//!
//! A blanket impl for `T` would overlap those for `Result` and `Option`. So each case is a trait of
//! its own, on `Probe` behind its own number of references, and a method call on `&&&Probe` picks
//! the first that applies.
#![expect(missing_docs, reason = "only expansions use these, and the module says how")]

pub mod cases {
    pub use super::{
        Bare as _, Count as _, Deferred as _, Fallible as _, Immediate as _, InOneLayer as _,
        InResultOption as _, Infallible as _, NotCount as _,
    };
}

pub struct Probe<'a, R>(pub &'a R);

/// Gives the value inside `Ok` and `Some`.
pub trait InResultOption<'a, T> {
    fn ret(&self) -> Option<&'a T>;
}

pub trait InOneLayer<'a, T> {
    fn ret(&self) -> Option<&'a T>;
}

pub trait Bare<'a, T> {
    fn ret(&self) -> Option<&'a T>;
}

impl<'a, T, E> InResultOption<'a, T> for &&Probe<'a, Result<Option<T>, E>> {
    fn ret(&self) -> Option<&'a T> {
        self.0.as_ref().ok()?.as_ref()
    }
}

impl<'a, T, E> InOneLayer<'a, T> for &Probe<'a, Result<T, E>> {
    fn ret(&self) -> Option<&'a T> {
        self.0.as_ref().ok()
    }
}

impl<'a, T> InOneLayer<'a, T> for &Probe<'a, Option<T>> {
    fn ret(&self) -> Option<&'a T> {
        self.0.as_ref()
    }
}

impl<'a, T> Bare<'a, T> for Probe<'a, T> {
    fn ret(&self) -> Option<&'a T> {
        Some(self.0)
    }
}

/// `false` and an unsigned 0 say that no row was written.
pub trait Count {
    fn wrote(&self) -> bool;
}

pub trait NotCount {
    fn wrote(&self) -> bool {
        true
    }
}

macro_rules! counts {
    ($($type:ty),*) => {$(
        impl Count for &Probe<'_, $type> {
            fn wrote(&self) -> bool {
                *self.0 != <$type>::default()
            }
        }
    )*};
}

counts!(bool, u8, u16, u32, u64, u128, usize);

impl<T> NotCount for Probe<'_, T> {}

/// Takes an outcome apart, so that only its success waits for the cache, and puts it together again.
pub struct Ending<R, T> {
    pub(crate) split: fn(R) -> Result<T, R>,
    pub(crate) join: fn(T) -> R,
}

pub trait Fallible<R, T> {
    fn ending(&self) -> Ending<R, T>;
}

pub trait Infallible<R> {
    fn ending(&self) -> Ending<R, R> {
        Ending { split: Ok, join: |outcome| outcome }
    }
}

impl<T, E> Fallible<Result<T, E>, T> for &Probe<'_, Result<T, E>> {
    fn ending(&self) -> Ending<Result<T, E>, T> {
        Ending { split: |outcome| outcome.map_err(Err), join: Ok }
    }
}

impl<R> Infallible<R> for Probe<'_, R> {}

/// A write that returns a future has not happened yet when it returns.
pub trait Deferred {
    fn timing(&self) -> NotYet {
        NotYet
    }
}

pub trait Immediate {
    fn timing(&self) {}
}

impl<F: IntoFuture> Deferred for &Probe<'_, F> {}

impl<R> Immediate for Probe<'_, R> {}

pub struct NotYet;

#[diagnostic::on_unimplemented(
    message = "this method returns a future, so the cache would be told before the write happens",
    label = "a future",
    note = "make it an `async fn`, or spell the return type as `impl Future<..>` or `Pin<Box<dyn Future<..>>>`"
)]
pub trait Done {}

#[diagnostic::do_not_recommend]
impl Done for () {}

pub fn done(_: &impl Done) {}
