//! Every test that can share a process. None installs a cache or a log subscriber.

mod access;
mod bad_input;
mod batches;
mod clear;
mod contract;
mod durable;
mod expiry;
mod flights;
mod l1;
mod local_only;
mod not_found;
mod options;
mod outcomes;
mod promises;
mod replay;
mod rules;
mod runtimes;
mod secondary_keys;
mod settings;
mod shutdown;
mod tags;
mod tls;
mod transactions;
mod wire;
