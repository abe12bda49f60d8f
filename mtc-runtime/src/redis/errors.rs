//! Tells an outage from a server that can never work as it is set up.

use redis::{Client, ErrorKind, RedisError};

use crate::store::L2Error;

pub(super) fn classify(error: &RedisError) -> L2Error {
    // Each command of a pipeline has an error of its own, and the first is the cause.
    let first = error
        .clone()
        .into_server_errors()
        .and_then(|errors| Some(errors.first()?.1.clone().into()));
    let error = first.as_ref().unwrap_or(error);
    let mut text = format!("Redis: {error}");
    // An unknown command comes back with its arguments, which may be a password or a value.
    text.truncate(text.find(", with args").unwrap_or(text.len()));
    let lower = text.to_lowercase();
    let says = |words: &[&str]| words.iter().any(|words| lower.contains(words));
    let refused = |fix: &str| L2Error::Refused(format!("{text}; {fix}"));
    match error.code() {
        Some("OOM") => L2Error::Full(text),
        Some("NOAUTH") => L2Error::Refused("Redis: a password is required, and none is set".into()),
        // Inside a script, a missing right has no error code of its own.
        code if code == Some("NOPERM") || says(&["user executing the script", "acl failure"]) => {
            refused("give the user that right")
        }
        _ if error.kind() == ErrorKind::RESP3NotSupported || says(&["noproto"]) => {
            L2Error::Refused(
                "Redis: the server refuses `HELLO 3`; use Redis 6.0 or later, with RESP3 turned on"
                    .into(),
            )
        }
        _ if says(&["unknown command", "unsupported command", "command is not available"]) => {
            refused(
                "mtc needs Redis 6.0 or later with Lua scripts and pub/sub, so turn that command on",
            )
        }
        _ if matches!(
            error.kind(),
            ErrorKind::AuthenticationFailed | ErrorKind::InvalidClientConfig
        ) || says(&[
            "wrongpass",
            "db index",
            "invalid peer certificate",
            "received fatal alert",
        ]) =>
        {
            L2Error::Refused(text)
        }
        _ => L2Error::Unavailable(text),
    }
}

/// [`classify`], for connecting. A password may really have quotes or spaces, so those are only pointed out.
pub(super) fn classify_login(error: &RedisError, client: &Client) -> L2Error {
    let password = client.get_connection_info().redis_settings().password().unwrap_or_default();
    let is_wrapped = password.trim().trim_matches(['"', '\'']) != password;
    match classify(error) {
        L2Error::Refused(text) if is_wrapped && text.contains("password") => {
            L2Error::Refused(format!("{text} The password has quotes or spaces around it."))
        }
        other => other,
    }
}
