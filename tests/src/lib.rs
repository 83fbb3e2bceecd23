//! Shared fixtures and helpers for the integration tests and the benchmarks.

pub mod aws;
pub mod bench;
pub mod faults;
pub mod harness;
pub mod notification;
pub mod process;
pub mod record;
pub mod servers;
pub mod stores;
pub mod stub;
pub mod suite;
pub mod usage;

use rand::distr::{Alphanumeric, SampleString};

pub use harness::PipelineHarness;
pub use notification::{TestNotification, build_attr};
pub use record::{Cell, Record};

/// Returns `prefix` with a random suffix, unique across tests and runs.
pub fn generate_unique_name(prefix: &str) -> String {
    format!("{prefix}{:08x}", rand::random::<u32>())
}

/// Returns `byte_count` bytes of text that the spool's compression cannot shrink.
pub fn generate_incompressible_text(byte_count: usize) -> String {
    let mut text = Alphanumeric.sample_string(&mut rand::rng(), byte_count.min(100_000));
    text = text.repeat(byte_count.div_ceil(100_000));
    text.truncate(byte_count);
    text
}

/// Calls `poll` every 100 ms until it returns a value. Panics after two minutes, naming `condition`.
pub async fn wait_until<T>(condition: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        assert!(std::time::Instant::now() < deadline, "timed out after 120 s waiting until {condition}");
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

/// Parses the URL of any kind of sink under default settings.
pub fn parse_sink(url: &str) -> anyhow::Result<albireo_core::SinkSettings> {
    albireo::REGISTRY.parse_sink(url)
}

/// Parses `url` and constructs its sink.
pub fn open_pipeline(url: &str) -> anyhow::Result<albireo_core::pipeline::Pipeline> {
    albireo::REGISTRY.open_pipeline(parse_sink(url)?)
}
