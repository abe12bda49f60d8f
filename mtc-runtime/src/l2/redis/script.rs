//! Commands as calls of `transition.lua`, and its replies.

use redis::{Cmd, ErrorKind, FromRedisValue, Pipeline, RedisError, RedisResult, Script, Value};
use std::sync::LazyLock;

use super::connection::{self, Connection};
use crate::{
    l2::{Command, Reply, topology::Notice},
    protocol::{Answer, Change, Op, Record, Token},
};

const SOURCE: &str = include_str!("transition.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

pub(super) async fn run(
    connection: &mut Connection,
    commands: &[Command],
) -> RedisResult<Vec<Reply>> {
    if let [heartbeat @ Command { op: Op::Ping { inherits }, .. }] = commands {
        connection.inherit(inherits);
        return Ok(vec![ping(connection, heartbeat).await?]);
    }
    run_scripts(connection, commands, Pipeline::new()).await?.into_iter().map(reply).collect()
}

/// The message goes out by itself, so that it also comes back from a server that has been demoted.
async fn ping(connection: &mut Connection, heartbeat: &Command) -> RedisResult<Reply> {
    let (channel, message) = message(connection, heartbeat);
    let mut before = Pipeline::new();
    before.cmd("PUBLISH").arg(channel).arg(message).add_command(connection::info());
    let values = run_scripts(connection, std::slice::from_ref(heartbeat), before).await?;
    let [published, info, note] = values.try_into().map_err(|_| unexpected())?;
    published.extract_error()?;
    let mut standing =
        connection.standing(&FromRedisValue::from_redis_value(info.extract_error()?)?)?;
    // The note's slot may be on its way to another server.
    if notice(&note).is_none() {
        let Value::BulkString(terms) = note.extract_error()? else { return Err(unexpected()) };
        standing.inherited =
            terms.as_chunks().0.iter().map(|term| u64::from_be_bytes(*term)).collect();
        connection.inherit(&standing.inherited);
    }
    Ok(Reply::notice(Notice::Primary(standing)))
}

/// Gives a value for each command in `before`, and then for each of `commands`.
async fn run_scripts(
    connection: &mut Connection,
    commands: &[Command],
    before: Pipeline,
) -> RedisResult<Vec<Value>> {
    let skipped = before.len();
    let mut values = send(connection, commands, before).await?;
    let unknown = |value: &Value| matches!(value, Value::ServerError(e) if e.code() == "NOSCRIPT");
    // Only what Redis did not run is sent again: a second run could undo another node's write.
    // If a later command ran, because someone loaded the script meanwhile, the order is lost too.
    if let Some(first) = values.iter().position(unknown)
        && values[first..].iter().all(|value| unknown(value) || notice(value).is_some())
    {
        values.truncate(first);
        let mut load = Pipeline::new();
        load.cmd("EVAL").arg(SOURCE).arg(0);
        let again = commands.get(first.saturating_sub(skipped)..).unwrap_or_default();
        let mut later = send(connection, again, load).await?.into_iter();
        later.next().map(Value::extract_error).transpose()?;
        values.extend(later);
    }
    Ok(values)
}

async fn send(
    connection: &mut Connection,
    commands: &[Command],
    mut pipeline: Pipeline,
) -> RedisResult<Vec<Value>> {
    let (stamps, mut wanted) = (connection.stamps(), vec![true; pipeline.len()]);
    for command in commands {
        if command.asking {
            pipeline.cmd("ASKING");
            wanted.push(false);
        }
        let mut call = redis::cmd("EVALSHA");
        call.arg(SCRIPT.get_hash()).arg(1).arg(command.key());
        arguments(&mut call, &command.op, message(connection, command));
        call.arg(&stamps);
        pipeline.add_command(call);
        wanted.push(true);
    }
    if pipeline.is_empty() {
        return Ok(Vec::new());
    }
    let mut values = connection.link.send_packed_commands(&pipeline, 0, pipeline.len()).await?;
    let mut wanted = wanted.into_iter();
    values.retain(|_| wanted.next() == Some(true));
    Ok(values)
}

fn message<'a>(connection: &Connection, command: &'a Command) -> (&'a str, Vec<u8>) {
    let Some((channel, message)) = command.message() else { return Default::default() };
    let publisher = connection.run.to_be_bytes();
    (channel, [message, if connection.clustered { &publisher } else { &[] }].concat())
}

fn arguments(call: &mut Cmd, op: &Op, (channel, message): (&str, Vec<u8>)) {
    let mut named = |name: &str| {
        call.arg(name).arg(channel).arg(&message);
    };
    match op {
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
        Op::Ping { .. } => named("ping"),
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

fn notice(value: &Value) -> Option<Notice> {
    let Value::ServerError(error) = value else { return None };
    let address = || Some(error.details()?.split_once(' ')?.1.to_owned());
    match error.code() {
        "MOVED" => address().map(Notice::Moved),
        "ASK" => address().map(Notice::Migrating),
        _ => None,
    }
}

/// The client's own conversion errors would quote the reply, and with it a cached value.
fn unexpected() -> RedisError {
    (ErrorKind::UnexpectedReturnType, "unexpected reply").into()
}

fn reply(value: Value) -> RedisResult<Reply> {
    if let Some(notice) = notice(&value) {
        return Ok(Reply::notice(notice));
    }
    let Value::Array(parts) = value.extract_error()? else { return Err(unexpected()) };
    let Ok([Value::Int(granted), Value::Int(now), Value::BulkString(record)]) =
        <[Value; 3]>::try_from(parts)
    else {
        return Err(unexpected());
    };
    let record =
        if record.is_empty() { Some(Record::default()) } else { Record::decode(record.into()) };
    let (now, record) = u64::try_from(now).ok().zip(record).ok_or_else(unexpected)?;
    Ok(Reply::new(granted == 1, now, record))
}
