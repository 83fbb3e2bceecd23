//! Reads the health, metrics, log and resource usage of a running server.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use albireo_core::dead_letter::DeadLetter;
use serde_json::Value;

use super::select_by_length;
use crate::{
    process::{Server, build_albireo_command, run_json_lines},
    wait_until,
};

pub async fn get_health(server: &Server) -> Value {
    serde_json::from_str(&server.get("/health").await.1).unwrap()
}

/// Waits until `field` of `sink` in `/health` equals `value`.
pub async fn wait_for_sink_health(server: &Server, sink: &str, field: &str, value: impl Into<Value>) {
    let value = value.into();
    let check_field = async || (get_health(server).await["sinks"][sink][field] == value).then_some(());
    wait_until(&format!("{field} of {sink} is {value}"), check_field).await;
}

/// Waits until the backlog of `sink` is empty.
pub async fn wait_until_drained(server: &Server, sink: &str) {
    wait_for_empty_backlog(async || get_metric(server, "albireo_backlog_events", &[sink]).await).await;
}

/// Waits until `get_backlog` returns 0. The timeout restarts whenever the backlog reaches a new minimum. After a crash,
/// HDFS takes minutes to release the leases of open files.
pub async fn wait_for_empty_backlog(get_backlog: impl AsyncFn() -> f64) {
    let (mut min_backlog, mut last_progress) = (f64::MAX, Instant::now());
    while let backlog @ 1.0.. = get_backlog().await {
        if backlog < min_backlog {
            (min_backlog, last_progress) = (backlog, Instant::now());
        }
        assert!(
            last_progress.elapsed() < Duration::from_secs(select_by_length(120, 300)),
            "the backlog has stopped shrinking at {backlog}"
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Waits until the server's log contains `fragment`.
pub async fn wait_for_log(server: &Server, fragment: &str) {
    wait_until(&format!("the log contains {fragment:?}"), async || server.log().contains(fragment).then_some(())).await;
}

/// Returns the sum of the series of metric `name` that have all the values in `labels`, or `None` if no series
/// matches. A counter or histogram has no series until its first update.
pub async fn find_metric(server: &Server, name: &str, labels: &[&str]) -> Option<f64> {
    let parse_value = |line: &str| {
        let (series, value) = line.strip_prefix(name)?.strip_prefix('{')?.split_once("} ")?;
        labels.iter().all(|label| series.contains(&format!("{label:?}"))).then(|| value.parse::<f64>().unwrap())
    };
    server.get("/metrics").await.1.lines().filter_map(parse_value).reduce(|sum, value| sum + value)
}

/// Like [`find_metric`], but panics if no series matches.
pub async fn get_metric(server: &Server, name: &str, labels: &[&str]) -> f64 {
    find_metric(server, name, labels).await.unwrap_or_else(|| panic!("no series of {name} has the labels {labels:?}"))
}

/// Lists the dead letters of the server that runs in `directory`.
pub fn list_dead_letters(directory: &Path) -> Vec<DeadLetter> {
    run_json_lines(&mut build_albireo_command(directory, &["dead-letters", "show", "--json"]))
}

fn get_memory_field_mib(server: &Server, field: &str) -> u64 {
    crate::usage::get_memory_bytes(server.pid(), field) >> 20
}

/// Returns the anonymous resident memory in MiB, which excludes the program's code.
pub fn get_memory_mib(server: &Server) -> u64 {
    get_memory_field_mib(server, "RssAnon")
}

/// Returns the peak of [`get_memory_mib`].
pub fn get_peak_memory_mib(server: &Server) -> u64 {
    get_memory_field_mib(server, "VmHWM").saturating_sub(get_memory_field_mib(server, "RssFile"))
}

pub fn count_open_files(server: &Server) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count()
}

pub fn get_cpu_time(server: &Server) -> Duration {
    crate::usage::get_cpu_time(server.pid())
}
