//! The benchmark behind `scripts/bench`.

mod latency;
mod run;
mod sender;
pub mod targets;
mod workload;

use std::time::Duration;

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;

pub use self::{
    run::{BenchmarkResult, Connector, get_backlog, run_benchmark},
    sender::send_notifications,
    workload::Workload,
};
use crate::suite::TestStore;

/// The number of rows in one batch of a bulk load.
pub const BATCH_ROWS: usize = 25_000;

/// A store that the benchmark can measure.
#[async_trait]
pub trait BenchmarkStore: TestStore {
    /// The default notification count, chosen for a run of a few seconds.
    const DEFAULT_NOTIFICATION_COUNT: usize;

    /// Returns the number of rows in `destinations`; for STH, the number of samples.
    async fn count_rows(&self, settings: &SinkSettings, destinations: &[Destination]) -> u64;

    /// Returns the time that a bare client takes to write `rows` prebuilt rows from [`build_sample_row`] over two
    /// connections, spread over `destinations`, which must exist. Returns `None` if the store has no comparable bulk
    /// load.
    async fn bulk_load(&self, settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration>;

    /// Deletes a run's data, in stores where it would slow the next run.
    async fn delete_data(&self, _settings: &SinkSettings, _destinations: &[Destination]) {}
}

/// Returns a row like those of the workload, as pairs of column name and text value.
pub fn build_sample_row(n: usize) -> [(&'static str, String); 10] {
    let time = format!("2027-01-02T03:{:02}:{:02}.{:03}Z", n / 300_000 % 60, n / 5000 % 60, n / 5 % 1000);
    [
        ("recvTimeTs", (1_798_858_800_000 + n / 5).to_string()),
        ("recvTime", time.clone()),
        ("fiwareServicePath", "/plant".into()),
        ("entityId", format!("Sensor{}", n / 5 % 200)),
        ("entityType", format!("Type{}", n / 5 % 10)),
        ("attrName", format!("attribute{}", n % 5)),
        ("attrType", "Number".into()),
        ("attrValue", format!("{}.5", n % 1000)),
        ("attrMd", "[]".into()),
        ("observedAt", time),
    ]
}
