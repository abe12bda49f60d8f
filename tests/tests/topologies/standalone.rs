use mtc_runtime::Cache;
use mtc_tests::{Redis, until};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{IDS, Site, patient};

async fn replicate(primary: &Redis, replica: &Redis) {
    primary.run("CONFIG SET repl-diskless-sync-delay 0");
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
    let offset = |server: &Redis| server.info("master_repl_offset");
    until("replication", || {
        replica.info("master_link_status") == "up" && offset(replica) == offset(primary)
    })
    .await;
}

/// The process, and so its `run_id` and its connections, stay the same throughout.
#[tokio::test]
async fn a_server_that_is_demoted_and_promoted_again_brings_no_old_value_back() {
    let (site, server, other) = (Site::new(), Redis::start(), Redis::start());
    replicate(&server, &other).await;
    let (a, idle) = (
        site.node_from(patient().redis(server.url())).await,
        site.node_from(patient().redis(server.url())).await,
    );
    site.loads(&a).await;
    site.loads(&idle).await;
    replicate(&server, &other).await;
    other.run("REPLICAOF NO ONE");
    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    a.cache.shutdown().await;

    replicate(&other, &server).await;
    until("the idle node's breaker", || !idle.cache.health().l2_up).await;
    server.run("REPLICAOF NO ONE");
    idle.replayed().await;
    assert_eq!((server.entry_keys().len(), site.loads(&idle).await), (300, 300));
}

/// Passes connections on to a server, until it is told to go silent on those that are open.
struct Proxy {
    url: String,
    silence: Arc<Mutex<CancellationToken>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    async fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, silence) = (
            listener.local_addr().unwrap().to_string(),
            Arc::<Mutex<CancellationToken>>::default(),
        );
        let shared = Arc::clone(&silence);
        let task = tokio::spawn(async move {
            let mut links = tokio::task::JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let silence = shared.lock().clone();
                links.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                    let relay = tokio::io::copy_bidirectional(&mut client, &mut server);
                    if silence.run_until_cancelled(relay).await.is_none() {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        Self { url, silence, _task: AbortOnDropHandle::new(task) }
    }
}

#[tokio::test]
async fn an_idle_node_replaces_links_that_have_gone_silent() {
    let (site, server) = (Site::new(), Redis::start());
    let proxy = Proxy::to(server.port).await;
    let idle = site.node_from(Cache::builder("test").redis(&proxy.url)).await;
    let writer = site.node_from(patient().redis(server.url())).await;
    site.loads(&idle).await;
    std::mem::take(&mut *proxy.silence.lock()).cancel();
    for id in IDS {
        writer.save(id, "second").await.unwrap();
    }
    until("a new subscription", || idle.cache.stats().resyncs > 0).await;
    idle.replayed().await;
    site.loads(&idle).await;
    assert!(idle.stats().l2_hits > 0);
}
