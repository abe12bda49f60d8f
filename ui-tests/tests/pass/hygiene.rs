//! The expansion neither takes the user's names nor needs the prelude's.

use mtc_runtime::{cache_update, cached_read};
use mtc_ui_tests::{USERS, User, assert_loads_and_hits};

#[cached_read(USERS, key = key + cache + region + options + step + outcome + next)]
async fn obvious(
    key: i64,
    cache: i64,
    region: i64,
    options: i64,
    step: i64,
    outcome: i64,
    next: i64,
) -> Option<User> {
    User::find(key + cache + region + options + step + outcome + next)
}

#[cached_read(USERS, key = __mtc_step + __mtc_region + __mtc_outcome)]
async fn exact(__mtc_step: i64, __mtc_region: i64, __mtc_outcome: i64) -> Option<User> {
    User::find(__mtc_step + __mtc_region + __mtc_outcome)
}

/// An argument named `ret` is just an argument.
#[cached_read(USERS, key = ret, skip(value), when = value)]
fn ret_as_argument(ret: i64, value: bool) -> Option<User> {
    User::find(ret)
}

macro_rules! repository {
    ($name:ident, $output:ty, $($options:tt)*) => {
        #[cache_update(USERS, when = id > 0, $($options)*)]
        async fn $name(id: i64) -> $output {
            User::find(id)
        }
    };
}

repository!(from_a_macro, Option<User>, key = ret.id);

#[no_implicit_prelude]
mod bare {
    use ::mtc_ui_tests::{USERS, User};

    #[::mtc_runtime::cached_read(USERS, key = id)]
    #[::mtc_runtime::cache_evict(USERS, key = ret.id + 1)]
    pub async fn find(id: i64) -> ::std::option::Option<User> {
        User::find(id)
    }
}

fn main() {
    assert_loads_and_hits((0, 4), async {
        let user = from_a_macro(7).await;
        assert_eq!(obvious(1, 1, 1, 1, 1, 1, 1).await, user);
        assert_eq!(exact(1, 2, 4).await, user);
        assert_eq!(ret_as_argument(7, true), user);
        assert_eq!(bare::find(7).await, user);
    });
}
