//! The six promises, each in every mode that it applies to.

mod bounded_staleness;
mod converges;
mod never_fails_the_caller;
mod reads_its_own_writes;
mod returns_what_the_method_returned;
mod spares_the_database;
