//! One run: clients, faults, and a last look once all is calm.

use fastrand::Rng;
use futures_util::future::join_all;
use mtc_runtime::{Cache, detect_stale};
use mtc_tests::history::{At, History, Read, Terms, Write};
use parking_lot::{Mutex, MutexGuard};
use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    deadlines::{Deadlines, MAX_COMMIT_DELAY_MS},
    features::STALE_MS,
    l1::Fifo,
    network::{Directory, Link, Trouble},
    repository::{Failure, IDS, Repository},
    servers::{Event, Servers, Shape},
    trees::{self, Seen, Shapes, TREES, seen},
};

const CLIENTS: usize = 6;
const CALLS: usize = 30;
const SPEEDS: [(u64, u64); 8] = [(0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (80, 0), (0, 8), (30, 3)];

pub struct Sim {
    start: Instant,
    /// How likely each kind of mishap is in this run. Some runs have none of a kind, so that one
    /// fault's recovery does not hide another's harm.
    slow_network: f64,
    slow_database: f64,
    failure: f64,
    /// In milliseconds: the least that each way to a server takes, and what a server takes for a command.
    pub distance: u64,
    pub command_time: u64,
    /// Whether nothing goes wrong but that L2 is far away or slow. No breaker may then open.
    pub is_only_slow: bool,
    /// Of a writer's dying at its commit.
    pub death: f64,
    /// The longest that a statement waits for a lock.
    pub longest_wait: u64,
    /// Whether a row that is created again starts at version 1.
    pub resets_versions: bool,
    pub features: bool,
    pub shapes: Shapes,
    pub locks: [tokio::sync::Mutex<()>; IDS.len()],
    world: Mutex<World>,
}

pub struct World {
    pub random: Rng,
    events: u64,
    pub history: History,
    pub servers: Servers,
    pub deadlines: Deadlines,
    pub is_calm: bool,
    /// The nodes that have written to a server which was no longer a primary, and do not know yet.
    pub astray: BTreeSet<usize>,
    /// By node. One that restarts is a new node.
    pub trouble: Vec<Trouble>,
    pub alive: Vec<Node>,
}

#[derive(Clone)]
pub struct Node {
    pub number: usize,
    pub cache: Cache,
    pub dead: CancellationToken,
}

pub fn simulate(seed: u64) -> History {
    run(seed, false).0
}

pub fn trace(seed: u64) -> Vec<Event> {
    run(seed, true).1
}

fn run(seed: u64, is_tracing: bool) -> (History, Vec<Event>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let mut random = Rng::with_seed(seed);
        let mut odds = || [0.0, 0.02, 0.1][random.usize(..3)];
        let (slow_network, slow_database, failure) = (odds(), 2.0 * odds(), odds());
        let shape = random.choice([Shape::Standalone, Shape::Sentinel, Shape::Cluster]).unwrap();
        let (death, resets_versions) = ([0.0, 0.0, 0.1][random.usize(..3)], random.bool());
        let longest_wait = if random.u8(..20) == 0 { MAX_COMMIT_DELAY_MS - 10_000 } else { 4_000 };
        let (distance, command_time) = random.choice(SPEEDS).unwrap();
        let is_only_slow = distance + command_time > 0 && random.u8(..4) == 0;
        let slow_network = if is_only_slow { 0.0 } else { slow_network };
        // An audit would take a tree that a cycle has cut short for a wrong one.
        let (features, shapes) =
            (seed % 2 == 1, trees::shapes(&mut random, seed.is_multiple_of(4)));
        let (events, history, deadlines, is_calm, astray, trouble, alive) = Default::default();
        let servers = Servers::new(shape, is_tracing);
        let world = Mutex::new(World {
            random,
            events,
            history,
            servers,
            deadlines,
            is_calm,
            astray,
            trouble,
            alive,
        });
        let (start, locks) = (Instant::now(), Default::default());
        let sim = Arc::new(Sim {
            start,
            slow_network,
            slow_database,
            failure,
            distance,
            command_time,
            is_only_slow,
            death,
            longest_wait,
            resets_versions,
            features,
            shapes,
            locks,
            world,
        });
        timeout(Duration::from_mins(30), sim.run()).await.expect("the run does not end");
        // The nodes hold the simulation, and it holds them.
        let World { alive, history, servers, deadlines, .. } = &mut *sim.world();
        alive.clear();
        history.resets_versions = resets_versions;
        history.counts.extend([
            ("takeovers", deadlines.taken_over),
            ("deaths without an intent", deadlines.excused),
        ]);
        (std::mem::take(history), std::mem::take(&mut servers.trace))
    })
}

