//! The cached read.

use mtc_runtime::{Region, cached_read};
use sqlx::{PgPool, query_scalar};

pub(crate) static NAMES: Region<i64, String> = Region::new("product name");

/// The name of a product, if there is one with this id.
///
/// # Errors
///
/// If the database gives one.
#[cached_read(NAMES, key = id, skip(db))]
pub async fn name(db: &PgPool, id: i64) -> sqlx::Result<Option<String>> {
    let select = query_scalar("SELECT name FROM mtc_triggers.products WHERE id = $1");
    select.bind(id).fetch_optional(db).await
}
