//! Every implementation of the four traits, against the contract of its trait.

use mtc_runtime::{
    codec::{Bincode, Json, MessagePack},
    contract,
    l1::MokaStore,
    l2::{L2Store, MemoryStore, RedisStore},
    outbox::MemoryOutbox,
};
use mtc_tests::Redis;

#[test]
fn message_pack() {
    contract::codec(MessagePack);
}

#[test]
fn json() {
    contract::codec(Json);
}

#[test]
fn bincode() {
    contract::codec(Bincode);
}

#[test]
fn moka() {
    contract::l1_store(MokaStore::new);
}

#[tokio::test]
async fn memory_outbox() {
    contract::outbox(MemoryOutbox::new(10)).await;
}

#[tokio::test(start_paused = true)]
async fn memory_store() {
    let store = MemoryStore::new();
    contract::l2_store(store.clone(), store).await;
}

#[tokio::test]
async fn redis_store() {
    let redis = Redis::start();
    let store = || RedisStore::new(&redis.url()).unwrap();
    contract::l2_store(store(), store()).await;
}

#[tokio::test]
async fn the_lua_script_agrees_with_the_rust_table() {
    let redis = Redis::start();
    let store = RedisStore::new(&redis.url()).unwrap();
    store.connect().await.unwrap();
    for seed in 2..8 {
        redis.run("SCRIPT FLUSH");
        contract::l2_store_follows_the_table(&store, seed).await;
    }
    for key in redis.ask::<Vec<String>>("KEYS *") {
        assert_ne!(redis.ask::<i64>(&format!("PTTL {key}")), -1, "{key} would stay for good");
    }
}
