//! A drill's table.

use crate::{
    events::{Record, at},
    faults::Phase,
};

/// Gives the table, and whether every promise held. What broke one goes to standard error.
pub fn table(topology: &str, phases: &[Phase], record: &Record) -> (String, bool) {
    let verdicts: Vec<_> = record.history.verdicts().collect();
    let mut table = format!(
        "\n| {topology} | Seconds | Operations | Errors | Staler than promised | Worst staleness | Loads a second |\n\
         |---|---:|---:|---:|---:|---:|---:|\n"
    );
    let mut busy = true;
    for (fault, time) in phases {
        let calls = || record.calls.iter().filter(|(ended, _)| time.contains(ended));
        let verdicts = || {
            verdicts
                .iter()
                .filter(|verdict| (at(time.start)..at(time.end)).contains(&verdict.read.ended))
        };
        let seconds = (time.end - time.start) as f64 / 1e9;
        let (operations, loads) = (calls().count(), calls().filter(|(_, loaded)| *loaded).count());
        table += &format!(
            "| {} | {seconds:.0} | {operations} | {} | {} | {} ms | {:.0} |\n",
            fault.name(),
            record.errors.iter().filter(|(failed, _)| time.contains(failed)).count(),
            verdicts().filter(|verdict| verdict.breach.is_some()).count(),
            verdicts().map(|verdict| verdict.stale_ms).max().unwrap_or(0),
            loads as f64 / seconds,
        );
        busy &= loads < operations;
    }
    let from_cache = verdicts.iter().filter(|verdict| !verdict.read.loaded).count();
    let idle = (!busy || from_cache < verdicts.len() / 2)
        .then(|| "a cache that answers so little proves nothing".to_owned());
    let breaches = verdicts.iter().filter_map(|verdict| verdict.breach.clone());
    let errors = record.errors.iter().map(|(_, error)| format!("a caller saw an error: {error}"));
    let problems: Vec<_> = breaches.chain(errors).chain(idle).take(10).collect();
    for problem in &problems {
        eprintln!("{topology}: {problem}");
    }
    (table, problems.is_empty())
}
