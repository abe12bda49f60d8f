//! `scripts/bench [PART..]` prints the tables of `docs/performance.md`, and draws its chart.

mod chart;
mod feed;
mod hit;
mod hit_rate;
mod http;
mod nested;
mod redis_path;
mod writes;

use std::process::{Command, ExitCode};

const PARTS: [(&str, fn()); 8] = [
    ("hit", hit::run),
    ("hit-rate", hit_rate::run),
    ("heap", heap),
    ("redis", redis_path::run),
    ("nested", nested::run),
    ("feed", feed::run),
    ("writes", writes::run),
    ("http", http::run),
];

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| PARTS.iter().all(|part| part.0 != *name)) {
        eprintln!("no part is called {unknown}; there are {}", PARTS.map(|part| part.0).join(", "));
        return ExitCode::FAILURE;
    }
    for (_, run) in
        PARTS.iter().filter(|part| wanted.is_empty() || wanted.iter().any(|name| name == part.0))
    {
        run();
    }
    ExitCode::SUCCESS
}

/// A counting allocator would slow every other part, so it has a program of its own.
fn heap() {
    let program = std::env::current_exe().unwrap().with_file_name("heap");
    assert!(Command::new(program).status().unwrap().success());
}
