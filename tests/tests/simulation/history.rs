//! What happened in a run, and whether the promises allow it.

use std::fmt;

/// Milliseconds of virtual time, and then a count that orders the events within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct At(pub u64, pub u64);

const MAX_STALENESS_MS: u64 = 1_000;

/// A change of one row. Its place in the history is its number.
#[derive(Debug)]
pub struct Commit {
    pub id: i64,
    pub exists: bool,
    pub at: At,
    /// The call that made it; `None` for a row that was there from the start.
    pub write: Option<usize>,
}

/// A call that may commit.
#[derive(Debug)]
pub struct Write {
    pub node: usize,
    /// When it returned, with success or with an error. Never, if it was cancelled.
    pub returned: Option<At>,
    /// When it was known to have reached L2, directly or by replay. Never, if its node died first,
    /// which is one of the documented limits.
    pub reached: Option<At>,
}

#[derive(Debug)]
pub struct Read {
    pub node: usize,
    #[expect(dead_code, reason = "it is for the printed history")]
    pub how: &'static str,
    pub id: i64,
    pub began: At,
    pub ended: At,
    /// The number of the commit that the answer shows; `None` for "no such row".
    pub saw: Option<usize>,
    pub loaded: bool,
}

#[derive(Default)]
pub struct History {
    pub commits: Vec<Commit>,
    pub writes: Vec<Write>,
    pub reads: Vec<Read>,
    pub faults: Vec<(At, String)>,
}

impl History {
    /// Convergence is the case of bounded staleness that the reads at the end of a run make, once
    /// every write of a living node has reached L2.
    pub fn check(&self) -> Result<(), String> {
        for read in &self.reads {
            let commits = || {
                self.commits
                    .iter()
                    .enumerate()
                    .filter(|(_, commit)| commit.id == read.id && commit.at < read.ended)
            };
            let shown = commits()
                .rfind(|(number, commit)| read.saw.map_or(!commit.exists, |saw| saw == *number));
            let Some((shown, _)) = shown else {
                return Err(format!(
                    "\"returns what the method returned\": {read:?} was never committed"
                ));
            };
            for (number, commit) in commits().filter(|(number, _)| *number > shown) {
                let Some(write) = commit.write.map(|write| &self.writes[write]) else { continue };
                let own = write.node == read.node
                    && write.returned.is_some_and(|at| commit.at < at && at < read.began);
                let overdue =
                    write.reached.is_some_and(|at| at.0 + MAX_STALENESS_MS <= read.began.0);
                if own || overdue {
                    let promise = if own { "reads its own writes" } else { "bounded staleness" };
                    return Err(format!(
                        "\"{promise}\": {read:?} missed commit {number}, {commit:?} by {write:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let commits = self.commits.iter().enumerate().map(|(number, commit)| {
            (
                commit.at,
                format!(
                    "commit {number}: {commit:?} {:?}",
                    commit.write.map(|write| &self.writes[write])
                ),
            )
        });
        let reads = self.reads.iter().map(|read| (read.ended, format!("{read:?}")));
        let mut events: Vec<_> = commits.chain(reads).chain(self.faults.iter().cloned()).collect();
        events.sort();
        events.iter().try_for_each(|(at, event)| writeln!(f, "{:>6} ms  {event}", at.0))
    }
}

#[test]
fn the_checker_draws_the_line_where_the_promises_do() {
    let verdict = |node, began, saw| {
        let commit = |at, exists, write| Commit { id: 1, exists, at: At(at, 0), write };
        let (began, ended) = (At(began, 0), At(began + 1, 0));
        let history = History {
            commits: vec![commit(0, true, None), commit(10, false, Some(0))],
            writes: vec![Write { node: 0, returned: Some(At(20, 0)), reached: Some(At(500, 0)) }],
            reads: vec![Read { node, how: "", id: 1, began, ended, saw, loaded: false }],
            faults: Vec::new(),
        };
        history.check().err().map(|breach| breach.split('"').nth(1).unwrap().to_owned())
    };
    assert_eq!(
        [verdict(0, 19, Some(0)), verdict(1, 1_499, Some(0)), verdict(1, 10, None)],
        [None, None, None]
    );
    assert_eq!(verdict(0, 21, Some(0)).unwrap(), "reads its own writes");
    assert_eq!(verdict(1, 1_500, Some(0)).unwrap(), "bounded staleness");
    assert_eq!(verdict(1, 5, None).unwrap(), "returns what the method returned");
    assert_eq!(verdict(1, 50, Some(7)).unwrap(), "returns what the method returned");
}
