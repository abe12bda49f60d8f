//! A node's background tasks, from start-up to shutdown.

use std::sync::Arc;

use super::{Bindings, Engine};
use crate::{
    local::RegionState, policy::PendingAudits, protocol::Moment, read::Reader, runtime::Runtime,
    shared::Connections,
};

/// Keeps the cache's runtime going.
pub(crate) type Running = tokio_util::sync::DropGuard;

impl Engine {
    /// Starts the tasks and waits for L2's first answer. Fails only if L2 refuses the settings.
    pub async fn start(&self, running: Running) -> Result<(), String> {
        let Reader { runtime, shared, writes, flights, settings, .. } = &*self.reader;
        let connections =
            shared.as_ref().map(|shared| Connections::new(shared, Arc::clone(writes) as _));
        let open = Open { reader: Arc::clone(&self.reader), audits: Arc::clone(&self.audits) };
        runtime.spawn_main(run_until_stopped(open, connections.clone(), running));

        let (flights, lease) = (Arc::clone(flights), settings.lease);
        spawn(runtime, "leases", move || {
            let flights = Arc::clone(&flights);
            async move { flights.keep_leases(lease).await }
        });
        let parts = (Arc::clone(writes), Arc::clone(&self.counters));
        spawn(runtime, "replay", move || {
            let (writes, counters) = parts.clone();
            async move { writes.run_replay(&counters).await }
        });
        let parts = (Arc::clone(&self.reader), Arc::clone(&self.audits));
        spawn(runtime, "delayed invalidations", move || send_what_is_due(parts.clone()));
        let parts = (Arc::clone(&self.reader), Arc::clone(&self.bindings));
        spawn(runtime, "tidying", move || tidy(parts.clone()));
        #[cfg(feature = "metrics")]
        {
            let (reader, counters) = (Arc::clone(&self.reader), Arc::clone(&self.counters));
            let observe = move || (super::stats(&reader, &counters), super::health(&reader));
            let has_l2 = shared.is_some();
            spawn(runtime, "metrics", move || crate::telemetry::export(has_l2, observe.clone()));
        }
        let Some(connections) = connections else { return Ok(()) };
        connections.start().await?;
        let parts = (Arc::clone(writes), Arc::clone(&self.counters));
        spawn(runtime, "intents", move || {
            let (writes, counters) = parts.clone();
            async move { writes.run_upkeep(&counters).await }
        });
        runtime.within(settings.connect_timeout, writes.first_upkeep()).await;
        Ok(())
    }

    /// Fails only if the database cannot be followed as it is set up.
    #[cfg(feature = "follow-postgres")]
    pub async fn start_feed(&self) -> Result<(), String> {
        let (Some(follower), runtime) = (&self.follower, &self.reader.runtime) else {
            return Ok(());
        };
        let checked = Arc::clone(follower);
        let has_answered = runtime.spawn(async move { checked.check().await }).await;
        let has_answered = has_answered.ok().flatten().transpose()? == Some(true);
        // Shutdown waits for a follower to hand over, as it does for a write.
        let (running, open) = (Arc::clone(follower), self.reader.writes.open_token());
        let supervisor = Arc::clone(runtime);
        runtime.spawn(async move {
            supervisor.supervise("feed", || running.run()).await;
            drop(open);
        });
        if has_answered {
            let follower = Arc::clone(follower);
            let _ = runtime.spawn(async move { follower.wait_until_trusted().await }).await;
        }
        Ok(())
    }
}

fn spawn<F: Future<Output = ()> + Send>(
    runtime: &Arc<Runtime>,
    name: &'static str,
    task: impl FnMut() -> F + Send + 'static,
) {
    let supervisor = Arc::clone(runtime);
    runtime.spawn(async move { supervisor.supervise(name, task).await });
}

async fn send_what_is_due((reader, audits): (Arc<Reader>, Arc<PendingAudits>)) {
    loop {
        tokio::time::sleep(reader.settings.replay_interval).await;
        reader.writes.send_delayed().await;
        audits.judge();
    }
}

async fn tidy((reader, bindings): (Arc<Reader>, Arc<Bindings>)) {
    loop {
        tokio::time::sleep(reader.settings.replay_interval).await;
        let now = reader.runtime.now();
        bindings.policies().iter().for_each(|policies| policies.tidy(now));
        reader.local.regions().into_iter().for_each(|region| sweep(region, now));
    }
}

fn sweep(region: Arc<RegionState>, now: Moment) {
    region.l1.entries().inspect(|entries| _ = entries.tidy());
    if !region.l1.take_sweep_if_due(now) {
        return;
    }
    if region.l1.is_large() {
        // Heartbeats would wait for it.
        tokio::task::spawn_blocking(move || region.l1.sweep(now));
    } else {
        region.l1.sweep(now);
    }
}

/// Closes the node when the main task ends, also if a borrowed runtime drops it.
struct Open {
    reader: Arc<Reader>,
    audits: Arc<PendingAudits>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.reader.runtime.close();
        self.audits.clear();
    }
}

async fn run_until_stopped(open: Open, connections: Option<Connections>, _running: Running) {
    let reader = Arc::clone(&open.reader);
    reader.runtime.stopping().cancelled().await;
    reader.writes.drain().await;
    drop(open);
    reader.runtime.end_tasks().await;
    if let Some(connections) = connections {
        connections.disconnect().await;
    }
    reader.writes.close_outbox().await;
    for region in reader.local.regions() {
        region.l1.end_epoch(&reader.local.partitions().all());
        region.l1.sweep(Moment::NEVER);
    }
}
