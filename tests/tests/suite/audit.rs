//! `audit` and `reconcile`

use futures_util::future::join_all;
use mtc_runtime::{Region, Tag, cache_update, cached_read, l2::CommandKind};
use mtc_tests::{At, DbError, Mode, Node, Point, Rig, USERS, User, in_modes, pass, until};
use sqlx::SqlitePool;
use std::time::Duration;

/// Longer than any verdict takes.
const VERDICT: u64 = 10_000;

/// Row 1 is cached, and every hit is audited.
async fn audited(mode: Mode) -> Rig {
    let rig = Rig::paused_with(mode, |builder| builder.audit(1.0)).await;
    rig.a.version(1).await;
    pass(11_000).await;
    rig
}

/// Matched, mismatched and inconclusive.
fn verdicts(node: &Node) -> [u64; 3] {
    let stats = node.stats();
    [stats.audits_matched, stats.audits_mismatched, stats.audits_inconclusive]
}

#[tokio::test]
async fn an_update_that_bypassed_the_cache_is_found_and_repaired() {
    static NAMES: Region<i64, String> = Region::new("name").audit(1.0);
    #[cached_read(NAMES, key = id, skip(db))]
    async fn name(db: &SqlitePool, id: i64) -> sqlx::Result<String> {
        sqlx::query_scalar("SELECT name FROM users WHERE id = ?").bind(id).fetch_one(db).await
    }
    let db = SqlitePool::connect("sqlite::memory:").await.unwrap();
    let run = async |sql| sqlx::raw_sql(sql).execute(&db).await.unwrap();
    run("CREATE TABLE users (id, name); INSERT INTO users VALUES (1, 'Ada')").await;
    let brief = Duration::from_millis(50);
    let rig =
        Rig::on_redis(Mode::Both, |builder| builder.settle(brief).replay_interval(brief)).await;
    let read = async |node: &Node| node.cache.scope(name(&db, 1)).await.unwrap();
    assert_eq!([read(&rig.a).await, read(&rig.a).await, read(&rig.b).await], ["Ada"; 3]);

    run("UPDATE users SET name = 'Grace'").await;
    assert_eq!(read(&rig.a).await, "Ada");
    let stats = || rig.a.cache.stats().region("name");
    until("the mismatch", || stats().audits_mismatched == 1).await;
    assert_eq!(stats().consistency(), Some(0.5));
    rig.messages_through().await;
    assert_eq!([read(&rig.a).await, read(&rig.b).await], ["Grace"; 2]);
}

in_modes!(#[tokio::test(start_paused = true)] unseen_updates_inserts_and_deletes_are_mismatches: l1_only, l2_only, both);
async fn unseen_updates_inserts_and_deletes_are_mismatches(mode: Mode) {
    let rig = audited(mode).await;
    rig.a.save(3, "doomed").await.unwrap();
    rig.a.save(4, "right").await.unwrap();
    rig.a.version(2).await;
    pass(11_000).await;
    rig.db.put(1, "unseen");
    rig.db.put(2, "unseen");
    rig.db.delete(3).await.unwrap();
    let ids = async || {
        Vec::from_iter(rig.a.find_all(&[1, 2, 3, 4]).await.unwrap().iter().map(|row| row.id))
    };
    assert_eq!([ids().await, ids().await], [[1, 3, 4]; 2]);
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [2, 6, 0]);
    for id in 1..5 {
        rig.assert_converged(id).await;
    }
}

