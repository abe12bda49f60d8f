use mtc_runtime::{Cache, Region, Tag, cached_read};
use mtc_tests::{DbError, Deployment, Node, Redis, USERS, User, until};
use std::time::Duration;

use crate::{
    IDS, STEADY, Site,
    failover::{handed_over, replicate},
    find_many, heard, patient, refusal,
};

/// The slots of the first of three primaries.
const FIRST_SHARD: std::ops::Range<usize> = 0..5_461;

#[tokio::test]
async fn nodes_share_entries_on_every_primary_and_hear_each_write_once() {
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    // One server is enough to find the others.
    let a = site.node_from(patient().redis_cluster([cluster.servers[2].url()])).await;
    let b = site.node(&cluster).await;
    let ids = Vec::from_iter(IDS);
    assert_eq!(find_many(&a, &ids).await.unwrap(), find_many(&b, &ids).await.unwrap());
    assert_eq!((site.db.loads(), b.stats().l2_hits), (1, 300));
    assert!(cluster.servers.iter().all(|server| (70..130).contains(&server.entry_keys().len())));

    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    heard(&b, 300).await;
    assert_eq!((site.loads(&b).await, b.cache.stats().messages_received), (0, 300));

    for id in IDS {
        site.db.put(id, "third");
    }
    a.cache.scope(USERS.clear()).await;
    heard(&b, 300 + 128).await;
    assert_eq!((site.loads(&b).await, site.loads(&a).await), (300, 0));

    for node in [a, b] {
        node.cache.shutdown().await;
    }
    until("the end of all connections", || {
        cluster.servers.iter().all(|server| server.clients() == 0)
    })
    .await;
}

#[tokio::test]
async fn an_entry_follows_its_parts_on_every_primary() {
    static ALL: Region<(), Vec<User>> = Region::new("all rows");
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let (a, b, ids) = (site.node(&cluster).await, site.node(&cluster).await, Vec::from_iter(IDS));
    for (round, id) in (1..).zip(0..12) {
        for node in [&a, &b, &a, &b] {
            let all = node.cache.scope(ALL.get_or_load((), || find_many(node, &ids))).await;
            assert!(all.unwrap().into_iter().eq(IDS.filter_map(|id| site.db.row(id))));
        }
        let builds = [&a, &b].map(|node| node.cache.stats().region(ALL.name()).loads());
        assert_eq!((site.db.loads(), builds), (1, [round, 0]));
        a.save(id, "changed").await.unwrap();
        heard(&b, round).await;
    }
}

#[tokio::test]
async fn a_tag_voids_entries_on_other_primaries() {
    static EARLY: Region<i64, User> = Region::new("early");
    static LATE: Region<i64, User> = Region::new("late");
    static GROUP: Tag<i64> = Tag::new("group");

    #[cached_read(EARLY, key = id, tags = [GROUP.of(id % 10)], cache = node.cache, skip(node))]
    async fn early(node: &Node, id: i64) -> Result<Option<User>, DbError> {
        node.db.select(id).await
    }

    #[cached_read(LATE, key = id, tags = [GROUP.of(ret.id % 10)], cache = node.cache, skip(node))]
    async fn late(node: &Node, id: i64) -> Result<Option<User>, DbError> {
        node.db.select(id).await
    }

    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let (a, b) = (site.node(&cluster).await, site.node(&cluster).await);
    let loads = async |node| {
        let before = site.db.loads();
        for id in IDS {
            let answers = [early(node, id).await.unwrap(), late(node, id).await.unwrap()];
            assert_eq!(answers, [site.db.row(id), site.db.row(id)]);
        }
        site.db.loads() - before
    };
    assert_eq!(loads(&a).await, 600);
    // A tag that is new to Redis may keep the load that began with it from being stored.
    loads(&a).await;
    assert_eq!(loads(&b).await, 0);
    for id in IDS.step_by(10) {
        site.db.put(id, "second");
    }
    a.cache.scope(GROUP.invalidate(0)).await;
    heard(&b, 1).await;
    assert_eq!(loads(&b).await, 60);
}

