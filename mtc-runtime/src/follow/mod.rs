//! Following a database's log, so that every commit invalidates its entries.
//!
//! Two nodes hold a [`seat`] each and read the log from a [`Source`]. Each collects what changed in a
//! [`backlog`]. The active one invalidates that, and proves its progress with markers that it writes into the
//! log. The other drops what the active one has confirmed, and takes over if it falls silent ([`election`]).

mod backlog;
mod columns;
mod election;
mod follower;
pub(crate) mod postgres;
mod rule;
mod seat;
mod session;
mod source;

pub(crate) use follower::Follower;
pub(crate) use rule::Rule;
pub(crate) use source::Source;

/// Where the changes come from, and what they invalidate.
pub(crate) type Feed = (Box<dyn Source>, Vec<Rule>);
