//! A connection to one server, and what that server is.

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, InfoDict, RedisResult,
    aio::MultiplexedConnection,
};
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64;

use crate::l2::topology::{Position, Standing};

/// A generation that is not used through this many planned failovers is void.
const MOST_INHERITED: usize = 8;

#[derive(Clone)]
pub(super) struct Connection {
    pub link: MultiplexedConnection,
    /// Stands for the server's process, which a connection cannot outlive.
    pub run: u64,
    /// The server's term when it was connected to. A heartbeat fails once that is over.
    pub term: u64,
    pub clustered: bool,
    /// The earlier terms whose generations it honours, latest first.
    inherited: Arc<Mutex<Vec<u64>>>,
}

/// The cache keeps the time and decides when to reconnect, so the client does neither.
pub(super) async fn open(
    client: &Client,
    config: AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    let config = config.set_connection_timeout(None).set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

pub(super) fn info() -> Cmd {
    redis::cmd("INFO").arg("server").arg("replication").take()
}

impl Connection {
    pub async fn identify(mut link: MultiplexedConnection, clustered: bool) -> RedisResult<Self> {
        let info: InfoDict = info().query_async(&mut link).await?;
        let mode: Option<String> = info.get("redis_mode").or_else(|| info.get("server_mode"));
        let mistake = match mode.as_deref() {
            Some("cluster") if !clustered => {
                "this server is part of a Cluster: use `redis_cluster`"
            }
            Some("sentinel") => "this server is a Sentinel: use `redis_sentinel`",
            _ => {
                let (run, term) = (hash(&info, &["run_id"])?, term(&info)?);
                return Ok(Self { link, run, term, clustered, inherited: Arc::default() });
            }
        };
        Err((ErrorKind::InvalidClientConfig, mistake).into())
    }

    /// The stamps that it honours, as the script takes them: its own first.
    pub fn stamps(&self) -> Vec<u8> {
        let inherited = self.inherited.lock();
        std::iter::once(&self.term).chain(&*inherited).flat_map(|term| term.to_be_bytes()).collect()
    }

    pub fn inherit(&self, terms: &[u64]) {
        let mut inherited = self.inherited.lock();
        if inherited.is_empty() {
            inherited.extend(terms.iter().take(MOST_INHERITED));
        }
    }

    pub fn standing(&self, info: &InfoDict) -> RedisResult<Standing> {
        if info.get::<String>("role").is_some_and(|role| role != "master") {
            return Err((ErrorKind::Client, "the server is a replica").into());
        }
        if term(info)? != self.term {
            return Err(
                (ErrorKind::Client, "the server has begun another term as a primary").into()
            );
        }
        let position = |stream, offset: Option<u64>| {
            Some(Position { stream: hash(info, &[stream]).ok()?, offset: offset? })
        };
        // Redis gives the first offset that the old stream does not have, or -1.
        let forked_at = info.get::<u64>("second_repl_offset").and_then(|next| next.checked_sub(1));
        Ok(Standing {
            term: self.term,
            inherited: self.inherited.lock().clone(),
            position: position("master_replid", info.get("master_repl_offset"))
                .unwrap_or(Position { stream: self.term, offset: u64::MAX }),
            promoted_at: position("master_replid2", forked_at),
        })
    }
}

/// A restart changes the run's id, even where the stream goes on from a snapshot. A promotion changes
/// the stream's, even where the process goes on.
fn term(info: &InfoDict) -> RedisResult<u64> {
    hash(info, &["run_id", "master_replid"])
}

/// Of those of the fields that are there, of which the first has to be.
fn hash(info: &InfoDict, fields: &[&str]) -> RedisResult<u64> {
    if !fields.first().is_some_and(|field| info.contains_key(field)) {
        return Err((ErrorKind::Client, "INFO does not say which server this is").into());
    }
    let text: String = fields.iter().filter_map(|field| info.get::<String>(field)).collect();
    Ok(xxh3_64(text.as_bytes()))
}
