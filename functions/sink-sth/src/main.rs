use std::process::ExitCode;

use albireo_core::{Registry, SinkDescriptor};

static SINKS: [&SinkDescriptor; 1] = [&albireo_sink_sth::DESCRIPTOR];

fn main() -> ExitCode {
    albireo_lambda::run_sink(Registry(&SINKS))
}
