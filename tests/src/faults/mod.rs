//! Support for the fault suite: a generator of numbered events, fault injection, and delivery verification.

pub mod deployment;
pub mod fault;
mod fixture;
pub mod load_generator;
pub mod monitor;
pub mod proxy;
pub mod scenario;
pub mod stores;
pub mod verifier;

use std::{path::Path, process::Command};

use crate::process::find_binary;

/// Returns `long` if `FAULTS_LONG` is set, and `short` otherwise.
pub fn select_by_length<T>(short: T, long: T) -> T {
    if std::env::var_os("FAULTS_LONG").is_some() { long } else { short }
}

/// Returns `FAULTS_SEED`, which defaults to 1.
pub fn get_seed() -> u64 {
    std::env::var("FAULTS_SEED").map_or(1, |seed| seed.parse().expect("FAULTS_SEED must be an unsigned integer"))
}

/// Builds an `albireo serve` command that runs in `directory` and listens on `port`. `FAULTS_BINARY` overrides the
/// binary.
pub fn build_serve_command(directory: &Path, port: u16, sinks: &[&str]) -> Command {
    let mut command =
        Command::new(std::env::var_os("FAULTS_BINARY").map_or_else(|| find_binary("albireo"), Into::into));
    command.current_dir(directory).args(["serve", "--listen", &format!("127.0.0.1:{port}")]);
    command.args(sinks.iter().flat_map(|sink| ["--sink", sink]));
    command
}

/// Keeps the sink `sqlite:<name>` down until the result is dropped, by creating a file at the path of its directory.
pub fn block_sqlite_sink(directory: &Path, name: &str) -> tempfile::TempPath {
    tempfile::Builder::new().prefix(name).rand_bytes(0).tempfile_in(directory).unwrap().into_temp_path()
}
