//! Every way to make a read, and to reach it from a body.

use futures_util::future::BoxFuture;
use mtc_runtime::{Region, cached_read, committed, inherit, inherit_blocking, transaction};
use mtc_tests::{DbError, Mode, Node, Rig, USERS, User, in_modes, pass};

use super::{Versions, assert_seen, builds, rows, truth};

static VIEWS: Region<u8, Versions> = Region::new("view by a caller");

#[cached_read(USERS, key = 1, cache = node.cache, skip(node))]
fn row_blocking(node: &Node) -> Option<User> {
    node.db.row(1)
}

fn versions_blocking(node: &Node) -> Result<Versions, DbError> {
    Ok(vec![row_blocking(node).map(|row| row.version)])
}

#[cached_read(VIEWS, key = 0, cache = node.cache, skip(node))]
fn blocking(node: &Node) -> Result<Versions, DbError> {
    versions_blocking(node)
}

#[cached_read(VIEWS, key = 1, cache = node.cache, skip(node))]
fn on_a_thread(node: &Node) -> Result<Versions, DbError> {
    std::thread::scope(|scope| {
        scope.spawn(inherit_blocking(|| versions_blocking(node))).join().unwrap()
    })
}

#[cached_read(VIEWS, key = 2, cache = node.cache, skip(node))]
async fn in_a_task(node: &Node) -> Result<Versions, DbError> {
    node.spawn(|node| inherit(async move { rows(&node, 1..2).await })).await.unwrap()
}

#[cached_read(VIEWS, key = 3, cache = node.cache, skip(node))]
fn before_a_future(node: &Node) -> BoxFuture<'_, Result<Versions, DbError>> {
    let versions = versions_blocking(node);
    Box::pin(std::future::ready(versions))
}

async fn by_closures(node: &Node) -> Result<Versions, DbError> {
    let load =
        async |_| Ok(std::collections::HashMap::from([(1, node.db.select(1).await?.unwrap())]));
    let build = async || Ok(vec![Some(USERS.get_many([1], load).await?[&1].version)]);
    node.cache.scope(VIEWS.get_or_load(4, build)).await
}

in_modes!(#[tokio::test] each_gives_an_entry_that_is_shared_and_follows_its_row: l1_only, l2_only, both);
async fn each_gives_an_entry_that_is_shared_and_follows_its_row(mode: Mode) {
    let rig = Rig::racing(mode).await;
    for round in 1..=3 {
        assert_seen(&rig, async |node| blocking(node), 1..2).await;
        assert_seen(&rig, async |node| on_a_thread(node), 1..2).await;
        assert_seen(&rig, in_a_task, 1..2).await;
        assert_seen(&rig, async |node| before_a_future(node).await, 1..2).await;
        assert_seen(&rig, by_closures, 1..2).await;
        assert_eq!(
            (builds(&rig, mode, VIEWS.name()), builds(&rig, mode, USERS.name())),
            (5 * round, 1)
        );
        rig.a.save(1, "changed").await.unwrap();
    }
}

#[tokio::test]
async fn a_task_inherits_the_scope_and_the_transaction() {
    let rig = Rig::racing(Mode::Both).await;
    let cached = || USERS.get_or_load(1, async || None::<User>);
    rig.a.version(1).await;
    assert!(
        rig.a.cache.scope(async { tokio::spawn(inherit(cached())).await.unwrap() }).await.is_some()
    );
    let work = transaction(async {
        assert_eq!(tokio::spawn(inherit(cached())).await.unwrap(), None);
        rig.a.spawn(|node| inherit(async move { node.save(1, "held").await })).await.unwrap()?;
        assert_eq!(
            rig.a.spawn_read(1).await.unwrap(),
            Some(1),
            "the write waits for the scope's end"
        );
        committed(Ok::<_, DbError>(()))
    });
    rig.a.cache.scope(work).await.unwrap();
    rig.assert_converged(1).await;
}

#[tokio::test]
async fn a_task_that_outlives_the_body_reads_as_any_other() {
    let (rig, (ended, wait)) =
        (Rig::racing(Mode::Both).await, tokio::sync::oneshot::channel::<()>());
    let mut task = None;
    let build = async || {
        task =
            Some(rig.a.spawn(|node| inherit(async move { (wait.await, node.version(1).await) })));
        rig.db.row(1)
    };
    rig.a.cache.scope(USERS.get_or_load(1, build)).await;
    drop(ended);
    assert_eq!((task.unwrap().await.unwrap().1, rig.db.loads()), (Some(1), 0));
}

in_modes!(#[tokio::test(start_paused = true)] an_entry_follows_a_row_of_another_cache: l1_only, l2_only, both);
async fn an_entry_follows_a_row_of_another_cache(mode: Mode) {
    let (outer, inner) = (Rig::paused(Mode::Both).await, Rig::paused(mode).await);
    let (own, both) =
        (
            &outer.a,
            async || Ok([rows(&outer.a, 1..2).await?, rows(&inner.b, 1..2).await?].concat()),
        );
    let read = async || {
        let middle = || own.cache.scope(VIEWS.get_or_load(5, &both));
        own.cache.scope(VIEWS.get_or_load(6, middle)).await
    };
    let expected = || Ok::<_, DbError>([truth(&outer, 1..2)?, truth(&inner, 1..2)?].concat());
    for (round, writer) in [&inner.a, &outer.b, &inner.b].into_iter().enumerate() {
        assert_eq!(read().await, expected());
        pass(5_000).await;
        assert_eq!(read().await, expected());
        assert_eq!(builds(&outer, Mode::Both, VIEWS.name()), 2 * (round as u64 + 1));
        writer.save(1, "changed").await.unwrap();
    }
    if mode != Mode::L1Only {
        assert_eq!(read().await, expected());
        inner.b.faults.hold_messages();
        inner.a.save(1, "unheard").await.unwrap();
        pass(1_001).await;
    }
    assert_eq!(read().await, expected());
    inner.b.cache.shutdown().await;
    inner.db.put(1, "after the shutdown");
    assert_eq!(read().await, expected());
}
