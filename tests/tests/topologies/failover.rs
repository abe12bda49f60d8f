//! What holds in a Cluster and behind Sentinels alike.

use mtc_runtime::block_on;
use mtc_tests::{Deployment, Node, until};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use crate::{IDS, STEADY, Site, find_many, heard};

macro_rules! in_both {
    ($test:ident, $timeout:expr) => {
        mod $test {
            use super::*;

            #[tokio::test]
            async fn cluster() {
                $test(Deployment::cluster(true, $timeout), Site::new()).await;
            }

            #[tokio::test]
            async fn sentinel() {
                $test(Deployment::sentinel($timeout), Site::new()).await;
            }
        }
    };
}

pub async fn handed_over(node: &Node, times: u64) {
    until("the handover", || node.cache.stats().handovers == times).await;
    node.replayed().await;
}

/// Saves some rows on a node that then ends, and so sends none of them again.
async fn write_and_leave(deployment: &Deployment, site: &Site) -> usize {
    let writer = site.node(deployment).await;
    for id in IDS.step_by(10) {
        writer.save(id, "second").await.unwrap();
    }
    writer.cache.shutdown().await;
    IDS.step_by(10).count()
}

/// A heartbeat notes how far the primary has got. The replicas then get that far too.
pub async fn replicate(deployment: &Deployment) {
    let primary = &deployment.servers[deployment.primary(0)];
    let heartbeats = || primary.info("cmdstat_eval");
    for _ in 0..2 {
        let before = heartbeats();
        until("a heartbeat", || heartbeats() != before).await;
    }
    deployment.settle();
}

in_both!(a_planned_failover_keeps_l2_warm_and_so_does_the_next, STEADY);
async fn a_planned_failover_keeps_l2_warm_and_so_does_the_next(deployment: Deployment, site: Site) {
    let idle = site.node(&deployment).await;
    assert_eq!(site.loads(&idle).await, 300);
    for times in 1..=2 {
        replicate(&deployment).await;
        deployment.fail_over(0);
        handed_over(&idle, times).await;
        deployment.settle();
        let newcomer = site.node(&deployment).await;
        assert_eq!(site.loads(&newcomer).await, 0);
        newcomer.cache.shutdown().await;
    }
}

in_both!(calls_without_a_breaker_wait_for_the_handover, STEADY);
async fn calls_without_a_breaker_wait_for_the_handover(deployment: Deployment, site: Site) {
    let builder = deployment.configure(crate::patient()).l2_only(true).breaker(false);
    let busy = site.node_from(builder).await;
    site.loads(&busy).await;
    replicate(&deployment).await;
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) && busy.cache.stats().handovers == 0 {
                block_on(busy.version(1));
                block_on(find_many(&busy, &[2, 3, 4, 5, 6, 7, 8, 9])).unwrap();
            }
        });
        deployment.fail_over(0);
        deployment.settle();
        done.store(true, Relaxed);
    });
    handed_over(&busy, 1).await;
    assert_eq!((busy.stats().l2_misses, site.loads(&busy).await), (300, 0));
}

in_both!(a_crash_that_loses_writes_brings_no_old_value_back, Duration::from_secs(2));
async fn a_crash_that_loses_writes_brings_no_old_value_back(
    mut deployment: Deployment,
    site: Site,
) {
    let (reader, old) = (site.node(&deployment).await, deployment.primary(0));
    site.loads(&reader).await;
    replicate(&deployment).await;
    let entries = deployment.servers[old].entry_keys().len();
    deployment.cut_replication(old);
    write_and_leave(&deployment, &site).await;
    deployment.servers[old].stop();
    deployment.await_successor(0, old);
    deployment.settle();
    assert_eq!(deployment.servers[deployment.primary(0)].entry_keys().len(), entries);
    assert_eq!(site.loads_of_a_newcomer(&deployment).await, entries);
    site.converges(&reader).await;
    assert_eq!(reader.cache.stats().handovers, 0);
}

in_both!(a_primary_that_is_deposed_while_it_is_up_loses_no_write, STEADY);
async fn a_primary_that_is_deposed_while_it_is_up_loses_no_write(
    deployment: Deployment,
    site: Site,
) {
    let (witness, old) = (site.node(&deployment).await, deployment.primary(0));
    site.loads(&witness).await;
    replicate(&deployment).await;
    deployment.cut_replication(old);
    let written = write_and_leave(&deployment, &site).await;
    heard(&witness, written as u64).await;
    if deployment.is_cluster() {
        deployment.servers[deployment.replicas(old)[0]].run("CLUSTER FAILOVER TAKEOVER");
    } else {
        deployment.fail_over(0);
    }
    handed_over(&witness, 1).await;
    deployment.settle();
    assert!((1..=written).contains(&site.loads_of_a_newcomer(&deployment).await));
}

in_both!(a_node_that_missed_a_message_vouches_for_nothing, STEADY);
async fn a_node_that_missed_a_message_vouches_for_nothing(deployment: Deployment, site: Site) {
    let old = deployment.primary(0);
    for server in &deployment.servers {
        server.run("ACL SETUSER witness on >secret ~* &* +@all");
    }
    let builder = deployment.configure(crate::patient());
    let witness = site.node_from(builder.redis_username("witness").redis_password("secret")).await;
    site.loads(&witness).await;
    replicate(&deployment).await;
    deployment.cut_replication(old);
    deployment.servers[old].run("ACL SETUSER witness -subscribe");
    deployment.servers[old].run("CLIENT KILL TYPE pubsub USER witness");
    write_and_leave(&deployment, &site).await;
    deployment.servers[old].run("ACL SETUSER witness +subscribe");
    until("the resync", || witness.cache.stats().resyncs == 1).await;
    if deployment.is_cluster() {
        deployment.servers[deployment.replicas(old)[0]].run("CLUSTER FAILOVER TAKEOVER");
    } else {
        deployment.fail_over(0);
    }
    until("the news", || witness.cache.stats().resyncs > 1).await;
    witness.replayed().await;
    assert_eq!(witness.cache.stats().handovers, 0);
    site.loads(&witness).await;
}
