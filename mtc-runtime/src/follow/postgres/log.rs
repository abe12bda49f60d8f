//! The stream of a replication slot, as changes of keys.

use bytes::Buf;
use foldhash::HashMap;
use pg_walstream::{
    ColumnData, ColumnInfo, LogicalReplicationMessage as Message, LogicalReplicationParser,
    PgReplicationConnection, TupleData, parse_keepalive_message,
};
use smallvec::SmallVec;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    SharedCatalog,
    catalog::Catalog,
    connection::{Connection, classify, identifier, within},
};
use crate::{
    follow::{
        Rule,
        columns::Value,
        source::{Log, Sink, SourceError, Transaction},
    },
    protocol::Token,
};

/// A new slot waits for the transactions that are open. The server gives up on each after 30 s.
const SLOT_PATIENCE: Duration = Duration::from_secs(40);
/// Markers come several times a second, unless the server is busy decoding.
const SILENCE: Duration = Duration::from_secs(20);
/// The server keeps its log from the last position that it has been told of.
const FEEDBACK_INTERVAL: Duration = Duration::from_secs(25);
/// Before a change come a letter, two positions and a time.
const HEADER_LEN: usize = 25;

pub(super) struct Stream {
    connection: Connection,
    parser: LogicalReplicationParser,
    rules: Arc<[Rule]>,
    catalog: SharedCatalog,
    prefix: String,
    /// By table, as the stream has last described them.
    columns: HashMap<u32, Vec<ColumnInfo>>,
    position: u64,
    feedback_at: Instant,
    has_warned: bool,
    /// The client wants one.
    never: CancellationToken,
}

impl Stream {
    pub async fn start(
        mut connection: Connection,
        slot: &str,
        publication: &str,
        rules: &Arc<[Rule]>,
        catalog: &SharedCatalog,
        prefix: &str,
    ) -> Result<Self, SourceError> {
        let create =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        connection.call(SLOT_PATIENCE, move |client| client.exec(&create)).await?;
        let (slot, publication) = (slot.to_owned(), identifier(publication)?);
        let start = move |client: &mut PgReplicationConnection| {
            let options =
                [("proto_version", "1"), ("publication_names", &publication), ("messages", "true")];
            client.start_replication(&slot, 0, &options)
        };
        connection.call(SILENCE, start).await?;
        Ok(Self {
            connection,
            parser: LogicalReplicationParser::with_protocol_version(1),
            rules: Arc::clone(rules),
            catalog: Arc::clone(catalog),
            prefix: prefix.to_owned(),
            columns: HashMap::default(),
            position: 0,
            feedback_at: Instant::now(),
            has_warned: false,
            never: CancellationToken::new(),
        })
    }

    async fn next_message(&mut self) -> Result<Message, SourceError> {
        loop {
            // A large transaction would otherwise hold up the cache's heartbeats.
            tokio::task::coop::consume_budget().await;
            let mut data =
                within(SILENCE, self.connection.client()?.get_copy_data_async(&self.never)).await?;
            if data.len() > HEADER_LEN && data[0] == b'w' {
                data.advance(HEADER_LEN);
                return Ok(self
                    .parser
                    .parse_wal_message_bytes(data)
                    .map_err(|error| classify(&error))?
                    .message);
            }
            let keepalive = parse_keepalive_message(&data).map_err(|error| classify(&error))?;
            self.advance(keepalive.wal_end, keepalive.reply_requested).await?;
        }
    }

    /// No follower ever reads a slot again, so all that has arrived may go.
    async fn advance(&mut self, position: u64, must_reply: bool) -> Result<(), SourceError> {
        self.position = self.position.max(position);
        if must_reply || self.feedback_at.elapsed() >= FEEDBACK_INTERVAL {
            self.feedback_at = Instant::now();
            let at = self.position;
            within(
                SILENCE,
                self.connection.client()?.send_standby_status_update(at, at, at, false),
            )
            .await?;
        }
        Ok(())
    }

