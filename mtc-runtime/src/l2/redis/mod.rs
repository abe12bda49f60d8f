//! Standalone Redis as the L2 store.

mod address;
mod script;
#[cfg(feature = "tls")]
mod tls;

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ErrorKind, PushInfo, PushKind, RedisError, Value,
    aio::MultiplexedConnection,
};
use std::{convert::Infallible, fmt};
use tokio_util::sync::CancellationToken;

pub(crate) use self::address::Access;
use super::{Command, L2Error, L2Store, Listener, Reply, Subscription};
use crate::BuildError;

/// One cache's connections to a standalone Redis, version 7 or later.
///
/// [`Builder::redis`](crate::Builder::redis) makes one. Make it yourself to wrap it in a store of
/// your own.
pub struct RedisStore {
    client: Client,
    connection: Mutex<Option<script::Connection>>,
}

impl RedisStore {
    /// Takes a URL as [`Builder::redis`](crate::Builder::redis) does, and connects later.
    ///
    /// # Errors
    ///
    /// If the URL is malformed.
    pub fn new(url: &str) -> Result<Self, BuildError> {
        Self::with_access(url, &Access::default())
    }

    pub(crate) fn with_access(url: &str, access: &Access) -> Result<Self, BuildError> {
        let client = address::client(url, access)
            .map_err(|problem| BuildError::setting("redis", problem))?;
        Ok(Self { client, connection: Mutex::new(None) })
    }

    pub(crate) fn database(&self) -> i64 {
        self.client.get_connection_info().redis_settings().db()
    }

    /// The cache keeps the time and decides when to reconnect, so the client does neither.
    async fn open(&self, config: AsyncConnectionConfig) -> Result<MultiplexedConnection, L2Error> {
        let config = config.set_connection_timeout(None).set_response_timeout(None);
        let opening = self.client.get_multiplexed_async_connection_with_config(&config);
        opening.await.map_err(|error| classify(&error))
    }
}

#[async_trait::async_trait]
impl L2Store for RedisStore {
    async fn connect(&self) -> Result<(), L2Error> {
        let identifying =
            script::Connection::identify(self.open(AsyncConnectionConfig::new()).await?);
        let connection = identifying.await.map_err(|error| classify(&error))?;
        *self.connection.lock() = Some(connection);
        Ok(())
    }

    async fn execute(&self, commands: &[Command]) -> Result<Vec<Reply>, L2Error> {
        let connection = self.connection.lock().clone();
        let mut connection = connection.ok_or_else(|| L2Error::unavailable("not connected"))?;
        script::run(&mut connection, commands).await.map_err(|error| classify(&error))
    }

    /// The listener runs as the socket is read. With no queue in between, a flood backs up into
    /// Redis, which ends the subscription at its output buffer limit.
    async fn subscribe(
        &self,
        channels: &[String],
        listener: Listener,
    ) -> Result<Subscription, L2Error> {
        let ended = CancellationToken::new();
        let end = ended.clone().drop_guard();
        // The client drops this closure, and with it `end`, when the connection is lost.
        let on_push = move |push: PushInfo| {
            let _end = &end;
            if let (PushKind::Message, [_, Value::BulkString(payload)]) = (push.kind, &*push.data) {
                listener(payload);
            }
            Ok::<(), Infallible>(())
        };
        let mut connection =
            self.open(AsyncConnectionConfig::new().set_push_sender(on_push)).await?;
        connection.subscribe(channels).await.map_err(|error| classify(&error))?;
        Ok(Box::pin(async move {
            ended.cancelled().await;
            drop(connection);
        }))
    }

    async fn disconnect(&self) {
        self.connection.lock().take();
    }
}

fn classify(error: &RedisError) -> L2Error {
    let mut text = format!("Redis: {error}");
    // An unknown command comes back with its arguments, which may be a password or a value.
    text.truncate(text.find(", with args").unwrap_or(text.len()));
    let says = |words: &str| text.contains(words);
    match error.code() {
        Some("OOM") => L2Error::Full(text),
        Some("NOAUTH") => L2Error::Refused("Redis: a password is required, and none is set".into()),
        Some("WRONGPASS" | "NOPERM") => L2Error::Refused(text),
        // Inside a script, a missing right has no error code of its own.
        _ if matches!(
            error.kind(),
            ErrorKind::AuthenticationFailed | ErrorKind::InvalidClientConfig
        ) || says("user executing the script")
            || says("ACL failure")
            || says("DB index")
            || says("invalid peer certificate")
            || says("received fatal alert") =>
        {
            L2Error::Refused(text)
        }
        _ => L2Error::Unavailable(text),
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.client.get_connection_info().addr();
        f.debug_struct("RedisStore")
            .field("address", &format_args!("{address}"))
            .finish_non_exhaustive()
    }
}
