//! The short form of `scripts/drill`.

use std::process::Command;

#[test]
fn real_processes_keep_the_promises_through_every_fault() {
    let status = Command::new(env!("CARGO_BIN_EXE_drill")).arg("--short").status().unwrap();
    assert!(status.success());
}
