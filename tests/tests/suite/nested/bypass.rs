//! Parts that Redis knows nothing of.

use mtc_runtime::{EntryState, Region, cache_evict, cached_batch, cached_read, transaction};
use mtc_tests::{DbError, Mode, Node, Rig, USERS, User, in_modes};

use super::{Versions, assert_seen, builds, rows, truth};

static VIEWS: Region<(), Versions> = Region::new("view of a bypass");

async fn view(
    node: &Node,
    part: impl AsyncFnOnce(&Node) -> Result<Option<User>, DbError>,
) -> Result<Versions, DbError> {
    let build = async || Ok(vec![part(node).await?.map(|row| row.version)]);
    node.cache.scope(VIEWS.get_or_load((), build)).await
}

#[cached_read(USERS, key = 1, when = false, cache = node.cache, skip(node))]
async fn never_cached(node: &Node) -> Result<Option<User>, DbError> {
    node.db.select(1).await
}

#[cache_evict(USERS, key = 7, cache = node.cache)]
async fn in_a_write(node: &Node) -> Result<Option<User>, DbError> {
    node.find(1).await
}

async fn in_a_transaction(node: &Node) -> Result<Option<User>, DbError> {
    transaction(node.find(1)).await
}

async fn too_large(node: &Node) -> Result<Option<User>, DbError> {
    node.find(1).await
}

