//! The `albireo` command line: argument parsing, output, file import and the registry of sinks.

mod commands;
mod output;
mod registry;
#[cfg(feature = "stack")]
mod stack;
mod terminal;

use std::{
    io::{ErrorKind, IsTerminal},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    process::ExitCode,
    time::Duration,
};

use albireo_server::log_queue::{self, LogQueue};
use clap::{CommandFactory, FromArgMatches};
use tracing_subscriber::{EnvFilter, filter::LevelFilter, fmt::writer::BoxMakeWriter};

pub use self::{commands::Cli, registry::REGISTRY};

/// The status with which Rust's runtime exits after a panic.
const PANIC_EXIT_CODE: u8 = 101;

pub fn main() -> ExitCode {
    let matches = Cli::command().try_get_matches().unwrap_or_else(|error| Cli::redact_usage_error(error).exit());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // The server drops log lines rather than block. The other commands block rather than drop them.
    let log_queue = matches.subcommand_name().is_none_or(|name| name == "serve").then(LogQueue::install);
    init_logging(log_queue.as_ref());
    // The queue holds the message of a panic, so it is flushed in that case too.
    let exit_code = catch_unwind(AssertUnwindSafe(|| run_cli(cli))).unwrap_or(ExitCode::from(PANIC_EXIT_CODE));
    log_queue.into_iter().for_each(LogQueue::flush);
    exit_code
}

fn init_logging(log_queue: Option<&LogQueue>) {
    let writer =
        log_queue.map_or_else(|| BoxMakeWriter::new(std::io::stderr), |queue| BoxMakeWriter::new(queue.get_writer()));
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        // Otherwise a failed write is reported with `eprintln!`, which panics.
        .log_internal_errors(false)
        .with_writer(writer)
        .init();
}

fn run_cli(cli: Cli) -> ExitCode {
    let run_command = || {
        // SQLite calls migrate between blocking threads, and an idle thread retains its heap until it exits.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_keep_alive(Duration::from_millis(20))
            .enable_all()
            .build()?;
        let result = catch_unwind(AssertUnwindSafe(|| runtime.block_on(cli.run())));
        // A sink may be blocked on its store. Its events in flight are still in the spool.
        runtime.shutdown_background();
        result.unwrap_or_else(|payload| resume_unwind(payload))
    };
    match run_command() {
        Ok(()) => ExitCode::SUCCESS,
        // The consumer of standard output, such as `head`, has exited.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            log_queue::write_line(&format!("error: {:#}", registry::add_feature_hint(error)));
            ExitCode::FAILURE
        }
    }
}
