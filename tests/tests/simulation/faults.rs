//! What goes wrong during a run.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

use crate::{
    network::Trouble,
    run::{Sim, World},
};

#[derive(Clone, Copy)]
enum Fault {
    Eviction,
    Crash,
    Failover,
    Resharding,
    Refusal,
    Freeze,
    LostMessages,
}

impl Sim {
    pub async fn cause_faults(self: Arc<Self>, calm: CancellationToken) {
        use Fault::{Crash, Eviction, Failover, Freeze, LostMessages, Refusal, Resharding};
        let kinds = [
            Eviction,
            Eviction,
            Eviction,
            Crash,
            Failover,
            Resharding,
            Refusal,
            Freeze,
            LostMessages,
        ];
        let kinds: Vec<_> = kinds.into_iter().filter(|_| self.chance(0.4)).collect();
        let pause = [100, 500, 2_000][self.number(0..3) as usize];
        while !kinds.is_empty()
            && calm.run_until_cancelled(self.wait(self.number(1..pause))).await.is_some()
        {
            let kind = kinds[self.number(0..kinds.len() as u64) as usize];
            let (place, until) =
                (self.number(0..3) as usize, self.millis() + self.number(0..pause + 500));
            let node = self.world().alive[place].number;
            let fault = match kind {
                Crash if self.chance(0.1) => self.crash(place).await,
                _ => self.world().disturb(kind, node, until),
            };
            let now = self.now();
            self.world().history.faults.push((now, fault));
        }
        self.world().servers.finish_migration();
    }

    async fn crash(self: &Arc<Self>, place: usize) -> String {
        self.start_node().await;
        let World { alive, trouble, unreached, history, servers, .. } = &mut *self.world();
        let node = alive.swap_remove(place);
        node.dead.cancel();
        trouble[node.number] = Trouble { refused: u64::MAX, ..Trouble::default() };
        servers.unsubscribe(node.number, None);
        unreached.retain(|write, _| history.writes[*write].node != node.number);
        format!("node {} dies", node.number)
    }
}

impl World {
    fn disturb(&mut self, kind: Fault, node: usize, until: u64) -> String {
        let server = self.random.choice(self.servers.primaries()).unwrap();
        let only = self.random.bool().then_some(server);
        let trouble = &mut self.trouble[node];
        let what = match (kind, self.random.bool()) {
            (Fault::Eviction, _) => return self.evict(server),
            (Fault::Failover, true) => return self.servers.fail_over(server, &mut self.random),
            (Fault::Crash | Fault::Failover, _) => return self.servers.replicate(server),
            (Fault::Resharding, _) => return self.servers.reshard(&mut self.random),
            (Fault::Refusal, _) => {
                trouble.refused = until;
                "is refused"
            }
            (Fault::Freeze, _) => {
                trouble.frozen = until;
                "is frozen"
            }
            (Fault::LostMessages, true) => {
                trouble.deaf = until;
                "hears nothing"
            }
            (Fault::LostMessages, false) => {
                self.servers.unsubscribe(node, only);
                return format!("node {node} loses its subscription on server {only:?}");
            }
        };
        trouble.only = only;
        format!("node {node} {what} until {until} ms on server {only:?}")
    }

    /// Spares an entry only within the first documented limit: an older write of it may be on its way.
    fn evict(&mut self, server: usize) -> String {
        let Self { servers, history, running, random, writes_under_way, .. } = self;
        let keys = &mut servers.all[server].data.keys;
        let Some(key) = random.choice(keys.keys()).cloned() else {
            return "nothing to evict".into();
        };
        let commits =
            || history.commits.iter().filter(|commit| key.starts_with(&row_key(commit.id))).rev();
        let overtaken = commits()
            .skip(1)
            .any(|commit| commit.write.is_some_and(|write| running.contains(&write)));
        if overtaken || (commits().count() > 0 && writes_under_way.get(&key) > Some(&0)) {
            return format!("{key} is spared");
        }
        keys.remove(&key);
        format!("{key} is evicted")
    }
}

/// A small integer is one byte of MessagePack.
fn row_key(id: i64) -> String {
    format!("mtc:data:{}", URL_SAFE_NO_PAD.encode(mtc_tests::entry_id("sim", "row", &[id as u8])))
}
