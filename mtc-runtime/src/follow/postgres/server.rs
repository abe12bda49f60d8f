//! What a feed needs of the server and of its role.

use super::connection::Connection;
use crate::follow::source::SourceError;

const SETTINGS: &str = "
    SELECT pg_is_in_recovery(), current_setting('wal_level'),
        current_setting('max_replication_slots'), current_setting('max_wal_senders'),
        current_setting('synchronous_standby_names'), quote_ident(current_user),
        (SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user),
        (SELECT pg_has_role(oid, 'MEMBER') FROM pg_roles WHERE rolname = 'rds_replication')";

pub(super) async fn problems(connection: &mut Connection) -> Result<Vec<String>, SourceError> {
    let mut problems = Vec::new();
    for [is_standby, level, slots, senders, standbys, role, replicates, on_rds] in
        connection.query(SETTINGS).await?
    {
        if is_standby == "t" {
            problems.push("the server is a standby; use the primary's address".to_owned());
        }
        for (is_wrong, name, value) in [
            (level != "logical", "wal_level", "logical"),
            (slots == "0", "max_replication_slots", "10"),
            (senders == "0", "max_wal_senders", "10"),
        ] {
            let fix = || {
                format!(
                    "`{name}` is too low; run this, and restart the server: ALTER SYSTEM SET {name} = {value};"
                )
            };
            problems.extend(is_wrong.then(fix));
        }
        // The server would count the feed's acknowledgements as a standby's.
        if standbys
            .split(|c: char| !(c.is_alphanumeric() || "_*".contains(c)))
            .any(|name| name == "*" || name == "mtc")
        {
            problems.push("`synchronous_standby_names` would take the feed for a standby; list the standbys by name".to_owned());
        }
        if replicates != "t" && on_rds != "t" {
            let fix = if on_rds.is_empty() {
                format!("ALTER ROLE {role} REPLICATION;")
            } else {
                format!("GRANT rds_replication TO {role};")
            };
            problems.push(format!("the role may not replicate; run: {fix}"));
        }
    }
    Ok(problems)
}
