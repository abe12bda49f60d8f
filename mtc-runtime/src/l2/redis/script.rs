//! Commands as calls of `transition.lua`, and its replies.

use redis::{
    Cmd, ErrorKind, InfoDict, Pipeline, RedisError, RedisResult, Script, Value,
    aio::MultiplexedConnection,
};
use std::sync::LazyLock;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    l2::{Command, Reply},
    protocol::{Answer, Change, Op, Record, Token},
};

const SOURCE: &str = include_str!("transition.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

#[derive(Clone)]
pub(super) struct Connection {
    link: MultiplexedConnection,
    /// Stands for the server's process, which a connection cannot outlive.
    server: Token,
}

impl Connection {
    pub async fn identify(mut link: MultiplexedConnection) -> RedisResult<Self> {
        let info: InfoDict = redis::cmd("INFO").arg("server").query_async(&mut link).await?;
        let mode: Option<String> = info.get("redis_mode").or_else(|| info.get("server_mode"));
        if mode.is_some_and(|mode| mode != "standalone") {
            return Err(
                (ErrorKind::InvalidClientConfig, "Cluster and Sentinel are not supported").into()
            );
        }
        let run: String = info.get("run_id").ok_or((ErrorKind::Client, "INFO gives no run_id"))?;
        Ok(Self { link, server: Token(xxh3_64(run.as_bytes())) })
    }
}

pub(super) async fn run(
    connection: &mut Connection,
    commands: &[Command],
) -> RedisResult<Vec<Reply>> {
    let mut values = send(connection, commands, false).await?;
    let unknown = |value: &Value| matches!(value, Value::ServerError(e) if e.code() == "NOSCRIPT");
    // Only what Redis did not run is sent again: a second run could undo another node's write.
    // If a later command ran, because someone loaded the script meanwhile, the order is lost too.
    if let Some(first) = values.iter().position(unknown)
        && values[first..].iter().all(unknown)
    {
        values.truncate(first);
        values.extend(send(connection, commands.get(first..).unwrap_or_default(), true).await?);
    }
    values.into_iter().map(reply).collect()
}

/// `EVAL` leaves the script with the server, so the first command's is enough for the rest.
async fn send(
    connection: &mut Connection,
    commands: &[Command],
    with_source: bool,
) -> RedisResult<Vec<Value>> {
    let mut pipeline = Pipeline::new();
    for (index, command) in commands.iter().enumerate() {
        let (name, script) = if with_source && index == 0 {
            ("EVAL", SOURCE)
        } else {
            ("EVALSHA", SCRIPT.get_hash())
        };
        let mut call = redis::cmd(name);
        call.arg(script).arg(1).arg(command.key());
        arguments(&mut call, command);
        call.arg(&token(connection.server));
        pipeline.add_command(call);
    }
    if pipeline.is_empty() {
        return Ok(Vec::new());
    }
    connection.link.send_packed_commands(&pipeline, 0, pipeline.len()).await
}

fn arguments(call: &mut Cmd, command: &Command) {
    let (channel, message) = command.message().unwrap_or_default();
    let mut named = |name: &str| {
        call.arg(name).arg(channel).arg(message);
    };
    match &command.op {
        Op::Read { lease, lease_for, generation, unusable } => {
            named("read");
            call.arg(&token(*lease)).arg(lease_for).arg(&token(*generation)).arg(&token(*unusable));
        }
        Op::Renew { lease, lease_for } => {
            named("renew");
            call.arg(&token(*lease)).arg(lease_for);
        }
        Op::Fill { lease, found, answer: loaded, settle } => {
            named("fill");
            answer(call.arg(&token(*lease)).arg(found).arg(settle), loaded);
        }
        Op::Write { change, fence_for, settle } => {
            named(match change {
                Change::Put(_) => "put",
                Change::Delete(_) => "delete",
                Change::Invalidate { .. } => "invalidate",
            });
            call.arg(fence_for).arg(settle);
            match change {
                Change::Put(new) | Change::Delete(new) => answer(call, new),
                Change::Invalidate { floor } => version(call, *floor),
            }
        }
        Op::Generation { fresh, keep_for } => {
            named("generation");
            call.arg(&token(*fresh)).arg(keep_for);
        }
        Op::Rotate { fresh, keep_for, settle } => {
            named("rotate");
            call.arg(&token(*fresh)).arg(keep_for).arg(settle);
        }
        Op::Ping => named("ping"),
    }
}

fn token(token: Token) -> [u8; 8] {
    token.0.to_be_bytes()
}

fn version(call: &mut Cmd, version: Option<i64>) {
    match version {
        Some(version) => call.arg(&version.to_be_bytes()),
        None => call.arg(""),
    };
}

fn answer(call: &mut Cmd, answer: &Answer) {
    version(call, answer.version);
    call.arg(answer.ttl).arg(&token(answer.serial)).arg(&token(answer.generation));
    call.arg(&*answer.body);
}

/// The client's own conversion errors would quote the reply, and with it a cached value.
fn reply(value: Value) -> RedisResult<Reply> {
    let unexpected = || RedisError::from((ErrorKind::UnexpectedReturnType, "unexpected reply"));
    let Value::Array(parts) = value.extract_error()? else { return Err(unexpected()) };
    let Ok([Value::Int(granted), Value::Int(now), Value::BulkString(record)]) =
        <[Value; 3]>::try_from(parts)
    else {
        return Err(unexpected());
    };
    let record =
        if record.is_empty() { Some(Record::default()) } else { Record::decode(record.into()) };
    let (now, record) = u64::try_from(now).ok().zip(record).ok_or_else(unexpected)?;
    Ok(Reply { granted: granted == 1, now, record })
}