    /// An update has an `old` row if a column of the replica identity has changed, or is stored out of line.
    fn change(
        &mut self,
        table: u32,
        old: Option<&TupleData>,
        new: Option<&TupleData>,
        sink: &mut dyn Sink,
    ) {
        let catalog = Arc::clone(&self.catalog.lock());
        for &number in catalog.rules_of(table) {
            if !sink.needs_keys(number) {
                continue;
            }
            let mut rows = old.into_iter().chain(new);
            if self.rules[number].clears() {
                sink.changed_all(number);
            } else if !rows
                .all(|row| self.add_key(&catalog, number, table, [Some(row), old], sink).is_some())
            {
                sink.changed_all(number);
                if !std::mem::replace(&mut self.has_warned, true) {
                    let (table, region) = (catalog.table(number), self.rules[number].spec.name);
                    tracing::warn!(
                        table,
                        region,
                        "a row does not parse as the region's key, so each change of such a row clears the region"
                    );
                }
            }
        }
    }

    /// A value that the first of `rows` leaves out as unchanged is in the second. `None` if there is no key.
    fn add_key(
        &self,
        catalog: &Catalog,
        number: usize,
        table: u32,
        rows: [Option<&TupleData>; 2],
        sink: &mut dyn Sink,
    ) -> Option<()> {
        let (rule, known, columns) =
            (&self.rules[number], self.columns.get(&table)?, catalog.columns(number));
        let mut values = SmallVec::<[Value; 4]>::new();
        for (name, column) in rule.columns.iter().zip(columns) {
            let place = known.iter().position(|known| *known.name == **name)?;
            let mut found = rows.iter().flatten().filter_map(|row| row.get_column(place));
            let data: &ColumnData = found.find(|data| !data.is_unchanged())?;
            let text =
                if data.is_null() { None } else { Some(str::from_utf8(data.as_bytes()).ok()?) };
            values.push(column.value(text));
        }
        let mut add = |values: &[Value]| {
            rule.key(values).ok().map(|key| key.inspect(|key| sink.changed(number, key)))
        };
        let added = add(&values).map(drop);
        if !columns.iter().any(super::keys::Column::is_padded) {
            return added;
        }
        // A key may be spelled with the padding or without.
        for ((_, text), _) in
            values.iter_mut().zip(columns).filter(|(_, column)| column.is_padded())
        {
            *text = text.map(|text| text.trim_end_matches(' '));
        }
        add(&values).map(drop).or(added)
    }

    fn take_words(&self, message: &[u8], sink: &mut dyn Sink) {
        for word in str::from_utf8(message).unwrap_or_default().split(' ') {
            if let Some(marker) = word.strip_prefix('m').and_then(|marker| marker.parse().ok()) {
                sink.marker(Token(marker));
            }
            let rule = word.strip_prefix('c').and_then(|rule| rule.parse().ok());
            rule.filter(|rule| *rule < self.rules.len()).inspect(|rule| sink.changed_all(*rule));
        }
    }
}

#[async_trait::async_trait]
impl Log for Stream {
    async fn next_commit(&mut self, sink: &mut dyn Sink) -> Result<Transaction, SourceError> {
        let mut transaction = 0;
        loop {
            match self.next_message().await? {
                Message::Begin { xid, .. } => transaction = xid.into(),
                Message::Commit { end_lsn, .. } => {
                    return self.advance(end_lsn, false).await.map(|()| transaction);
                }
                Message::Relation { relation_id, columns, .. } => {
                    _ = self.columns.insert(relation_id, columns);
                }
                Message::Insert { relation_id, tuple } => {
                    self.change(relation_id, None, Some(&tuple), sink);
                }
                Message::Update { relation_id, old_tuple, new_tuple, .. } => {
                    self.change(relation_id, old_tuple.as_ref(), Some(&new_tuple), sink);
                }
                Message::Delete { relation_id, old_tuple, .. } => {
                    self.change(relation_id, Some(&old_tuple), None, sink);
                }
                Message::Truncate { relation_ids, .. } => {
                    let catalog = self.catalog.lock();
                    relation_ids
                        .iter()
                        .flat_map(|table| catalog.rules_of(*table))
                        .for_each(|rule| sink.changed_all(*rule));
                }
                Message::Message { prefix, content, .. } if prefix == self.prefix => {
                    self.take_words(&content, sink);
                }
                _ => {}
            }
        }
    }
}
