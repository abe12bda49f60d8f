//! Every test that can share a process. None installs a cache or a log subscriber.

mod access;
mod bad_input;
mod clear;
mod contract;
mod expiry;
mod flights;
mod options;
mod outcomes;
mod promises;
mod replay;
mod rules;
mod runtimes;
mod settings;
mod shutdown;