in_modes!(#[tokio::test] an_entry_stays_in_l1_and_follows_the_writes_all_the_same: l1_only, l2_only, both);
async fn an_entry_stays_in_l1_and_follows_the_writes_all_the_same(mode: Mode) {
    async fn check(
        mode: Mode,
        name: &str,
        part: impl AsyncFn(&Node) -> Result<Option<User>, DbError>,
    ) {
        let rig = Rig::on_redis(mode, |builder| Rig::patient(builder).max_value_size(100)).await;
        for _ in 0..2 {
            rig.a.save(1, name).await.unwrap();
            rig.messages_through().await;
            assert_seen(&rig, async |node| view(node, &part).await, 1..2).await;
        }
        let expected = [(Mode::L1Only, 2), (Mode::Both, 4), (Mode::L2Only, 8)];
        assert!(expected.contains(&(mode, builds(&rig, mode, VIEWS.name()))));
        assert_ne!(rig.a.cache.scope(VIEWS.inspect(())).await.unwrap().l2.state, EntryState::Value);
    }
    check(mode, "short", never_cached).await;
    check(mode, "short", in_a_write).await;
    check(mode, "short", in_a_transaction).await;
    check(mode, &"long".repeat(100), too_large).await;
}

#[tokio::test]
async fn nothing_from_a_local_only_region_reaches_redis_at_any_depth() {
    static SECRETS: Region<i64, String> = Region::local_only("nested secret");
    static LEVELS: Region<u8, String> = Region::new("level");

    async fn level(node: &Node, depth: u8) -> String {
        let build = async || match depth {
            0 => SECRETS.get_or_load(1, async || node.db.row(1).unwrap().name).await,
            _ => Box::pin(level(node, depth - 1)).await,
        };
        node.cache.scope(LEVELS.get_or_load(depth, build)).await
    }

    let rig = Rig::racing(Mode::Both).await;
    for secret in ["hunter2", "hunter3"] {
        rig.db.put(1, secret);
        rig.a.cache.scope(SECRETS.invalidate(1)).await;
        rig.messages_through().await;
        // The lower levels are hits when the upper ones are built.
        for (node, depth) in [(&rig.a, 0), (&rig.a, 2), (&rig.b, 2), (&rig.b, 2)] {
            assert_eq!(level(node, depth).await, secret);
        }
    }
    assert_eq!(rig.a.cache.stats().region("level").unshared_loads, 6);
    for key in rig.redis().entry_keys() {
        let stored: Vec<u8> = rig.redis().ask(&format!("GET {key}"));
        assert!(!String::from_utf8_lossy(&stored).contains("hunter"));
    }
}

in_modes!(#[tokio::test] a_read_that_fails_or_is_dropped_is_a_dependency_too: l1_only, both);
async fn a_read_that_fails_or_is_dropped_is_a_dependency_too(mode: Mode) {
    let rig = Rig::racing(mode).await;
    let forgiving =
        async |node: &Node| view(node, async |node| Ok(node.find(2).await.unwrap_or(None))).await;
    rig.db.fail(true);
    assert_eq!(forgiving(&rig.b).await, Ok(vec![None]));
    rig.db.fail(false);
    rig.a.save(2, "new").await.unwrap();
    assert_seen(&rig, forgiving, 2..3).await;

    rig.a.cache.scope(VIEWS.invalidate(())).await;
    let held = rig.db.hold(mtc_tests::Point::Loaded);
    let impatient = view(&rig.a, async |node| {
        tokio::select! { row = node.find(3) => row, () = held.reached() => Ok(None) }
    });
    assert_eq!(impatient.await, Ok(vec![None]));
    rig.a.save(3, "new").await.unwrap();
    assert_seen(&rig, async |node| view(node, async |node| node.find(3).await).await, 3..4).await;
}

in_modes!(#[tokio::test] what_a_read_refuses_to_cache_is_in_no_entry: l1_only, l2_only, both);
async fn what_a_read_refuses_to_cache_is_in_no_entry(mode: Mode) {
    #[cached_read(USERS, key = 1, when = ret.name == "final", cache = node.cache, skip(node))]
    async fn once_final(node: &Node) -> Result<Option<User>, DbError> {
        node.db.select(1).await
    }

    let (rig, closed) = (Rig::racing(mode).await, Rig::racing(Mode::L1Only).await.a);
    closed.cache.shutdown().await;
    let closed = Node { db: rig.db.clone(), ..closed };
    for _ in 0..2 {
        rig.db.put(1, "draft");
        assert_eq!(view(&rig.a, once_final).await, truth(&rig, 1..2));
        rig.db.put(1, "draft");
        assert_eq!(view(&rig.a, async |_| closed.find(1).await).await, truth(&rig, 1..2));
    }
}

in_modes!(#[tokio::test] the_body_of_a_read_that_bypasses_the_cache_asks_the_database: l1_only, both);
async fn the_body_of_a_read_that_bypasses_the_cache_asks_the_database(mode: Mode) {
    #[cached_read(VIEWS, key = (), when = false, cache = node.cache, skip(node))]
    async fn fresh(node: &Node) -> Result<Versions, DbError> {
        rows(node, 1..2).await
    }

    let rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    rig.db.put(1, "behind the cache's back");
    assert_eq!(fresh(&rig.a).await, truth(&rig, 1..2));
}

in_modes!(#[tokio::test] a_body_that_hands_on_a_read_of_its_own_key_is_stored_as_usual: l1_only, l2_only, both);
async fn a_body_that_hands_on_a_read_of_its_own_key_is_stored_as_usual(mode: Mode) {
    #[cached_read(USERS, key = id, cache = node.cache, skip(node))]
    async fn one(node: &Node, id: i64) -> Result<Option<User>, DbError> {
        node.find(id).await
    }

    #[cached_batch(USERS, keys = ids, row_key = ret.id, cache = node.cache, skip(node))]
    async fn each(node: &Node, ids: &[i64]) -> Result<Vec<User>, DbError> {
        let mut found = Vec::new();
        for id in ids {
            found.extend(one(node, *id).await?);
        }
        Ok(found)
    }

    let rig = Rig::racing(mode).await;
    rig.db.put(2, "second");
    one(&rig.a, 0).await.unwrap();
    assert_eq!(each(&rig.a, &[1, 2, 3]).await.unwrap().len(), 2);
    // The rows of the batch do not depend on each other, and writes still store theirs.
    rig.a.save(1, "changed").await.unwrap();
    assert_seen(&rig, async |node| rows(node, 0..4).await, 0..4).await;
    assert_eq!(rig.db.loads(), 4);
}

in_modes!(#[tokio::test] a_row_that_is_built_from_another_of_its_batch_depends_on_it: l1_only, both);
async fn a_row_that_is_built_from_another_of_its_batch_depends_on_it(mode: Mode) {
    /// Each row takes the name of row 1.
    #[cached_batch(USERS, keys = ids, row_key = ret.id, cache = node.cache, skip(node))]
    async fn family(node: &Node, ids: &[i64]) -> Result<Vec<User>, DbError> {
        let first = node.find(1).await?.unwrap();
        Ok(ids.iter().map(|&id| User { id, ..first.clone() }).collect())
    }

    let rig = Rig::racing(mode).await;
    family(&rig.a, &[1, 2]).await.unwrap();
    rig.a.save(1, "changed").await.unwrap();
    assert_eq!(family(&rig.a, &[2]).await.unwrap()[0].name, "changed");
}

in_modes!(#[tokio::test] a_batch_that_hands_rows_on_depends_on_whatever_else_it_reads: l1_only, l2_only, both);
async fn a_batch_that_hands_rows_on_depends_on_whatever_else_it_reads(mode: Mode) {
    /// No row is shown while row 9 is there.
    #[cached_batch(USERS, keys = ids, row_key = ret.id, cache = node.cache, skip(node))]
    async fn shown(node: &Node, ids: &[i64]) -> Result<Vec<User>, DbError> {
        let mut found = Vec::new();
        for id in ids {
            let is_shown = node.find(9).await?.is_none();
            found.extend(node.find(*id).await?.filter(|_| is_shown));
        }
        Ok(found)
    }

    for ids in [[1, 2], [1, 9]] {
        let rig = Rig::racing(mode).await;
        assert_eq!(shown(&rig.a, &ids).await.unwrap().len(), 1);
        rig.a.save(9, "there").await.unwrap();
        assert_eq!(shown(&rig.a, &[1]).await.unwrap(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_stays_in_l1_is_kept_from_a_lagging_replica_too() {
    #[cached_read(USERS, key = 1, cache = node.cache, skip(node))]
    async fn unshared(node: &Node) -> Result<Option<User>, DbError> {
        transaction(node.find(7)).await?;
        node.db.select(1).await
    }

    let rig = Rig::paused(Mode::Both).await;
    let (old, new) = (rig.db.row(1).unwrap(), rig.db.put(1, "new"));
    rig.a.cache.scope(USERS.update(1, new.clone())).await;
    for row in [old, new] {
        rig.db.restore(row.clone());
        assert_eq!(unshared(&rig.a).await, Ok(Some(row)));
    }
}