impl Sim {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    pub fn millis(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    pub fn now(&self) -> At {
        let mut world = self.world();
        world.events += 1;
        At(self.millis(), world.events)
    }

    pub fn chance(&self, odds: f64) -> bool {
        self.world().random.f64() < odds
    }

    pub fn number(&self, range: Range<u64>) -> u64 {
        self.world().random.u64(range)
    }

    pub fn fails(&self) -> bool {
        self.chance(self.failure)
    }

    /// No time at all still lets other tasks go first, now and then.
    pub async fn wait(&self, millis: u64) {
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        } else if self.chance(0.5) {
            tokio::task::yield_now().await;
        }
    }

    pub async fn wait_until(&self, millis: u64) {
        if let Some(left) = millis.checked_sub(self.millis()) {
            sleep(Duration::from_millis(left)).await;
        }
    }

    pub async fn network_delay(&self) {
        let is_slow = self.chance(self.slow_network) && !self.world().is_calm;
        let delay = self.number(if is_slow { 0..300 } else { 0..4 });
        if is_slow {
            self.world().deadlines.note_trouble(self.millis() + delay);
        }
        self.wait(self.distance + delay).await;
    }

    pub async fn database_delay(&self) {
        self.wait(self.number(if self.chance(self.slow_database) { 0..1_500 } else { 0..6 })).await;
    }

    async fn run(self: &Arc<Self>) {
        for id in IDS {
            self.commit(id, id > 0, None);
        }
        for _ in 0..3 {
            let node = self.start_node().await;
            self.world().alive.push(node);
        }
        // Time for the existence filters, while row 0 is still absent.
        self.wait(if self.features { 5_500 } else { 0 }).await;
        let watcher = tokio::spawn(Arc::clone(self).watch_replays());
        let calm = CancellationToken::new();
        let faults = tokio::spawn(Arc::clone(self).cause_faults(calm.clone()));
        let clients = (0..CLIENTS).map(|client| tokio::spawn(Arc::clone(self).client(client % 3)));
        join_all(clients).await.into_iter().for_each(Result::unwrap);
        calm.cancel();
        faults.await.unwrap();

        while !self.world().deadlines.is_empty() {
            self.wait(100).await;
        }
        watcher.abort();
        self.wait(1_000).await;
        let nodes = self.world().alive.clone();
        for node in nodes.iter().filter(|node| !node.dead.is_cancelled()) {
            for (how, id) in (0..5).flat_map(|how| IDS.map(|id| (how, id))) {
                node.cache.scope(self.read(node, how, &[id])).await;
            }
            for number in 0..TREES {
                node.cache.scope(self.read_trees(node, &[number])).await;
            }
            self.add_counts(node);
            assert!(
                !self.is_only_slow || node.cache.stats().breaker_openings == 0,
                "a breaker opened"
            );
        }
    }

    pub async fn start_node(self: &Arc<Self>) -> Node {
        let number = self.world().trouble.len();
        self.world().trouble.push(Trouble::default());
        let shape = self.world().servers.shape;
        let builder = match shape {
            Shape::Standalone => Cache::builder("sim").l2_store(Link::new(self, number, None)),
            _ => Cache::builder("sim").topology(Directory { sim: Arc::clone(self), node: number }),
        };
        let builder =
            builder.runtime(tokio::runtime::Handle::current()).seed(self.number(0..u64::MAX));
        let builder = builder
            .l1_store(Fifo::new)
            .l1_capacity(self.number(2..8))
            .l2_queue_capacity([1, 99_999, 99_999][self.number(0..3) as usize])
            .replay_batch([1, 1, 99][self.number(0..3) as usize])
            .outbox_capacity([2, 99, 99][self.number(0..3) as usize]);
        let builder = if self.chance(0.15) { builder.l2_only(true) } else { builder };
        let node = Node {
            number,
            cache: self.with_features(builder).build().await.unwrap(),
            dead: CancellationToken::new(),
        };
        self.maybe_keep_filter(&node);
        node
    }

    async fn client(self: Arc<Self>, place: usize) {
        let pause = [10, 100, 600][self.number(0..3) as usize];
        for _ in 0..CALLS {
            self.wait(self.number(0..pause)).await;
            let node = self.world().alive[place].clone();
            let mut ids = IDS.to_vec();
            self.world().random.shuffle(&mut ids);
            ids.truncate(self.number(1..4) as usize);
            if node.dead.is_cancelled() {
            } else if self.features && self.chance(0.03) {
                self.unless_cancelled(&node, self.survey(self.chance(0.5))).await;
            } else if self.chance(0.3) {
                let numbers = [(); 2].map(|()| self.number(0..TREES));
                let count = if self.chance(0.8) { 1 } else { 2 };
                self.unless_cancelled(&node, self.read_trees(&node, &numbers[..count])).await;
            } else if self.chance(0.67) {
                let how = self.number(0..if self.features { 11 } else { 8 });
                self.unless_cancelled(&node, self.read(&node, how, &ids)).await;
            } else {
                self.write(&node, &ids).await;
            }
        }
    }

