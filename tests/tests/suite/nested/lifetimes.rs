//! An entry ends with the first of its parts, and the settings that deal in time respect that.

use mtc_runtime::{Region, cached_read, detect_stale};
use mtc_tests::{DbError, Mode, Node, Rig, User, in_modes, pass};
use std::time::Duration;

use super::{Versions, builds, page, rows, truth};

const SECOND: Duration = Duration::from_secs(1);

static BRIEF: Region<(), User> = Region::new("brief row").ttl(Duration::from_secs(10));

/// Nothing invalidates it.
async fn brief(node: &Node) -> Result<Versions, DbError> {
    let row = node.cache.scope(BRIEF.get_or_load((), || node.db.select(1))).await?;
    Ok(vec![row.map(|row| row.version)])
}

async fn over(region: &'static Region<(), Versions>, node: &Node) -> Result<Versions, DbError> {
    node.cache.scope(region.get_or_load((), || brief(node))).await
}

in_modes!(#[tokio::test(start_paused = true)] an_entry_ends_with_its_part_however_often_it_is_read: l1_only, l2_only, both);
async fn an_entry_ends_with_its_part_however_often_it_is_read(mode: Mode) {
    static PLAIN: Region<(), Versions> = Region::new("plain view");
    static SLIDING: Region<(), Versions> = Region::new("sliding view").sliding_ttl(true);
    for region in [&PLAIN, &SLIDING] {
        let rig = Rig::paused_with(mode, |builder| builder.ttl_jitter(0.0)).await;
        brief(&rig.a).await.unwrap();
        rig.db.put(1, "changed");
        pass(6_000).await;
        for node in [&rig.a, &rig.b, &rig.a, &rig.b] {
            assert_eq!(over(region, node).await, Ok(vec![Some(1)]));
            pass(1_000).await;
        }
        assert_eq!(builds(&rig, mode, region.name()), 1);
        for node in [&rig.b, &rig.a] {
            assert_eq!(over(region, node).await, Ok(vec![Some(2)]));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_part_that_leaves_l1_takes_no_entry_with_it() {
    let rig = Rig::paused_with(Mode::Both, |builder| builder.l1_ttl(SECOND).l1_capacity(1)).await;
    for _ in 0..5 {
        assert_eq!(page(&rig.a).await, truth(&rig, 0..6));
        pass(5_000).await;
    }
    assert_eq!(builds(&rig, Mode::Both, super::PAGES.name()), 1);
}

in_modes!(#[tokio::test(start_paused = true)] a_refresh_reloads_the_parts_that_are_about_to_end: l1_only, l2_only, both);
async fn a_refresh_reloads_the_parts_that_are_about_to_end(mode: Mode) {
    static AHEAD: Region<(), Versions> =
        Region::new("refreshed view").refresh_ahead(Duration::from_secs(3));
    let rig = Rig::paused_with(mode, |builder| builder.ttl_jitter(0.0)).await;
    for _ in 0..24 {
        over(&AHEAD, &rig.a).await.unwrap();
        pass(500).await;
    }
    let stats = rig.a.cache.stats().region(AHEAD.name());
    assert_eq!((stats.loads(), stats.refreshes, rig.db.loads()), (2, 1, 2));
}

in_modes!(#[tokio::test(start_paused = true)] a_stale_part_is_reported_and_stored_in_no_entry: l1_only, l2_only, both);
async fn a_stale_part_is_reported_and_stored_in_no_entry(mode: Mode) {
    static FRESH: Region<(), Versions> = Region::new("fresh view").stale_if_error(Duration::ZERO);
    let rig = Rig::paused_with(mode, |builder| builder.stale_if_error(60 * SECOND)).await;
    brief(&rig.a).await.unwrap();
    pass(11_000).await;
    rig.db.fail(true);
    let read = || detect_stale(over(&FRESH, &rig.a));
    let stale = || (Ok(vec![Some(1)]), true);
    assert_eq!(tokio::join!(read(), read()), (stale(), stale()));
    assert_eq!(read().await, stale());
    rig.db.fail(false);
    rig.db.put(1, "changed");
    pass(5_000).await;
    assert_eq!(read().await, (Ok(vec![Some(2)]), false));
}

in_modes!(#[tokio::test(start_paused = true)] an_entry_is_a_stale_answer_until_a_part_is_written: l1_only, both);
async fn an_entry_is_a_stale_answer_until_a_part_is_written(mode: Mode) {
    static KEPT: Region<(), Versions> =
        Region::new("kept view").stale_if_error(Duration::from_secs(60));
    let rig = Rig::paused(mode).await;
    over(&KEPT, &rig.a).await.unwrap();
    pass(11_000).await;
    rig.db.fail(true);
    for _ in 0..2 {
        assert_eq!(detect_stale(over(&KEPT, &rig.a)).await, (Ok(vec![Some(1)]), true));
        pass(6_000).await;
    }
    rig.b.cache.scope(BRIEF.invalidate(())).await;
    assert_eq!(over(&KEPT, &rig.a).await, Err(DbError));
}

#[tokio::test(start_paused = true)]
async fn min_version_takes_no_part_from_the_cache() {
    static CARDS: Region<(), Versions> =
        Region::new("versioned view").version(|all| all[0].unwrap());

    #[cached_read(CARDS, key = (), min_version = least, cache = node.cache, skip(node))]
    async fn card(node: &Node, least: Option<i64>) -> Result<Versions, DbError> {
        rows(node, 1..2).await
    }

    let rig = Rig::paused(Mode::Both).await;
    card(&rig.b, None).await.unwrap();
    rig.b.faults.hold_messages();
    rig.a.faults.fail_writes(true);
    rig.a.save(1, "pending").await.unwrap();
    for _ in 0..2 {
        assert_eq!(card(&rig.b, Some(2)).await, Ok(vec![Some(2)]));
    }
    assert_eq!(rig.b.cache.stats().region(CARDS.name()).l2_stores_accepted, 2);
}

in_modes!(#[tokio::test(start_paused = true)] an_audit_compares_with_the_database_and_knows_the_writes_of_parts: l1_only, both);
async fn an_audit_compares_with_the_database_and_knows_the_writes_of_parts(mode: Mode) {
    static AUDITED: Region<(), Versions> = Region::new("audited view").audit(1.0);
    for is_reported in [true, false] {
        let rig = Rig::paused(mode).await;
        let read = || rig.a.cache.scope(AUDITED.get_or_load((), || rows(&rig.a, 1..2)));
        read().await.unwrap();
        rig.db.put(1, "changed");
        assert_eq!(read().await, Ok(vec![Some(1)]));
        if is_reported {
            rig.b.cache.scope(mtc_tests::USERS.invalidate(1)).await;
        }
        pass(10_000).await;
        assert_eq!(
            rig.a.cache.stats().region(AUDITED.name()).audits_mismatched,
            u64::from(!is_reported)
        );
    }
}

in_modes!(#[tokio::test(start_paused = true)] a_stale_part_leaves_the_stale_answers_above_it: l1_only, l2_only, both);
async fn a_stale_part_leaves_the_stale_answers_above_it(mode: Mode) {
    let rig = Rig::paused_with(mode, |builder| builder.stale_if_error(600 * SECOND)).await;
    let build =
        async || super::section(&rig.a, 0).await.and(rig.db.select(1).await.map(|_| vec![Some(7)]));
    let read = || detect_stale(rig.a.cache.scope(super::PAGES.get_or_load((), build)));
    for id in 0..3 {
        rig.db.put(id, "there");
    }
    assert_eq!(read().await, (Ok(vec![Some(7)]), false));
    rig.db.fail(true);
    for _ in 0..3 {
        pass(if mode == Mode::L1Only { 61_000 } else { 301_000 } / 2).await;
        assert_eq!(read().await.0, Ok(vec![Some(7)]));
    }
}
