//! Whatever invalidates a part invalidates the whole, and nothing else does.

use mtc_runtime::{
    DependencyKind, EntryState, Region, Tag, cache_update, cached_batch, cached_read,
};
use mtc_tests::{DbError, Mode, Node, Rig, USERS, User, in_modes};

use super::{PAGES, SECTIONS, Versions, assert_seen, builds, page, rows, section, truth};

in_modes!(#[tokio::test] every_kind_of_write_is_seen_two_levels_up: l1_only, l2_only, both);
async fn every_kind_of_write_is_seen_two_levels_up(mode: Mode) {
    let rig = Rig::racing(mode).await;
    let seen = || assert_seen(&rig, page, 0..6);
    seen().await;
    rig.a.save(1, "updated").await.unwrap();
    seen().await;
    rig.a.save(4, "was missing").await.unwrap();
    seen().await;
    rig.a.touch(4).await.unwrap();
    seen().await;
    rig.a.delete(1).await.unwrap();
    seen().await;
    rig.db.put(5, "cleared");
    rig.a.cache.scope(USERS.clear()).await;
    seen().await;
    for clears in [false, true] {
        let before = builds(&rig, mode, PAGES.name());
        rig.a
            .cache
            .scope(async {
                if clears { SECTIONS.clear().await } else { SECTIONS.invalidate(1).await }
            })
            .await;
        seen().await;
        assert_eq!(builds(&rig, mode, PAGES.name()), before + 1);
    }
}

in_modes!(#[tokio::test] only_the_entries_above_a_row_are_built_again: l1_only, l2_only, both);
async fn only_the_entries_above_a_row_are_built_again(mode: Mode) {
    let rig = Rig::racing(mode).await;
    let counts =
        || (rig.db.loads(), builds(&rig, mode, SECTIONS.name()), builds(&rig, mode, PAGES.name()));
    assert_seen(&rig, page, 0..6).await;
    assert_eq!(counts(), (6, 2, 1));
    rig.a.save(1, "updated").await.unwrap();
    assert_seen(&rig, page, 0..6).await;
    assert_eq!(counts(), (6, 3, 2));
    // This time the other node builds them.
    rig.a.save(1, "again").await.unwrap();
    rig.messages_through().await;
    assert_eq!(page(&rig.b).await, truth(&rig, 0..6));
    assert_seen(&rig, page, 0..6).await;
    assert_eq!(counts(), (6, 4, 3));
}

static GROUP: Tag<i64> = Tag::new("group of rows");
static GROUPED: Region<i64, User> = Region::new("grouped row");
static VIEWS: Region<u8, Versions> = Region::new("view");

#[cached_read(GROUPED, key = id, tags = [GROUP.of(id), GROUP.of(100 + ret.id)], cache = node.cache, skip(node))]
async fn grouped(node: &Node, id: i64) -> Result<Option<User>, DbError> {
    node.db.select(id).await
}

#[cached_read(VIEWS, key = 0, cache = node.cache, skip(node))]
async fn tagged_view(node: &Node) -> Result<Versions, DbError> {
    Ok(vec![grouped(node, 1).await?.map(|row| row.version)])
}

in_modes!(#[tokio::test] a_tag_of_a_part_is_a_tag_of_the_whole: l1_only, l2_only, both);
async fn a_tag_of_a_part_is_a_tag_of_the_whole(mode: Mode) {
    let rig = Rig::racing(mode).await;
    // The part is a hit the first time, and loaded from then on.
    grouped(&rig.a, 1).await.unwrap();
    for tag in [1, 101, 1] {
        assert_seen(&rig, tagged_view, 1..2).await;
        rig.db.put(1, "changed");
        rig.a.cache.scope(GROUP.invalidate(tag)).await;
    }
    assert_seen(&rig, tagged_view, 1..2).await;
    assert_eq!(builds(&rig, mode, VIEWS.name()), 4);
}

in_modes!(#[tokio::test] each_row_of_a_nested_batch_counts: l1_only, l2_only, both);
async fn each_row_of_a_nested_batch_counts(mode: Mode) {
    #[cached_read(VIEWS, key = 1, cache = node.cache, skip(node))]
    async fn listed(node: &Node) -> Result<Versions, DbError> {
        let found = node.find_all(&[0, 1, 2]).await?;
        Ok((0..3).map(|id| found.iter().find(|row| row.id == id).map(|row| row.version)).collect())
    }

    let rig = Rig::racing(mode).await;
    rig.a.version(2).await;
    for id in [1, 2, 0] {
        assert_seen(&rig, listed, 0..3).await;
        rig.a.save(id, "changed").await.unwrap();
    }
    assert_seen(&rig, listed, 0..3).await;
    assert_eq!((rig.db.loads(), builds(&rig, mode, VIEWS.name())), (2, 4));
}

in_modes!(#[tokio::test] each_row_of_a_batch_depends_on_the_reads_in_its_body: l1_only, l2_only, both);
async fn each_row_of_a_batch_depends_on_the_reads_in_its_body(mode: Mode) {
    #[cached_batch(SECTIONS, keys = numbers, cache = node.cache, skip(node))]
    async fn sections(
        node: &Node,
        numbers: &[i64],
    ) -> Result<std::collections::BTreeMap<i64, Versions>, DbError> {
        let mut all = std::collections::BTreeMap::new();
        for &number in numbers {
            all.insert(number, rows(node, 3 * number..3 * number + 3).await?);
        }
        Ok(all)
    }

    let rig = Rig::racing(mode).await;
    let both =
        async |node: &Node| Ok(sections(node, &[0, 1]).await?.into_values().flatten().collect());
    for id in [1, 4] {
        assert_seen(&rig, both, 0..6).await;
        rig.a.save(id, "changed").await.unwrap();
    }
    assert_seen(&rig, both, 0..6).await;
    assert_eq!((rig.db.loads(), builds(&rig, mode, SECTIONS.name())), (6, 6));
}

in_modes!(#[tokio::test(start_paused = true)] unrelated_writes_cost_no_hit: l1_only, both);
async fn unrelated_writes_cost_no_hit(mode: Mode) {
    #[cached_read(VIEWS, key = 2, tags = [GROUP.of(-1)], cache = node.cache, skip(node))]
    async fn wide(node: &Node) -> Result<Versions, DbError> {
        let found = futures_util::future::join_all((0..100).map(|id| grouped(node, id))).await;
        found.into_iter().map(|row| Ok(row?.map(|row| row.version))).collect()
    }

    let rig = Rig::paused(mode).await;
    assert_seen(&rig, wide, 0..100).await;
    let misses = || [&rig.a, &rig.b].map(|node| node.cache.stats().region(VIEWS.name()).l1_misses);
    let before = misses();
    for id in 1_000..6_000 {
        rig.a
            .cache
            .scope(async { tokio::join!(GROUPED.invalidate(id), GROUP.invalidate(id)) })
            .await;
    }
    assert_seen(&rig, wide, 0..100).await;
    assert_eq!(misses(), before);
}

#[tokio::test]
async fn a_hit_in_redis_takes_two_round_trips_however_large_its_parts() {
    let rig = Rig::racing(Mode::L2Only).await;
    rig.db.put(2, &"large".repeat(100_000));
    assert_seen(&rig, page, 0..6).await;
    let sent = || rig.redis().info("total_net_output_bytes").parse::<usize>().unwrap();
    let (trips, bytes) = (rig.b.faults.round_trips(), sent());
    assert_eq!(page(&rig.b).await, truth(&rig, 0..6));
    assert_eq!(rig.b.faults.round_trips() - trips, 2);
    assert!(sent() - bytes < 50_000, "the large row came along");
    rig.a.save(2, "small").await.unwrap();
    assert_seen(&rig, page, 0..6).await;
}

#[tokio::test]
async fn a_part_that_redis_has_lost_is_loaded_again_and_the_whole_is_shared_again() {
    let rig = Rig::racing(Mode::Both).await;
    page(&rig.a).await.unwrap();
    let lost = rig.a.cache.scope(USERS.inspect(1)).await.unwrap().redis_key.unwrap();
    rig.redis().run(&format!("DEL {lost}"));
    // Node `a` still has the row and its section, whose etags Redis no longer has.
    rig.a.cache.scope(PAGES.invalidate(())).await;
    for node in [&rig.a, &rig.b] {
        rig.messages_through().await;
        assert_eq!(page(node).await, truth(&rig, 0..6));
    }
    assert_eq!(rig.a.cache.scope(PAGES.inspect(())).await.unwrap().l2.state, EntryState::Value);
    rig.redis().lose_entries();
    rig.a.save(1, "updated").await.unwrap();
    assert_seen(&rig, page, 0..6).await;
}

#[tokio::test]
async fn an_outer_entry_outside_l1_recovers_when_redis_has_lost_a_part_that_l1_has() {
    static REMOTE: Region<(), Versions> = Region::new("remote view").l2_only(true);
    let rig = Rig::racing(Mode::Both).await;
    let read = || rig.a.cache.scope(REMOTE.get_or_load((), || section(&rig.a, 0)));
    read().await.unwrap();
    let lost = rig.a.cache.scope(USERS.inspect(1)).await.unwrap().redis_key.unwrap();
    rig.redis().run(&format!("DEL {lost}"));
    for _ in 0..4 {
        assert_eq!(read().await, truth(&rig, 0..3));
    }
    assert_eq!(builds(&rig, Mode::Both, REMOTE.name()), 2);
}

in_modes!(#[tokio::test] a_write_stores_no_value_that_would_lack_dependencies: l1_only, l2_only, both);
async fn a_write_stores_no_value_that_would_lack_dependencies(mode: Mode) {
    static CARDS: Region<i64, (i64, Versions)> = Region::new("card").version(|card| card.0);

    #[cached_read(CARDS, key = 1, cache = node.cache, skip(node))]
    async fn card(node: &Node) -> Result<(i64, Versions), DbError> {
        Ok((1, rows(node, 1..2).await?))
    }

    #[cache_update(CARDS, key = 1, cache = node.cache)]
    async fn save_card(node: &Node, version: i64, joins: bool) -> Result<(i64, Versions), DbError> {
        let joined = || vec![node.db.row(1).map(|row| row.version)];
        Ok((version, if joins { joined() } else { rows(node, 1..2).await? }))
    }

    let rig = Rig::racing(mode).await;
    // The first write shows that the region is composed, and before the second a read has shown it.
    for joins in [false, true] {
        save_card(&rig.a, i64::from(joins), joins).await.unwrap();
        rig.a.save(1, "changed").await.unwrap();
        assert_seen(&rig, async |node| Ok(card(node).await?.1), 1..2).await;
        rig.a.cache.scope(CARDS.invalidate(1)).await;
    }
    if mode != Mode::L1Only {
        // A node that has never read the region cannot know, but its peers do.
        let builder = mtc_runtime::Cache::builder("test").redis(rig.redis().url());
        let newcomer =
            Node { cache: Rig::patient(builder).build().await.unwrap(), ..rig.a.clone() };
        save_card(&newcomer, 9, true).await.unwrap();
        rig.a.save(1, "changed").await.unwrap();
        assert_eq!(card(&rig.a).await.unwrap().1, truth(&rig, 1..2).unwrap());
    }
}

in_modes!(#[tokio::test] inspect_lists_the_dependencies_and_the_one_that_has_changed: l1_only, l2_only, both);
async fn inspect_lists_the_dependencies_and_the_one_that_has_changed(mode: Mode) {
    let rig = Rig::racing(mode).await;
    tagged_view(&rig.a).await.unwrap();
    let row = rig.a.cache.scope(GROUPED.inspect(1)).await.unwrap();
    rig.a.cache.scope(GROUPED.invalidate(1)).await;
    let view = rig.a.cache.scope(VIEWS.inspect(0)).await.unwrap();
    let listed =
        view.dependencies.iter().map(|it| (it.kind, it.name, it.id == row.id, it.has_changed));
    let tag = (DependencyKind::Tag, Some("group of rows"), false, false);
    assert_eq!(
        listed.collect::<Vec<_>>(),
        [(DependencyKind::Key, Some("grouped row"), true, true), tag, tag]
    );
    assert!(view.l1.state != EntryState::Value && view.l2.state != EntryState::Value);
}
