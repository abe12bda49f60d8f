//! Says which tables to follow, and what their changes invalidate.

use std::fmt;

use super::tag::tag_region;
use crate::{
    Key, Region, Tag,
    follow::{Feed, Rule, postgres::PostgresSource},
};

/// A feed of PostgreSQL's commits, by whichever writer. Give it to [`Builder::follow`](crate::Builder::follow).
///
/// The server needs `wal_level = logical`, a role that may replicate, and a publication of the tables. Start-up
/// fails with the SQL for whatever is missing. Names are taken as they are stored, without quotes, and a table's
/// may have its schema in front.
///
/// ```
/// use mtc_runtime::{Region, Tag, feed::Postgres};
///
/// static USERS: Region<i64, String> = Region::new("user");
/// static MEMBERS: Region<(String, i64), bool> = Region::new("member");
/// static MENUS: Region<(), Vec<String>> = Region::new("menu");
/// static AUTHOR: Tag<i64> = Tag::new("author");
///
/// let feed = Postgres::new("postgres://cache@localhost/shop")
///     .key("users", ["id"], &USERS)
///     .key("members", ["team", "user_id"], &MEMBERS)
///     .tag("blog.articles", ["author_id"], &AUTHOR)
///     .all("categories", &MENUS);
/// ```
#[must_use = "a feed does nothing until it is given to `Builder::follow`"]
pub struct Postgres {
    source: PostgresSource,
    rules: Vec<Rule>,
}

impl Postgres {
    /// Follows the primary at `url`, which may also be a list of `key=value` pairs. Not through a pooler.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            source: PostgresSource { address: url.into(), publication: "mtc".into() },
            rules: Vec::new(),
        }
    }

    /// The publication that has the tables. Default: `mtc`.
    pub fn publication(mut self, name: impl Into<String>) -> Self {
        self.source.publication = name.into();
        self
    }

    /// These columns of `table` are the region's key, one for each part. A change of a row invalidates its old
    /// and its new key.
    pub fn key<K: Key, V>(
        mut self,
        table: impl Into<String>,
        columns: impl IntoIterator<Item: Into<String>>,
        region: &'static Region<K, V>,
    ) -> Self {
        let columns = columns.into_iter().map(Into::into).collect();
        self.rules.push(Rule::by_columns(table.into(), columns, &region.spec, &region.keys));
        self
    }

    /// These columns of `table` are the key of a tag. A change of a row invalidates the tags for its old and its
    /// new values. Columns outside the primary key need `REPLICA IDENTITY FULL`.
    pub fn tag<K: Key>(
        self,
        table: impl Into<String>,
        columns: impl IntoIterator<Item: Into<String>>,
        kind: &'static Tag<K>,
    ) -> Self {
        self.key(table, columns, tag_region(kind))
    }

    /// Any change of `table` clears the region.
    pub fn all<K, V>(mut self, table: impl Into<String>, region: &'static Region<K, V>) -> Self {
        self.rules.push(Rule::clearing(table.into(), &region.spec));
        self
    }

    /// The order in which rules are given makes no other feed of them.
    pub(crate) fn into_parts(mut self) -> Feed {
        self.rules
            .sort_by_cached_key(|rule| (rule.table.clone(), rule.columns.clone(), rule.spec.name));
        (Box::new(self.source), self.rules)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables: Vec<_> = self.rules.iter().map(|rule| &rule.table).collect();
        let mut feed = f.debug_struct("Postgres");
        feed.field("publication", &self.source.publication)
            .field("tables", &tables)
            .finish_non_exhaustive()
    }
}
