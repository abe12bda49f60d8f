//! Turns the triggers' payloads into invalidations.

use futures_util::future::join_all;
use std::collections::HashSet;

use crate::products::NAMES;

/// Where `schema.sql` announces changes.
pub const CHANNEL: &str = "products_changed";

/// Beyond this many keys at once, one clear does the work, so a backlog costs no more than a burst.
const MOST_KEYS: usize = 1000;

pub async fn invalidate(payloads: impl Iterator<Item = &str>) {
    let ids = payloads.flat_map(|payload| payload.split(',')).map(str::parse);
    match ids.collect::<Result<HashSet<i64>, _>>() {
        Ok(ids) if ids.len() <= MOST_KEYS => {
            join_all(ids.into_iter().map(|id| NAMES.invalidate(id))).await;
        }
        // `all`, like any other payload that is not a list of ids, may stand for any row.
        _ => NAMES.clear().await,
    }
}
