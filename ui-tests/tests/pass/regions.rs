//! Any expression that leads to a `&'static Region` names one.

use mtc_runtime::{Region, cached_read};
use mtc_ui_tests::assert_loads_and_hits;
use std::{sync::LazyLock, time::Duration};

static LAZY: LazyLock<Region<i64, i64>> =
    LazyLock::new(|| Region::new("lazy").ttl(Duration::from_secs("60".parse().unwrap())));

struct Repo<V: 'static> {
    region: &'static Region<i64, V>,
}

impl<V: From<i64> + Clone + Send + Sync> Repo<V> {
    #[cached_read(self.region, key = id)]
    async fn field(&self, id: i64) -> V {
        id.into()
    }
}

fn region() -> &'static Region<i64, i64> {
    &LAZY
}

#[cached_read(LAZY, key = id)]
fn lazy(id: i64) -> i64 {
    id
}

#[cached_read(&LAZY, key = id,)]
fn borrowed(id: i64) -> i64 {
    id
}

#[cached_read(region(), key = id)]
fn call(id: i64) -> i64 {
    id
}

fn main() {
    assert_loads_and_hits((1, 3), async {
        assert_eq!(
            [lazy(7), borrowed(7), call(7), Repo { region: region() }.field(7).await],
            [7; 4]
        );
    });
}
