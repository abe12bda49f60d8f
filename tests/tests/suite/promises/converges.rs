use futures_util::future::join_all;
use mtc_runtime::{Region, cache_evict, cache_update, cached_read};
use mtc_tests::{DbError, Mode, Node, Point, Rig, USERS, User, in_modes};

in_modes!(#[tokio::test] after_each_kind_of_write: l1_only, l2_only, both);
async fn after_each_kind_of_write(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.assert_converged(2).await;
    rig.a.save(2, "created").await.unwrap();
    rig.assert_converged(2).await;
    rig.b.save(2, "updated").await.unwrap();
    rig.assert_converged(2).await;
    rig.a.touch(2).await.unwrap();
    rig.assert_converged(2).await;
    rig.b.delete(2).await.unwrap();
    rig.assert_converged(2).await;
    rig.a.save(2, "created again").await.unwrap();
    rig.assert_converged(2).await;
}

async fn overtake(node: &Node, how: u8) {
    match how {
        0 => drop(node.save(1, "newer").await.unwrap()),
        1 => node.touch(1).await.unwrap(),
        _ => drop(node.delete(1).await.unwrap()),
    }
}

in_modes!(#[tokio::test] when_a_write_overtakes_a_load: l1_only, l2_only, both);
async fn when_a_write_overtakes_a_load(mode: Mode) {
    for how in 0..3 {
        let rig = Rig::racing(mode).await;
        let loaded = rig.db.hold(Point::Loaded);
        let read = rig.a.spawn_read(1);
        loaded.reached().await;
        overtake(&rig.b, how).await;
        loaded.open();
        read.await.unwrap();
        rig.assert_converged(1).await;
    }
}

in_modes!(#[tokio::test] when_a_write_overtakes_a_write: l1_only, l2_only, both);
async fn when_a_write_overtakes_a_write(mode: Mode) {
    for (how, reads_between) in (0..3).flat_map(|how| [(how, false), (how, true)]) {
        let rig = Rig::racing(mode).await;
        let committed = rig.db.hold(Point::Committed);
        let older = rig.a.spawn_save(1);
        committed.reached().await;
        overtake(&rig.b, how).await;
        if reads_between {
            rig.assert_converged(1).await;
        }
        committed.open();
        older.await.unwrap();
        rig.assert_converged(1).await;
    }
}

in_modes!(#[tokio::test(flavor = "multi_thread")] after_random_calls_at_once: l1_only, l2_only, both);
async fn after_random_calls_at_once(mode: Mode) {
    let rig = Rig::racing(mode).await;
    for round in 0..20 {
        println!("seeds from {}", round * 8);
        let calls = (0..8).map(|caller| {
            let mut random = fastrand::Rng::with_seed(round * 8 + caller);
            [&rig.a, &rig.b][random.usize(..2)].spawn(async move |node| {
                for _ in 0..10 {
                    let id = random.i64(1..4);
                    match random.u8(..12) {
                        0..3 => drop(node.save(id, "random").await.unwrap()),
                        3 => node.touch(id).await.unwrap(),
                        4 => drop(node.delete(id).await.unwrap()),
                        5 if random.bool() => node.cache.scope(USERS.clear()).await,
                        _ => drop(node.find(id).await.unwrap()),
                    }
                    tokio::task::yield_now().await;
                }
            })
        });
        join_all(calls).await.into_iter().for_each(Result::unwrap);
        for id in 1..4 {
            rig.assert_converged(id).await;
        }
    }
}

static GREETINGS: Region<i64, String> = Region::new("greeting");

#[cached_read(GREETINGS, key = id, skip(node), cache = node.cache)]
async fn greeting(node: &Node, id: i64) -> Result<Option<String>, DbError> {
    Ok(node.find(id).await?.map(|user| format!("hello, {}", user.name)))
}

#[cache_update(USERS, key = id, cache = node.cache)]
#[cache_evict(GREETINGS, key = id, cache = node.cache)]
async fn rename(node: &Node, id: i64, name: &str) -> Result<User, DbError> {
    node.db.upsert(id, name).await
}

#[tokio::test]
async fn a_nested_read_does_not_copy_a_stale_l1_entry_into_l2() {
    let rig = Rig::racing(Mode::Both).await;
    rig.b.version(1).await;
    rig.b.faults.hold_messages();
    rename(&rig.a, 1, "second").await.unwrap();
    greeting(&rig.b, 1).await.unwrap();
    rig.b.faults.release_messages();
    assert_eq!(greeting(&rig.a, 1).await.unwrap().unwrap(), "hello, second");
}

in_modes!(#[tokio::test] a_nested_read_does_not_copy_an_entry_that_is_about_to_be_replaced: l1_only, l2_only, both);
async fn a_nested_read_does_not_copy_an_entry_that_is_about_to_be_replaced(mode: Mode) {
    let rig = Rig::racing(mode).await;
    rig.b.version(1).await;
    let user = rig.db.put(1, "second");
    rig.a.cache.scope(GREETINGS.invalidate(1)).await;
    greeting(&rig.b, 1).await.unwrap();
    rig.a.cache.scope(USERS.update(1, user)).await;
    rig.messages_through().await;
    assert_eq!(greeting(&rig.a, 1).await.unwrap().unwrap(), "hello, second");
}

in_modes!(#[tokio::test] a_write_that_reads_its_row_back_gets_it_from_the_database: l1_only, l2_only, both);
async fn a_write_that_reads_its_row_back_gets_it_from_the_database(mode: Mode) {
    #[cache_update(USERS, key = id, cache = node.cache)]
    async fn update_then_find(node: &Node, id: i64) -> Result<Option<User>, DbError> {
        node.db.upsert(id, "second").await?;
        node.find(id).await
    }

    let rig = Rig::racing(mode).await;
    rig.a.version(1).await;
    assert_eq!(update_then_find(&rig.a, 1).await.unwrap(), rig.db.row(1));
    rig.assert_converged(1).await;
}

in_modes!(#[tokio::test(start_paused = true)] when_an_update_is_overtaken_by_a_delete_and_a_reset_version: l1_only, l2_only, both);
async fn when_an_update_is_overtaken_by_a_delete_and_a_reset_version(mode: Mode) {
    for late_by in [1, 6_000] {
        let rig = Rig::paused(mode).await;
        let committed = rig.db.hold(Point::Committed);
        let update = rig.a.spawn_save(1);
        committed.reached().await;
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        rig.b.delete(1).await.unwrap();
        rig.db.restore(User { id: 1, name: "reborn".into(), version: 1 });
        rig.b.cache.scope(USERS.invalidate(1)).await;
        tokio::time::sleep(std::time::Duration::from_millis(late_by)).await;
        rig.assert_converged(1).await;
        committed.open();
        update.await.unwrap();
        rig.assert_converged(1).await;
    }
}

in_modes!(#[tokio::test] after_a_restart_from_an_old_snapshot: l2_only, both);
async fn after_a_restart_from_an_old_snapshot(mode: Mode) {
    let mut rig = Rig::racing(mode).await;
    rig.assert_converged(1).await;
    rig.redis().run("SAVE");
    rig.a.save(1, "second").await.unwrap();
    rig.redis_mut().restart();
    assert!(!rig.redis().entry_keys().is_empty(), "the old row is back in Redis");
    for node in [&rig.a, &rig.b] {
        let back = || node.cache.stats().resyncs > 0 && node.cache.health().l2_up;
        mtc_tests::until("the recovery", back).await;
        node.version(2).await;
        node.replayed().await;
    }
    rig.assert_converged(1).await;
}
