//! What start-up says of a database that does not fit, and the addresses that it takes.

use mtc_runtime::{BuildError, Cache, Region, feed};
use mtc_tests::{PgBouncer, Postgres};

use crate::{alone, apply_fixes, refusal, site::caught_up};

static BY_ID: Region<i64, String> = Region::new("by id");
static BY_NAME: Region<String, String> = Region::new("by name");

const USERS: &str = "CREATE EXTENSION citext; CREATE TABLE users (id BIGINT PRIMARY KEY, name TEXT, notes JSONB, email CITEXT); CREATE PUBLICATION mtc FOR TABLE users";

async fn start(feed: feed::Postgres) -> Result<Cache, BuildError> {
    Cache::builder("test").follow(feed).build().await
}

fn users(url: &str) -> feed::Postgres {
    feed::Postgres::new(url).key("users", ["id"], &BY_ID)
}

async fn assert_follows(feed: feed::Postgres) {
    let cache = start(feed).await.unwrap();
    caught_up(&cache).await;
    cache.shutdown().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_of_a_refusal_is_all_that_it_takes_also_with_odd_names() {
    let (_alone, postgres) = (alone().await, Postgres::start_logical());
    postgres.psql(
        r#"CREATE ROLE "The Cache" LOGIN; CREATE SCHEMA "a.b";
        CREATE TABLE "a.b"."It's; {publication}" (id INT PRIMARY KEY, "Na""me\" TEXT);
        CREATE UNLOGGED TABLE "Order" (id INT)"#,
    );
    let url = postgres.url().replace("test@", "The%20Cache@");
    let odd = || {
        feed::Postgres::new(&url).publication("Bob's, too").key(
            "a.b.It's; {publication}",
            ["Na\"me\\"],
            &BY_NAME,
        )
    };
    let both = || odd().key("Order", ["id"], &BY_ID);

    let first = refusal(start(odd()).await);
    assert!(first.contains(r#"ALTER ROLE "The Cache" REPLICATION;"#), "{first}");
    assert!(
        first.contains("REPLICA IDENTITY FULL;") && first.contains("CREATE PUBLICATION"),
        "{first}"
    );
    apply_fixes(&postgres, &first);
    assert_follows(odd()).await;

    postgres.psql(r#"ALTER PUBLICATION "Bob's, too" SET (publish = 'insert')"#);
    apply_fixes(&postgres, &refusal(start(both()).await));
    assert_follows(both()).await;

    postgres.psql(r#"ALTER PUBLICATION "Bob's, too" SET TABLE "Order" WHERE (id > 5)"#);
    apply_fixes(&postgres, &refusal(start(both()).await));
    assert_follows(both()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_that_does_not_fit_is_refused_with_its_cause() {
    let (_alone, postgres) = (alone().await, Postgres::start_logical());
    postgres.psql(&format!(
        "{USERS}; CREATE VIEW names AS SELECT * FROM users; ALTER TABLE users REPLICA IDENTITY FULL"
    ));
    let new = || feed::Postgres::new(postgres.url());
    for (feed, cause) in [
        (new(), "has no tables"),
        (new().key("Users", ["id"], &BY_ID), "there is no table `Users`"),
        (new().key("names", ["id"], &BY_ID), "public.names is not a table"),
        (new().key("users", ["ID"], &BY_ID), "has no column `ID`"),
        (new().key("users", ["name"], &BY_ID), "(name) of public.users does not parse as `i64`"),
        (new().key("users", ["id", "name"], &BY_ID), "does not parse as `i64`"),
        (new().key("users", ["notes"], &BY_NAME), "follow the table with `all`"),
        (new().key("users", ["email"], &BY_NAME), "`email` of public.users ignores case"),
        (new().key("users\0", ["id"], &BY_ID), "NUL character"),
        (users(&format!("{}x", postgres.url())), "does not exist"),
        (users(&format!("{}?channel_binding=require", postgres.url())), "option `channel_binding`"),
    ] {
        let refusal = refusal(start(feed).await);
        assert!(refusal.contains(cause), "{refusal}");
    }
    postgres.set("synchronous_standby_names", "*");
    assert!(refusal(start(users(&postgres.url())).await).contains("list the standbys by name"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_cannot_be_followed_is_refused_and_one_that_is_down_is_not() {
    let (_alone, postgres, bouncer) = (alone().await, Postgres::start(), PgBouncer::start());
    postgres.psql(USERS);
    let url = postgres.url();
    assert!(refusal(start(users(&url)).await).contains("ALTER SYSTEM SET wal_level = logical;"));
    let pooled = refusal(start(users(&bouncer.url())).await);
    assert!(pooled.contains("pooler"), "{pooled}");

    drop(postgres);
    let cache = start(users(&url)).await.unwrap();
    assert!(cache.health().feed.unwrap().behind);
    for name in ["first", "second"] {
        assert_eq!(cache.scope(BY_ID.get_or_load(1, || async { name.to_owned() })).await, name);
        tokio::time::sleep(crate::MAX_STALENESS).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_and_a_password_work_in_each_form_of_address() {
    let (_alone, postgres) = (alone().await, Postgres::start_logical());
    postgres.psql(&format!("{USERS}; CREATE ROLE cache LOGIN REPLICATION PASSWORD 'hunter@2/'"));
    let certified = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let own = certified();
    let root = postgres.write("server.crt", &own.cert.pem()).display().to_string();
    let other = postgres.write("other.crt", &certified().cert.pem()).display().to_string();
    postgres.write("server.key", &own.signing_key.serialize_pem());
    postgres.write(
        "pg_hba.conf",
        "hostssl all cache 127.0.0.1/32 scram-sha-256\nhost all test 127.0.0.1/32 trust\n",
    );
    postgres.set("ssl", "on");

    let (url, port) =
        (postgres.url().replace("test@", "cache:hunter%402%2F@"), postgres.psql("SHOW port"));
    for address in [
        url.clone(),
        format!(
            " {}?sslmode=require&application_name=shop\n",
            url.replace("postgres:", "postgresql:")
        ),
        format!("{url}?sslmode=verify-full&sslrootcert={root}"),
        format!(
            "host=127.0.0.1 port={port} user=cache password='hunter@2/' dbname=postgres sslmode=require"
        ),
    ] {
        assert_follows(users(&address)).await;
    }
    for address in
        [url.replace("%402", ""), format!("{url}?sslmode=verify-full&sslrootcert={other}")]
    {
        let shown = format!("{:?} {}", users(&address), refusal(start(users(&address)).await));
        assert!(!shown.contains("hunter"), "{shown}");
    }
}