in_modes!(#[tokio::test(start_paused = true)] a_write_on_its_way_is_no_mismatch: l1_only, l2_only, both);
async fn a_write_on_its_way_is_no_mismatch(mode: Mode) {
    for write in 0..3 {
        let rig = audited(mode).await;
        let committed = rig.db.hold(Point::Committed);
        let writer = rig.b.spawn(async move |node| match write {
            0 => drop(node.save(1, "new").await),
            1 => drop(node.touch(1).await),
            _ => {
                node.db.upsert(1, "imported").await.unwrap();
                node.cache.scope(USERS.clear()).await;
            }
        });
        committed.reached().await;
        assert_eq!(rig.a.version(1).await, Some(1));
        pass(4_900).await;
        committed.open();
        writer.await.unwrap();
        pass(VERDICT).await;
        assert_eq!(verdicts(&rig.a), [0, 0, 1]);
    }
}

in_modes!(#[tokio::test(start_paused = true)] a_write_of_a_tag_is_no_mismatch: l1_only, l2_only, both);
async fn a_write_of_a_tag_is_no_mismatch(mode: Mode) {
    static ROW: Tag<i64> = Tag::new("row");
    #[cached_read(USERS, key = id, skip(node), cache = node.cache, tags = [ROW.of(ret.id)])]
    async fn tagged(node: &Node, id: i64) -> Option<User> {
        node.db.row(id)
    }
    let rig = Rig::paused_with(mode, |builder| builder.audit(1.0)).await;
    tagged(&rig.a, 1).await;
    rig.db.put(1, "new");
    tagged(&rig.a, 1).await;
    rig.b.cache.scope(ROW.invalidate(1)).await;
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_may_not_have_heard_raises_no_alarm() {
    let rig = audited(Mode::Both).await;
    rig.a.faults.hold_messages();
    rig.b.touch(1).await.unwrap();
    assert_eq!(rig.a.version(1).await, Some(1));
    rig.a.faults.partition(true);
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [0, 0, 1]);
}

in_modes!(#[tokio::test(start_paused = true)] a_replica_that_is_behind_raises_no_alarm: l1_only, l2_only, both);
async fn a_replica_that_is_behind_raises_no_alarm(mode: Mode) {
    let rig = audited(mode).await;
    let old = [rig.db.row(1).unwrap(), rig.db.put(2, "doomed")];
    rig.a.save(1, "new").await.unwrap();
    rig.a.delete(2).await.unwrap();
    old.into_iter().for_each(|row| rig.db.restore(row));
    assert_eq!((rig.a.version(1).await, rig.a.version(2).await), (Some(2), None));
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [0, 0, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn heavy_writes_raise_no_false_alarm() {
    let rig =
        Rig::on_redis(Mode::Both, |builder| builder.audit(1.0).settle(Duration::from_secs(2)))
            .await;
    let client = |(number, node): (u64, &Node)| {
        node.spawn(async move |node| {
            let mut random = fastrand::Rng::with_seed(number);
            for _ in 0..1_500 {
                match (random.u8(..10), random.i64(0..8)) {
                    (0..2, id) => drop(node.save(id, "saved").await),
                    (2, id) => drop(node.touch(id).await),
                    (3, id) => drop(node.delete(id).await),
                    (_, id) => drop(node.find(id).await),
                }
            }
        })
    };
    join_all((0..8).zip([&rig.a, &rig.b].repeat(4)).map(client))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    // Verdicts come in order, so that on a real mismatch is the last.
    for (id, node) in [(8, &rig.a), (9, &rig.b)] {
        node.version(id).await;
        rig.db.put(id, "unseen");
        node.version(id).await;
    }
    for node in [&rig.a, &rig.b] {
        until("the last verdict", || node.stats().audits_mismatched > 0).await;
        let [matched, mismatched, inconclusive] = verdicts(node);
        assert!(matched > 100 && inconclusive > 0, "{matched} and {inconclusive} prove nothing");
        assert_eq!(mismatched, 1);
    }
}

in_modes!(#[tokio::test(start_paused = true)] the_fraction_is_kept_and_a_failed_audit_is_unseen: l1_only, l2_only, both);
async fn the_fraction_is_kept_and_a_failed_audit_is_unseen(mode: Mode) {
    let rig = Rig::paused_with(mode, |builder| builder.audit(0.1).seed(7)).await;
    rig.a.version(1).await;
    rig.db.fail(true);
    for _ in 0..2_000 {
        assert_eq!(rig.a.version(1).await, Some(1));
    }
    assert!((160..240).contains(&rig.db.loads()), "{} loads", rig.db.loads());
    assert_eq!(rig.a.stats().consistency(), None);
}

#[tokio::test(start_paused = true)]
async fn a_method_that_cannot_say_none_keeps_its_own_outcome() {
    #[cached_read(USERS, key = id, skip(node), cache = node.cache, background)]
    async fn required(node: Node, id: i64) -> Result<User, DbError> {
        pass(1_000).await;
        node.db.row(id).ok_or(DbError)
    }
    let rig = Rig::paused_with(Mode::Both, |builder| {
        builder.audit(1.0).load_deadline(Duration::from_millis(1))
    })
    .await;
    rig.a.version(2).await;
    assert_eq!(required(rig.a.clone(), 2).await, Err(DbError));
    let row = rig.db.put(2, "unseen");
    assert_eq!(required(rig.a.clone(), 2).await, Ok(row));
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_local_only_region_is_audited_if_it_says_so() {
    static COMPARED: Region<i64, User> = Region::local_only("compared").audit(1.0);
    static OPAQUE: Region<i64, User> = Region::local_only("opaque");
    let rig = Rig::paused_with(Mode::Both, |builder| builder.audit(1.0)).await;
    for (region, audits) in [(&COMPARED, 1), (&OPAQUE, 0)] {
        for _ in 0..2 {
            rig.a.cache.scope(region.get_or_load(1, || rig.db.select(1))).await.unwrap();
        }
        assert_eq!(rig.a.cache.stats().region(region.name()).audits_matched, audits);
    }
}

in_modes!(#[tokio::test(start_paused = true)] reconciling_names_the_wrong_keys_and_loads_only_cached_ones: l1_only, l2_only, both);
async fn reconciling_names_the_wrong_keys_and_loads_only_cached_ones(mode: Mode) {
    let rig = Rig::paused(mode).await;
    for id in 2..12 {
        rig.a.save(id, "row").await.unwrap();
    }
    rig.db.put(3, "unseen");
    rig.db.put(7, "unseen");
    let reconciling = rig.b.spawn(async |node| {
        let mut wrong = Vec::new();
        let end = USERS.reconcile(0..100, 4, |id| node.find(id), |id| wrong.push(id));
        let end = node.cache.scope(end).await;
        wrong.sort_unstable();
        (wrong, end.done, end.failed, end.mismatches)
    });
    assert_eq!(reconciling.await.unwrap(), (vec![3, 7], 100, 0, 2));
    assert_eq!((rig.db.loads(), verdicts(&rig.b)), (10, [8, 2, 0]));
    rig.assert_converged(3).await;
}

#[tokio::test(start_paused = true)]
async fn reconciling_counts_what_it_could_not_check_and_ends_with_the_cache() {
    let rig = Rig::paused(Mode::Both).await;
    let reconcile = || rig.a.cache.scope(USERS.reconcile([1, 2], 1, |id| rig.a.find(id), drop));
    rig.a.version(1).await;
    rig.db.fail(true);
    assert_eq!(reconcile().await.failed, 1);
    rig.db.fail(false);
    rig.db.put(1, "unseen");
    let (end, ()) = tokio::join!(reconcile(), async {
        pass(100).await;
        rig.a.cache.shutdown().await;
    });
    assert_eq!((end.done, end.mismatches), (2, 0));
    rig.b.faults.partition(true);
    assert_eq!(
        rig.b.cache.scope(USERS.reconcile([1, 2], 1, |id| rig.b.find(id), drop)).await.failed,
        2
    );
}

#[tokio::test(start_paused = true)]
async fn a_difference_that_a_resync_leaves_in_doubt_is_reported_and_repaired() {
    let rig = audited(Mode::Both).await;
    rig.db.put(1, "unseen");
    let reconciling = rig.a.cache.scope(USERS.reconcile([1], 1, |id| rig.a.find(id), drop));
    let (end, ()) = tokio::join!(reconciling, async {
        pass(1_000).await;
        rig.a.faults.break_subscription();
    });
    assert_eq!((end.mismatches, end.inconclusive), (0, 1));
    rig.assert_converged(1).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_that_others_are_looking_up_is_reconciled_too() {
    let rig = Rig::paused(Mode::L2Only).await;
    rig.a.version(1).await;
    rig.db.put(1, "unseen");
    let behind_another = async |id| {
        let looked = rig.a.faults.hold(At::After(CommandKind::Read));
        let other = rig.a.spawn_read(id);
        looked.reached().await;
        let (row, ..) = tokio::join!(
            rig.a.find(id),
            async {
                pass(1).await;
                looked.open()
            },
            other
        );
        row
    };
    assert_eq!(
        rig.a.cache.scope(USERS.reconcile([1], 1, behind_another, drop)).await.mismatches,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn audits_are_bounded_in_the_background_and_by_the_deadline() {
    #[cached_read(USERS, key = id, skip(node), cache = node.cache, background)]
    async fn detached(node: Node, id: i64) -> Option<User> {
        node.db.select(id).await.unwrap();
        std::future::pending().await
    }
    let rig = Rig::paused_with(Mode::Both, |builder| {
        builder.audit(1.0).load_deadline(Duration::from_millis(50))
    })
    .await;
    rig.a.find_all(&[1, 2]).await.unwrap();
    for _ in 0..100 {
        assert_eq!(detached(rig.a.clone(), 1).await, rig.db.row(1));
    }
    pass(1).await;
    assert_eq!(rig.db.loads(), 1 + 8);
    let _hung = rig.db.hold(Point::Loaded);
    assert_eq!(tokio::time::timeout(Duration::from_millis(51), rig.a.version(2)).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_sampled_as_a_whole() {
    let rig = Rig::paused_with(Mode::Both, |builder| builder.audit(0.1).seed(7)).await;
    for _ in 0..200 {
        rig.a.find_all(&Vec::from_iter(0..50)).await.unwrap();
    }
    assert!((10..35).contains(&rig.db.loads()), "{} loads", rig.db.loads());
    assert_eq!(rig.a.stats().l1_hits, 50 * 199);
    assert_eq!(rig.a.stats().audits_matched, 50 * (rig.db.loads() as u64 - 1));
}

#[tokio::test(start_paused = true)]
async fn a_replicas_lag_counts_from_a_slow_writes_commit() {
    #[cache_update(USERS, key = id, cache = node.cache)]
    async fn save_slowly(node: &Node, id: i64) -> User {
        pass(4_000).await;
        node.db.put(id, "new")
    }
    let rig = audited(Mode::Both).await;
    let old = rig.db.row(1).unwrap();
    save_slowly(&rig.a, 1).await;
    rig.db.restore(old);
    pass(4_000).await;
    rig.a.version(1).await;
    pass(VERDICT).await;
    assert_eq!(verdicts(&rig.a), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_difference_in_doubt_does_not_mask_a_later_mismatch() {
    let rig = audited(Mode::Both).await;
    rig.db.put(1, "unseen");
    rig.a.version(1).await;
    rig.a.faults.break_subscription();
    pass(1_000).await;
    let end = rig.a.cache.scope(USERS.reconcile([1], 1, |id| rig.a.find(id), drop)).await;
    assert_eq!((end.mismatches, verdicts(&rig.a)), (1, [0, 1, 1]));
}
