//! From a Redis URL, as people type it, to a client. No error repeats any part of the URL.

use redis::{Client, IntoConnectionInfo, ProtocolVersion, io::tcp::TcpSettings};

const FORM: &str = "expected redis://[[user]:password@]host[:port][/database], with any \
                    # / ? @ or % in the password percent-encoded, or given to `redis_password`";

/// What the builder can say of a server besides its URL.
#[derive(Default)]
pub(crate) struct Access {
    pub username: Option<String>,
    pub password: Option<String>,
    pub ca: Option<Vec<u8>>,
    /// The chain, and its key.
    pub certificate: Option<(Vec<u8>, Vec<u8>)>,
}

pub(super) fn client(url: &str, access: &Access) -> Result<Client, String> {
    let url = url.trim().trim_matches(['"', '\'']);
    if url.is_empty() {
        return Err(format!("the URL is empty; {FORM}"));
    }
    let has_scheme = url.contains("://") || url.starts_with("unix:");
    let url = if has_scheme { url.to_owned() } else { format!("redis://{url}") };
    let url = redis::parse_redis_url(&url).ok_or(format!("the URL is malformed; {FORM}"))?;
    let encrypted = matches!(url.scheme(), "rediss" | "valkeys");
    if encrypted && !cfg!(feature = "tls") {
        return Err("TLS (rediss://) needs mtc-runtime's `tls` feature".into());
    }
    if !encrypted && (access.ca.is_some() || access.certificate.is_some()) {
        return Err("certificates are given, so the URL has to start with rediss://".into());
    }
    // Such a URL parses, but with the user as its host and the password's start as its port.
    if url.fragment().is_some() || url.query().is_some_and(|query| query.contains('@')) {
        return Err(format!("the URL has a stray # or ?; {FORM}"));
    }
    let unusable = |error: redis::RedisError| {
        let cause = error.to_string();
        format!("{}; {FORM}", cause.split(" - ").next().unwrap_or_default())
    };
    let info = url.into_connection_info().map_err(unusable)?;
    // RESP3 lets a subscription hand over messages without a queue.
    let mut settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
    if let Some(username) = &access.username {
        settings = settings.set_username(username);
    }
    if let Some(password) = &access.password {
        settings = settings.set_password(password);
    }
    if settings.db() < 0 {
        return Err("the database number is negative".into());
    }
    let tcp = TcpSettings::default().set_nodelay(true);
    let info = info.set_redis_settings(settings).set_tcp_settings(tcp);
    #[cfg(feature = "tls")]
    if encrypted {
        return super::tls::client(info, access);
    }
    Client::open(info).map_err(unusable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(url: &str) -> (String, i64, Option<String>) {
        let client = client(url, &Access::default()).unwrap();
        let info = client.get_connection_info();
        let settings = info.redis_settings();
        (info.addr().to_string(), settings.db(), settings.password().map(str::to_owned))
    }

    #[test]
    fn urls_are_read_as_people_type_them() {
        for url in [
            "redis://cache:6379",
            "redis://cache",
            "redis://cache/",
            "REDIS://cache:6379/0",
            "valkey://cache",
            "cache:6379",
            "cache",
            " redis://cache:6379\r\n",
            "\"redis://cache:6379\"",
            "'cache:6379'\n",
        ] {
            assert_eq!(read(url), ("cache:6379".into(), 0, None), "{url:?}");
        }
        assert_eq!(read(":p%23w@cache:1/2"), ("cache:1".into(), 2, Some("p#w".into())));
        assert_eq!(read("redis://u:p@w@cache:1"), ("cache:1".into(), 0, Some("p@w".into())));
    }

    #[test]
    fn a_bad_url_is_refused_with_its_cause_and_without_its_password() {
        for (url, cause) in [
            ("  ", "empty"),
            ("http://:hunter2@cache", "malformed"),
            ("redis://:hunter2@cache:port", "malformed"),
            ("redis://:hunter2@cache:99999", "malformed"),
            ("redis://:hunter2#1@cache", "malformed"),
            ("redis://user:12#hunter2@cache", "stray"),
            ("redis://user:12?hunter2@cache", "stray"),
            ("redis://user:12/hunter2@cache", "database number"),
            ("redis://:hunter2@cache/-1", "negative"),
            ("redis://cache?protocol=hunter2", "protocol"),
            ("redis://", "hostname"),
        ] {
            let problem = client(url, &Access::default()).unwrap_err();
            assert!(problem.contains(cause) && !problem.contains("hunter2"), "{url}: {problem}");
        }
    }
}
