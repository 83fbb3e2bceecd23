use std::process::ExitCode;

use albireo_core::{Registry, SinkDescriptor};
use albireo_sink_ckan::DESCRIPTOR;

static SINKS: [&SinkDescriptor; 1] = [&DESCRIPTOR];

fn main() -> ExitCode {
    albireo_lambda::run_sink(Registry(&SINKS))
}
