//! The user's URL or list of `key=value` pairs, as the client takes it.

use url::Url;

use crate::follow::{Rule, source::SourceError};

/// They end the threads of calls that have been given up. The user's own options come later, and win.
const TIMEOUTS: [&str; 3] = ["connect_timeout=5", "keepalives_idle=10", "tcp_user_timeout=30000"];

pub(super) fn for_queries(address: &str, rules: &[Rule]) -> Result<String, SourceError> {
    with_mode(address, rules, "false")
}

pub(super) fn for_replication(address: &str, rules: &[Rule]) -> Result<String, SourceError> {
    with_mode(address, rules, "database")
}

/// No error quotes the address, which may hold a password.
fn with_mode(address: &str, rules: &[Rule], mode: &str) -> Result<String, SourceError> {
    let refused = |text: &str| Err(SourceError::Refused(text.to_owned()));
    let address = address.trim();
    let unquoted =
        ['"', '\''].iter().find_map(|quote| address.strip_prefix(*quote)?.strip_suffix(*quote));
    let address = unquoted.unwrap_or(address);
    if ["host=/", "host='/", "host=%2f", "@%2f", "//%2f"]
        .iter()
        .any(|socket| address.to_lowercase().contains(socket))
    {
        return refused("the feed cannot use a Unix socket; give it a host and a port");
    }
    if address.contains("search_path") && rules.iter().any(|rule| !rule.table.contains('.')) {
        return refused(
            "the feed cannot use the address's `search_path`; write each table as `schema.table`",
        );
    }
    match Url::parse(address) {
        Ok(mut url)
            if matches!(url.scheme(), "postgres" | "postgresql")
                && url.fragment().is_none()
                && !url.path().contains('@') =>
        {
            let (timeouts, own) = (TIMEOUTS.join("&"), url.query().unwrap_or_default());
            url.set_query(Some(&format!("{timeouts}&{own}&replication={mode}")));
            Ok(url.into())
        }
        _ if address.split_once('=').is_some_and(|(key, _)| {
            key.trim().chars().all(|c| c.is_ascii_lowercase() || c == '_')
        }) =>
        {
            Ok(format!("{} {address} replication={mode}", TIMEOUTS.join(" ")))
        }
        _ => refused(
            "the address is not of the form `postgres://user:password@host:port/database`; in a \
             password, write `/`, `?`, `#` and `%` as `%2F`, `%3F`, `%23` and `%25`",
        ),
    }
}

#[test]
fn addresses_work_as_people_type_them_and_no_error_quotes_one() {
    for (typed, expected) in [
        (" postgres://u:p@ss@h/db\r\n", "postgres://u:p%40ss@h/db?&replication=false"),
        (
            "'postgresql://u@[::1]:5/db?sslmode=require'",
            "postgresql://u@[::1]:5/db?sslmode=require&replication=false",
        ),
        ("host=h password='a b'", "host=h password='a b' replication=false"),
    ] {
        let address = for_queries(typed, &[]).unwrap();
        let timeouts = ["&", " "].map(|between| TIMEOUTS.join(between) + between);
        assert_eq!(address.replace(&timeouts[0], "").replace(&timeouts[1], ""), expected);
    }
    for typed in [
        "",
        "mysql://u:hunter@h/db?a=b",
        "postgres://u:hun/ter@h/db",
        "postgres://u:1/hunter@h",
        "postgres://u:1#hunter@h",
        "postgres:///db?host=/tmp",
    ] {
        assert!(!for_queries(typed, &[]).unwrap_err().to_string().contains("ter@"), "{typed}");
    }
}
