//! Takes what the cache knows of the caller along to another task or thread.

use futures_util::future::Either;
use tokio::task::LocalKey;

use super::context::SCOPE;
use crate::{policy::STALE, read::MODE, write::TRANSACTION};

/// Makes `future` a part of its caller, wherever it is polled. Wrap it in this before you spawn it.
///
/// The future then has the caller's [`scope`](crate::Cache::scope), [`transaction`](crate::transaction) and
/// [`detect_stale`](crate::detect_stale). If the caller is the body of a cached read, that read's entry depends
/// on the cached reads in the future. `join!` and `FuturesUnordered` stay in their task, and need none of this.
///
/// ```
/// use mtc_runtime::{Region, cached_read, inherit};
///
/// static GREETINGS: Region<i64, String> = Region::new("greeting");
///
/// # async fn name(id: i64) -> String { String::new() }
/// #[cached_read(GREETINGS, key = id)]
/// async fn greeting(id: i64) -> Result<String, tokio::task::JoinError> {
///     let name = tokio::spawn(inherit(name(id))).await?;
///     Ok(format!("Hello, {name}"))
/// }
/// ```
pub fn inherit<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    // Boxed, as each layer would otherwise copy it on the stack.
    let future = Box::pin(future.into_future());
    carry(&SCOPE, carry(&TRANSACTION, carry(&MODE, carry(&STALE, future))))
}

/// [`inherit`], for a closure that is to run on another thread.
///
/// ```
/// # fn name(id: i64) -> String { String::new() }
/// let name = std::thread::spawn(mtc_runtime::inherit_blocking(|| name(7))).join();
/// # name.unwrap();
/// ```
pub fn inherit_blocking<R>(work: impl FnOnce() -> R) -> impl FnOnce() -> R {
    let work = carry_blocking(&MODE, carry_blocking(&STALE, work));
    carry_blocking(&SCOPE, carry_blocking(&TRANSACTION, work))
}

/// Gives `future` the value that `key` has now, if it has one.
pub(crate) fn carry<T: Clone, F: Future>(
    key: &'static LocalKey<T>,
    future: F,
) -> impl Future<Output = F::Output> {
    match key.try_get() {
        Ok(value) => Either::Left(key.scope(value, future)),
        Err(_) => Either::Right(future),
    }
}

fn carry_blocking<T: Clone, R>(
    key: &'static LocalKey<T>,
    work: impl FnOnce() -> R,
) -> impl FnOnce() -> R {
    let value = key.try_get().ok();
    move || match value {
        Some(value) => key.sync_scope(value, work),
        None => work(),
    }
}