    async fn unless_cancelled<F: Future>(&self, node: &Node, call: F) -> Option<F::Output> {
        let patience =
            Duration::from_millis(if self.fails() { self.number(0..20) } else { 100_000 });
        node.dead.run_until_cancelled(timeout(patience, node.cache.scope(call))).await?.ok()
    }

    async fn read(self: &Arc<Self>, node: &Node, how: u64, ids: &[i64]) {
        let (repository, id, began) = (Repository::new(self, None), ids[0], self.now());
        let (one, latest) = (&ids[..1], self.row(id));
        let reading = async {
            match how {
                0 => ("batch", ids, repository.find_many(ids).await),
                1 => ("page", one, repository.page(id).await.map(Vec::from_iter)),
                2 => ("token", one, repository.token(id).await.map(Vec::from_iter)),
                3 => ("secret", one, repository.secret(id).await.map(Vec::from_iter)),
                // A version says nothing of a row that may be created again.
                8 if !self.resets_versions => (
                    "at least",
                    one,
                    repository.find_at_least(id, latest.version).await.map(Vec::from_iter),
                ),
                9.. => (
                    "background",
                    one,
                    Arc::clone(&repository).find_without_waiting(id).await.map(Vec::from_iter),
                ),
                _ => ("find", one, repository.find(id).await.map(Vec::from_iter)),
            }
        };
        let ((how, ids, rows), stale) = detect_stale(reading).await;
        let terms = match how {
            "at least" if !stale => Terms::AtLeast(latest.commit),
            _ if stale => Terms::Stale(STALE_MS),
            _ => Terms::Usual,
        };
        self.note_read(node, &repository, (how, began, terms), rows.map(|rows| seen(ids, rows)));
    }

    async fn read_trees(self: &Arc<Self>, node: &Node, numbers: &[u64]) {
        let (repository, began) = (Repository::new(self, None), self.now());
        let reading = async {
            match *numbers {
                [number] => repository.tree(number, 0).await,
                _ => Ok(repository.trees(numbers, 0).await?.into_values().flatten().collect()),
            }
        };
        let (seen, stale) = detect_stale(reading).await;
        let terms = if stale { Terms::Stale(STALE_MS) } else { Terms::Usual };
        self.note_read(node, &repository, ("tree", began, terms), seen);
    }

    fn note_read(
        &self,
        node: &Node,
        repository: &Repository,
        (how, began, terms): (&'static str, At, Terms),
        seen: Result<Seen, Failure>,
    ) {
        let (node, ended, loaded) = (node.number, self.now(), repository.loaded.load(Relaxed));
        assert!(
            seen.is_ok() || loaded,
            "an error came from somewhere other than the call's own load"
        );
        let read = |(id, saw)| Read { node, how, id, began, ended, saw, loaded, terms };
        self.world().history.reads.extend(seen.into_iter().flatten().map(read));
    }

    async fn write(self: &Arc<Self>, node: &Node, ids: &[i64]) {
        let write = self.world().history.writes.len();
        self.world().history.writes.push(Write {
            node: node.number,
            returned: None,
            reached: None,
        });
        let is_resharding = self.world().servers.is_migrating();
        self.world().deadlines.begin(write, node.number, &node.cache.stats(), is_resharding);
        let repository = Repository::new(self, Some(write));
        let call = async {
            match self.number(0..20) {
                0..9 => repository.save(ids[0]).await.map(drop),
                9 | 10 => repository.save_unknown(ids[0]).await.map(drop),
                11..15 => repository.delete(ids[0]).await.map(drop),
                15..17 => repository.touch(ids).await.map(drop),
                17 => repository.touch_all().await.map(drop),
                _ => repository.in_transaction(ids).await,
            }
        };
        let outcome = self.unless_cancelled(node, call).await;
        let now = self.now();
        if !node.dead.is_cancelled() {
            self.world().history.writes[write].returned = outcome.is_some().then_some(now);
            self.world().deadlines.end(
                write,
                now.0,
                matches!(outcome, Some(Ok(()))),
                &node.cache.stats(),
            );
            self.note_reached();
        }
    }

    async fn watch_replays(self: Arc<Self>) {
        loop {
            self.wait(100).await;
            self.note_reached();
        }
    }
}
