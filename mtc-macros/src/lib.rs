//! The attributes of the mtc cache. Depend on `mtc-runtime`, which re-exports them.

mod args;
mod expand;
mod mentions;
mod method;
mod validate;

use args::Kind;
use proc_macro::TokenStream;

/// Answers from the cache where it can, and otherwise runs the body and caches what it returns.
///
/// `#[cached_read(REGION, key = .., ..)]` goes on a method that returns the region's value type `V`,
/// `Option<V>`, or either in a `Result`. Errors are never cached.
///
/// | Option | |
/// |---|---|
/// | `key = ..` | Required. An expression over the arguments and `self`. |
/// | `skip(a, b)` | The arguments that `key` does not use. Each must be listed. |
/// | `when = ..` | If false, the call bypasses the cache. |
/// | `ttl = ..` | A `Duration`, in place of the region's. |
/// | `version = ..` | A signed integer, in place of the region's. |
/// | `cache = ..` | A `Cache`, in place of the scope's or the installed one. |
///
/// `when`, `ttl` and `version` may use `ret`, a reference to the loaded value. `self` is not part of
/// the key unless `key` uses it.
#[proc_macro_attribute]
pub fn cached_read(args: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Read, args.into(), item.into()).into()
}

/// Runs the body, and then stores the row that it returned; or invalidates, if the row has no version.
///
/// `#[cache_update(REGION, key = .., ..)]`. If the body returns `None` the key is invalidated. If it
/// fails, panics or is dropped, the key is invalidated at once and again later.
///
/// | Option | |
/// |---|---|
/// | `key = ..` | Required. |
/// | `value = ..` | What to store, if not the returned value. |
/// | `version = ..` | A signed integer, in place of the region's. |
/// | `ttl = ..` | A `Duration`, in place of the region's. |
/// | `when = ..` | If false, the key is invalidated. |
/// | `new_row` | The body only inserts. Without it, a failure clears the region if `key` uses `ret`. |
/// | `cache = ..` | A `Cache`, in place of the scope's or the installed one. |
///
/// All but `cache` may use `ret`, a reference to the value inside `Ok` and `Some`.
#[proc_macro_attribute]
pub fn cache_update(args: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Update, args.into(), item.into()).into()
}

/// Runs the body, and then invalidates a key; or with `version`, records that its row is gone.
///
/// `#[cache_evict(REGION, key = .., ..)]`. If the body fails, panics or is dropped, the key is
/// invalidated at once and again later.
///
/// | Option | |
/// |---|---|
/// | `key = ..` | Required. |
/// | `version = ..` | The deleted row's version. Reads then get `None` without a load, unless the body returned `None`, `false` or an unsigned 0. |
/// | `when = ..` | If false, the key is just invalidated. |
/// | `new_row` | The body only inserts. Without it, a failure clears the region if `key` uses `ret`. |
/// | `cache = ..` | A `Cache`, in place of the scope's or the installed one. |
///
/// All but `cache` may use `ret`, a reference to the value inside `Ok` and `Some`.
#[proc_macro_attribute]
pub fn cache_evict(args: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Evict, args.into(), item.into()).into()
}
