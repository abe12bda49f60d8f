//! A row's columns give the same key as the value that a caller reads with.

use mtc_runtime::{Cache, Region, feed};
use mtc_tests::Postgres;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{alone, site::caught_up};

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Plan {
    Free,
    PaidYearly,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Owner(Uuid);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
struct Email(String);

impl From<String> for Email {
    fn from(typed: String) -> Self {
        Self(typed.to_lowercase())
    }
}

/// Each key is cached, kept through a change of another row, and dropped by a change of its own.
macro_rules! check {
    ($($region:ident: $type:ty = $key:expr, $columns:expr;)*) => {{
        $(static $region: Region<$type, u8> = Region::new(stringify!($region));)*
        let (_alone, postgres) = (alone().await, Postgres::start_logical());
        postgres.psql(SCHEMA);
        let feed = feed::Postgres::new(postgres.url())$(.key("things", $columns, &$region))*;
        let cache = Cache::builder("test").follow(feed).build().await.unwrap();
        for (sql, loaded, expected) in [("", 1, 1), (OTHER_ROW, 2, 1), (OWN_ROW, 3, 3)] {
            postgres.psql(sql);
            caught_up(&cache).await;
            $(
                let read = $region.get_or_load($key, || async { loaded });
                assert_eq!(cache.scope(read).await, expected, stringify!($region));
            )*
        }
    }};
}

const SCHEMA: &str = "
    CREATE TYPE plan AS ENUM ('free', 'paid_yearly');
    CREATE EXTENSION citext;
    CREATE DOMAIN label AS text;
    CREATE TABLE things (small SMALLINT, big BIGINT, name label, code CHAR(4), id UUID, flag BOOL, day DATE, plan plan, parent INT, email CITEXT);
    ALTER TABLE things REPLICA IDENTITY FULL;
    CREATE PUBLICATION mtc FOR ALL TABLES;
    ALTER DATABASE postgres SET DateStyle = 'German'";
const OWN_ROW: &str = "INSERT INTO things VALUES
    (-7, 9000000000, ' Zoë''s ', 'ab', '00000000-0000-0000-0000-0000000000ab', true, '2024-02-29', 'paid_yearly', NULL, 'Ada@Example.com')";
const OTHER_ROW: &str = "INSERT INTO things VALUES
    (7, 9, 'Zoë''s', 'abc', '00000000-0000-0000-0000-0000000000ac', false, '2024-02-28', 'free', 1, 'bo@example.com')";

#[tokio::test(flavor = "multi_thread")]
async fn integers_text_uuids_booleans_dates_enums_newtypes_and_tuples() {
    let id = Uuid::from_u128(0xab);
    check! {
        SMALL: i16 = -7, ["small"];
        BIG: u64 = 9_000_000_000, ["big"];
        NAME: String = " Zoë's ".to_owned(), ["name"];
        CODE: String = "ab".to_owned(), ["code"];
        ID: Uuid = id, ["id"];
        ID_AS_TEXT: String = id.to_string(), ["id"];
        OWNER: Owner = Owner(id), ["id"];
        FLAG: bool = true, ["flag"];
        CHRONO: chrono::NaiveDate = chrono::NaiveDate::from_ymd_opt(2024, 2, 29).unwrap(), ["day"];
        JIFF: jiff::civil::Date = jiff::civil::date(2024, 2, 29), ["day"];
        TIME: time::Date = time::Date::from_ordinal_date(2024, 60).unwrap(), ["day"];
        PLAN: Plan = Plan::PaidYearly, ["plan"];
        PARENT: Option<i32> = None::<i32>, ["parent"];
        EMAIL: Email = Email("ada@example.com".into()), ["email"];
        TUPLE: (Owner, Plan, i64) = (Owner(id), Plan::PaidYearly, -7), ["id", "plan", "small"];
    }
}
