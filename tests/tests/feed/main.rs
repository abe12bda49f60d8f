//! The feed, on real servers and with default settings. Every write is made by `psql`.

mod changes;
mod drill;
mod faults;
mod key_types;
mod set_up;
mod site;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use std::{alloc::System, time::Duration};
use tokio::sync::{Mutex, MutexGuard};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MAX_STALENESS: Duration = Duration::from_secs(1);

/// The default timeouts are real ones, so these tests do not compete for the processor.
async fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    TURN.lock().await
}

fn refusal(built: Result<mtc_runtime::Cache, mtc_runtime::BuildError>) -> String {
    built.expect_err("the feed was accepted").to_string()
}

/// Runs the SQL that a refusal gives.
fn apply_fixes(postgres: &mtc_tests::Postgres, refusal: &str) {
    for line in refusal.lines() {
        postgres.psql(line.split_once("run: ").unwrap_or_else(|| panic!("no fix: {line}")).1);
    }
}
