//! The simulation's checker against real processes: `drill [--short]`.
//!
//! Three nodes on PostgreSQL and a Cluster, and then behind Sentinels, go through one fault after
//! another under load. It prints a table, and fails on any error or any read staler than promised.

mod events;
mod faults;
mod node;
mod report;

use mtc_tests::{Deployment, Postgres};
use std::{process::ExitCode, time::Duration};

use crate::faults::{Fault, Site};

/// After this long without an answer, servers fail a primary over.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let (aftermath, on_sentinel) = match arguments[..] {
        ["node", ref settings @ ..] => return node::main(settings),
        [] => (Duration::from_secs(8), &Fault::ALL[..Fault::ALL.len() - 1]),
        ["--short"] => (Duration::from_millis(1_500), &Fault::ALL[..3]),
        _ => {
            eprintln!("usage: drill [--short]");
            return ExitCode::FAILURE;
        }
    };
    let postgres = Postgres::start();
    let mut tables = String::new();
    let mut passed = true;
    for (name, faults) in [("Cluster", &Fault::ALL[..]), ("Sentinel", on_sentinel)] {
        eprintln!("{name}: starting the servers");
        let deployment = match name {
            "Cluster" => Deployment::cluster(true, FAILOVER_TIMEOUT),
            _ => Deployment::sentinel(FAILOVER_TIMEOUT),
        };
        let mut site = Site::start(deployment, postgres.database(&name.to_lowercase()));
        let phases = faults.iter().enumerate().map(|(done, fault)| {
            eprintln!("{name}: {} of {}, {}", done + 1, faults.len(), fault.name());
            site.suffer(*fault, aftermath)
        });
        let phases: Vec<_> = phases.collect();
        let (table, held) = report::table(name, &phases, &site.finish());
        tables += &table;
        passed &= held;
    }
    print!("{tables}");
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}
