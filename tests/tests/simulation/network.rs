//! One L2 server, and each node's unreliable way to it.

use bytes::Bytes;
use mtc_runtime::l2::{
    Change, Command, CommandKind, L2Error, L2Store, Listener, Reply, Subscription,
};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};
use tokio::sync::mpsc;

use crate::run::Sim;

#[derive(Default)]
pub struct Server {
    pub keys: BTreeMap<String, Bytes>,
    /// What a lagging replica holds.
    pub replica: BTreeMap<String, Bytes>,
    /// Counts failovers. A command for an earlier server never runs.
    pub run: u64,
    pub subscribers: Vec<Subscriber>,
    /// How many writes of each key are on their way.
    pub writes_under_way: BTreeMap<String, usize>,
}

pub struct Subscriber {
    pub node: usize,
    channels: Vec<String>,
    queue: mpsc::UnboundedSender<Vec<u8>>,
}

/// The faults on one node's link, each until some millisecond.
#[derive(Clone, Copy, Default)]
pub struct Trouble {
    /// Requests fail at once.
    pub refused: u64,
    /// Requests are held, and run afterwards, long after their timeout.
    pub frozen: u64,
    /// Messages are held, with the subscription open.
    pub deaf: u64,
}

impl Server {
    fn run(&mut self, command: &Command, now: u64) -> Reply {
        let (change, reply) = command.apply(self.keys.get(command.key()).cloned(), now);
        match change {
            Change::Keep => {}
            Change::Set { bytes, .. } => drop(self.keys.insert(command.key().to_owned(), bytes)),
            Change::Remove => drop(self.keys.remove(command.key())),
        }
        if let Some((channel, payload)) = command.message() {
            let hears =
                |subscriber: &Subscriber| subscriber.channels.iter().any(|name| name == channel);
            self.subscribers.retain(|subscriber| {
                !hears(subscriber) || subscriber.queue.send(payload.to_vec()).is_ok()
            });
        }
        reply
    }

    /// As `RedisStore` does, it takes no generation over from the server before it.
    pub fn fail_over(&mut self) {
        self.keys = self.replica.clone();
        self.keys.retain(|key, _| !key.contains(":gen:"));
        self.subscribers.clear();
        self.run += 1;
    }

    fn count_writes(&mut self, commands: &[Command], change: isize) {
        for write in commands.iter().filter(|command| command.kind() == CommandKind::Write) {
            let count = self.writes_under_way.entry(write.key().to_owned()).or_default();
            *count = count.strict_add_signed(change);
        }
    }
}

pub struct Link {
    pub sim: Arc<Sim>,
    pub node: usize,
    /// The run of the server that it is connected to.
    pub run: AtomicU64,
}

impl Sim {
    /// One way over the link.
    async fn travel(&self, node: usize) -> Result<(), L2Error> {
        self.network_delay().await;
        let frozen = self.world().trouble[node].frozen;
        self.wait_until(frozen).await;
        let refused = self.millis() < self.world().trouble[node].refused;
        if refused { Err(L2Error::Unavailable("refused".into())) } else { Ok(()) }
    }
}

#[async_trait::async_trait]
impl L2Store for Link {
    async fn connect(&self) -> Result<(), L2Error> {
        self.sim.travel(self.node).await?;
        self.run.store(self.sim.world().server.run, Relaxed);
        Ok(())
    }

    /// Round trips overtake each other, and other nodes' commands fall between those of one.
    async fn execute(&self, commands: &[Command]) -> Result<Vec<Reply>, L2Error> {
        let (sim, node, commands) = (Arc::clone(&self.sim), self.node, commands.to_vec());
        let run = self.run.load(Relaxed);
        sim.world().server.count_writes(&commands, 1);
        let at_server = tokio::spawn(async move {
            let replies = async {
                let mut replies = Vec::new();
                sim.travel(node).await?;
                for command in &commands {
                    if sim.chance(0.1) {
                        sim.wait(1).await;
                    }
                    let (now, mut world) = (sim.millis(), sim.world());
                    if world.server.run != run {
                        return Err(L2Error::Unavailable("the server is gone".into()));
                    }
                    replies.push(world.server.run(command, now));
                }
                Ok(replies)
            };
            let replies = replies.await;
            sim.world().server.count_writes(&commands, -1);
            replies
        });
        let replies = at_server.await.unwrap()?;
        self.sim.travel(self.node).await.map(|()| replies)
    }

    async fn subscribe(
        &self,
        channels: &[String],
        listener: Listener,
    ) -> Result<Subscription, L2Error> {
        let (sim, node) = (Arc::clone(&self.sim), self.node);
        sim.travel(node).await?;
        let (queue, mut messages) = mpsc::unbounded_channel();
        sim.world().server.subscribers.push(Subscriber {
            node,
            channels: channels.to_vec(),
            queue,
        });
        Ok(Box::pin(async move {
            while let Some(payload) = messages.recv().await {
                if messages.is_empty() {
                    sim.network_delay().await;
                }
                let deaf = sim.world().trouble[node].deaf;
                sim.wait_until(deaf).await;
                // A subscription that has been cut loses what it had not delivered.
                if messages.is_closed() {
                    return;
                }
                listener(&payload);
            }
        }))
    }

    async fn disconnect(&self) {}
}