#[tokio::test]
async fn a_dead_shard_costs_only_its_own_keys() {
    let (mut cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let a = site.node_from(cluster.configure(patient()).l2_only(true)).await;
    site.loads(&a).await;
    let lost = cluster.servers[0].entry_keys().len();
    cluster.servers[0].stop();
    assert_eq!(site.loads(&a).await, lost);
    let before = a.stats();
    assert_eq!(find_many(&a, &Vec::from_iter(IDS)).await.unwrap().len(), 300);
    assert_eq!(a.stats().l2_hits - before.l2_hits, 300 - lost as u64);

    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    assert_eq!((a.stats().outbox_depth, site.loads(&a).await), (lost as u64, lost));

    // A clear waits for the dead shard alone, and does not empty the others again meanwhile.
    a.cache.scope(USERS.clear()).await;
    assert_eq!((site.loads(&a).await, site.loads(&a).await), (300, lost));
    let late = cluster.configure(patient()).l2_only(true).build().await.unwrap();
    assert_eq!(site.loads(&Node { cache: late, ..a.clone() }).await, lost);

    cluster.servers[0].restart();
    a.replayed().await;
    assert_eq!((site.loads(&a).await, site.loads(&a).await), (lost, 0));
}

#[tokio::test]
async fn a_dead_shard_and_a_gap_in_its_messages_cost_the_other_shards_no_hit_in_l1() {
    let (mut cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let a =
        site.node_from(cluster.configure(patient()).max_staleness(Duration::from_secs(2))).await;
    site.loads(&a).await;
    let lost = cluster.servers[0].entry_keys().len() as u64;
    let hits = async || {
        let before = a.stats().l1_hits;
        site.loads(&a).await;
        a.stats().l1_hits - before
    };
    cluster.servers[0].stop();
    until("the end of its trust", || !a.cache.health().l1_trusted).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(hits().await, 300 - lost);

    cluster.servers[0].restart();
    until("its return", || a.cache.health().l1_trusted && a.cache.stats().intent_losses == 1).await;
    assert_eq!(hits().await, 300 - lost);
    // The node subscribes once more when it learns of the restart.
    hits().await;
    assert_eq!(hits().await, 300);
    let resyncs = a.cache.stats().resyncs;
    cluster.servers[0].run("CLIENT KILL TYPE pubsub");
    until("the resync", || a.cache.stats().resyncs > resyncs).await;
    assert_eq!(hits().await, 300 - lost);
}

#[tokio::test]
async fn writes_after_shutdown_find_every_primary() {
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let (a, b) = (site.node(&cluster).await, site.node(&cluster).await);
    site.loads(&b).await;
    a.cache.shutdown().await;
    futures_util::future::join_all(IDS.map(|id| a.save(id, "second"))).await;
    site.converges(&b).await;
    assert_eq!(cluster.servers.iter().map(mtc_tests::Redis::intents).sum::<usize>(), 0);
}

#[tokio::test]
async fn an_outbox_that_overflows_for_one_shard_clears_no_other() {
    let (mut cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let a = site.node_from(cluster.configure(patient()).l2_only(true).outbox_capacity(1)).await;
    site.loads(&a).await;
    let lost = cluster.servers[0].entry_keys().len();
    cluster.servers[0].stop();
    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    assert_eq!(site.loads(&a).await, lost);
    cluster.servers[0].restart();
    a.replayed().await;
    assert_eq!(site.loads(&a).await, lost);
}

#[tokio::test]
async fn a_frozen_shard_opens_no_breaker_but_its_own() {
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let builder = cluster.configure(patient()).l2_only(true).l2_timeout(Duration::from_secs(2));
    let a = site.node_from(builder).await;
    site.loads(&a).await;
    let lost = cluster.servers[0].entry_keys().len();
    // A breaker that opens has its connection replaced.
    let connection = || {
        let clients: String = cluster.servers[1].ask("CLIENT LIST TYPE normal");
        let is_ours = |line: &&str| !line.contains("cmd=cl") && line.contains("laddr=127.");
        clients.lines().find(is_ours).map(|line| line.split(' ').next().unwrap().to_owned())
    };
    let before = connection();
    cluster.servers[0].freeze();
    // The batch has no time left to store the rows that it finds missing on the other shards.
    assert_eq!(find_many(&a, &Vec::from_iter(0..400)).await.unwrap().len(), 300);
    assert_eq!(a.stats().l2_hits, 300 - lost as u64);
    assert_eq!(site.loads(&a).await, lost);
    cluster.servers[0].thaw();
    a.replayed().await;
    assert_eq!(connection(), Some(before.unwrap()));
    assert_eq!(site.loads(&a).await, 0);
}

#[tokio::test]
async fn resharding_to_a_new_primary_loses_no_write_and_spares_the_slots_that_stay() {
    reshard("").await;
}

#[tokio::test]
async fn resharding_works_where_servers_go_by_name() {
    reshard("--cluster-announce-hostname localhost --cluster-preferred-endpoint-type hostname")
        .await;
}

#[tokio::test]
async fn resharding_works_where_servers_do_not_know_their_hosts() {
    reshard("--cluster-preferred-endpoint-type unknown-endpoint").await;
}

async fn reshard(options: &str) {
    let (mut cluster, site) = (Deployment::cluster_with(false, STEADY, options), Site::new());
    let (a, b) = (site.node(&cluster).await, site.node(&cluster).await);
    site.loads(&a).await;
    let heir = cluster.add_server(|_| ());
    cluster.settle();
    for node in [&a, &b] {
        until("the news of the new primary", || node.cache.stats().resyncs > 0).await;
    }
    until("both nodes", || cluster.servers[heir].ask::<Vec<String>>("PUBSUB CHANNELS").len() == 3)
        .await;
    a.replayed().await;
    site.loads(&b).await;
    let slots = &cluster.used_slots(FIRST_SHARD)[..10];
    for slot in slots {
        cluster.migrate(*slot, heir);
    }
    let moved = cluster.servers[heir].entry_keys().len();

    // The slots are still open. Writes follow their keys, and are announced from there.
    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    assert_eq!(a.stats().l2_writes_failed, 0);
    heard(&b, 300).await;
    assert_eq!(site.loads(&b).await, moved);

    for slot in slots {
        cluster.close_slot(*slot, heir);
    }
    cluster.settle();
    assert_eq!(site.loads_of_a_newcomer(&cluster).await, moved);
    for id in IDS {
        b.save(id, "third").await.unwrap();
    }
    site.converges(&a).await;
}

#[tokio::test]
async fn an_acl_user_needs_the_documented_rights_and_is_told_of_each_that_it_lacks() {
    const RIGHTS: &str = "~mtc:* &mtc:* +eval +evalsha +get +mget +set +del +zadd +zrem +zrangebyscore +pexpire +time +publish +subscribe +cluster|nodes +cluster|slots +asking";
    let page = include_str!("../../../docs/configuration.md");
    assert!(RIGHTS.split(' ').all(|right| page.contains(right)));
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let grant = |rights: &str| {
        for server in &cluster.servers {
            server.run(&format!("ACL SETUSER app reset resetchannels on >hunter2 {rights}"));
            server.run("SCRIPT FLUSH");
        }
    };
    let builder = || cluster.configure(patient()).redis_username("app").redis_password("hunter2");
    for lacking in RIGHTS.split(' ') {
        grant(&RIGHTS.split(' ').filter(|right| *right != lacking).collect::<Vec<_>>().join(" "));
        let refusal = refusal(builder()).await;
        assert!(
            refusal.starts_with("cache setting `redis_cluster`: Redis: "),
            "{lacking}: {refusal}"
        );
    }
    grant(RIGHTS);
    assert!(
        refusal(builder().redis_password("hunter3")).await.contains("invalid username-password")
    );
    let a = site.node_from(builder()).await;
    site.loads(&a).await;
    let slot = cluster.used_slots(FIRST_SHARD)[0];
    cluster.migrate(slot, 1);
    for id in IDS {
        a.save(id, "second").await.unwrap();
    }
    assert_eq!(a.stats().l2_writes_failed, 0);
}

#[tokio::test]
async fn the_wrong_kind_of_server_is_refused_with_the_setting_that_fits() {
    let standalone = Redis::start();
    let clustered = Redis::start_with("--cluster-enabled yes");
    let sentinel =
        Redis::start_sentinel(&format!("sentinel monitor main 127.0.0.1 {} 1", standalone.port));
    for (builder, cause) in [
        (patient().redis(clustered.url()), "use `redis_cluster`"),
        (patient().redis(sentinel.url()), "use `redis_sentinel`"),
        (patient().redis_cluster([standalone.url()]), "not part of a Cluster"),
        (patient().redis_cluster([sentinel.url()]), "use `redis_sentinel`"),
        (patient().redis_sentinel([standalone.url()], "main"), "not a Sentinel"),
        (patient().redis_sentinel([sentinel.url()], "mian"), "no primary of that name"),
        (patient().redis_sentinel([sentinel.url()], " "), "name is empty"),
        (patient().redis_cluster([format!("{}/1", clustered.url())]), "no database but 0"),
        (patient().redis_cluster([clustered.url()]).key_prefix("{app}"), "picks the slot"),
        (patient().redis_cluster([""; 0]), "no address"),
    ] {
        let refusal = refusal(builder).await;
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
}

#[tokio::test]
async fn a_node_starts_without_the_cluster_and_finds_it_later() {
    let (mut cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    cluster.servers.iter_mut().for_each(Redis::stop);
    let cache = cluster.configure(Cache::builder("test")).build().await.unwrap();
    let a = Node {
        cache,
        ..site.node_from(patient().l2_store(mtc_runtime::l2::MemoryStore::new())).await
    };
    a.save(1, "second").await.unwrap();
    assert_eq!((a.version(1).await, a.stats().outbox_depth), (Some(2), 1));
    cluster.servers.iter_mut().for_each(Redis::restart);
    a.replayed().await;
    assert_eq!(a.cache.stats().replay_applied, 1);
}

#[tokio::test]
async fn resharding_after_a_planned_failover_spares_the_slots_that_stay() {
    let (cluster, site) = (Deployment::cluster(true, STEADY), Site::new());
    let a = site.node_from(cluster.configure(patient()).l2_only(true)).await;
    site.loads(&a).await;
    replicate(&cluster).await;
    cluster.fail_over(0);
    handed_over(&a, 1).await;
    cluster.settle();
    // The last has the note of the handover.
    let slots = cluster.used_slots(FIRST_SHARD);
    let (heir, kept) = (&cluster.servers[1], cluster.servers[1].entry_keys().len());
    for slot in [slots[0], slots[slots.len() - 1]] {
        cluster.migrate(slot, 1);
        replicate(&cluster).await;
        assert!(site.loads(&a).await <= heir.entry_keys().len() - kept);
        cluster.close_slot(slot, 1);
    }
    cluster.settle();
    cluster.servers[cluster.primary(5_000)].run("CLIENT KILL TYPE normal");
    assert!(site.loads(&a).await < 300);
    a.replayed().await;
    let primary = &cluster.servers[cluster.primary(5_000)];
    until("the note's new place", || primary.ask::<Vec<String>>("KEYS mtc:heartbeat:*").len() == 1)
        .await;
    assert!(site.loads_of_a_newcomer(&cluster).await <= heir.entry_keys().len() - kept);
}

#[tokio::test]
async fn seeds_that_leave_the_cluster_and_stay_up_are_passed_over() {
    let (mut cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let leaving = [(); 3].map(|()| cluster.add_server(|_| ()));
    cluster.settle();
    let a = site
        .node_from(
            Cache::builder("test").redis_cluster(leaving.map(|at| cluster.servers[at].url())),
        )
        .await;
    for at in leaving {
        let forget =
            format!("CLUSTER FORGET {}", cluster.servers[at].ask::<String>("CLUSTER MYID"));
        cluster.servers[..3].iter().for_each(|server| server.run(&forget));
        cluster.servers[at].run("CLUSTER RESET SOFT");
    }
    let left = |at: &usize| cluster.servers[*at].ask::<Vec<String>>("PUBSUB CHANNELS").is_empty();
    until("the end of their subscriptions", || leaving.iter().all(left)).await;
    a.replayed().await;
}

#[tokio::test]
async fn a_primary_that_is_cut_off_is_not_believed_about_itself() {
    let (cluster, site) = (Deployment::cluster(false, Duration::from_mins(5)), Site::new());
    let a = site.node_from(cluster.configure(Cache::builder("test")).l2_only(true)).await;
    site.loads(&a).await;
    cluster.servers[1..].iter().for_each(Redis::freeze);
    let doubting = async { while site.loads(&a).await < 300 {} };
    tokio::time::timeout(mtc_tests::PATIENCE, doubting)
        .await
        .expect("it goes on using the primary");
}

#[tokio::test]
async fn filters_and_reconciliation_reach_every_primary() {
    let (cluster, site) = (Deployment::cluster(false, STEADY), Site::new());
    let brief = Duration::from_millis(50);
    let builder = || cluster.configure(patient().settle(brief).l2_timeout(Duration::from_secs(2)));
    let (a, b) = (site.node_from(builder()).await, site.node_from(builder()).await);
    tokio::spawn(b.cache.scope(USERS.keep_filter(100_000, Duration::MAX, || IDS)));
    until("the filter", || b.stats().filter_builds == 1).await;
    a.save(1_000, "new").await.unwrap();
    assert_eq!(find_many(&b, &Vec::from_iter(1_000..1_300)).await.unwrap().len(), 1);
    assert_eq!((b.stats().filtered, site.db.loads()), (299, 0));

    site.loads(&a).await;
    for id in IDS.step_by(10) {
        site.db.put(id, "unseen");
    }
    let end = b.cache.scope(USERS.reconcile(IDS, 16, |id| b.find(id), drop)).await;
    assert_eq!((end.done, end.failed, end.mismatches), (300, 0, 30));
    site.converges(&a).await;
}
