//! Every metric that Albireo reports. The host installs the recorder: Prometheus locally, CloudWatch on Lambda.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use http::StatusCode;
use metrics::{counter, gauge, histogram};
use parking_lot::Mutex;

/// The maximum number of distinct `tenant` labels. Senders choose tenant names, so further tenants share the label
/// `other` to bound cardinality.
const MAX_TENANT_LABELS: usize = 100;

fn get_tenant_label(tenant: &str) -> Arc<str> {
    static LABELS: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
    let mut labels = LABELS.lock();
    if !labels.contains(tenant) && labels.len() < MAX_TENANT_LABELS {
        labels.insert(tenant.into());
    }
    labels.get(tenant).cloned().unwrap_or_else(|| "other".into())
}

pub(crate) fn count_received(tenant: &str, event_count: usize) {
    counter!("albireo_events_received_total", "tenant" => get_tenant_label(tenant)).increment(event_count as u64);
}

/// `tenant` is `None` if the request was not authorised.
pub(crate) fn count_rejected(tenant: Option<&str>, status: StatusCode) {
    let tenant = tenant.map_or_else(|| "unknown".into(), get_tenant_label);
    counter!("albireo_requests_refused_total", "tenant" => tenant, "status" => status.as_str().to_owned()).increment(1);
}

pub(crate) fn count_anomalies(kind: &'static str, count: usize) {
    if count > 0 {
        counter!("albireo_oddities_total", "kind" => kind).increment(count as u64);
    }
}

pub(crate) fn count_stored(sink: &str, tenant: &str, event_count: usize) {
    counter!("albireo_events_stored_total", "sink" => sink.to_owned(), "tenant" => get_tenant_label(tenant))
        .increment(event_count as u64);
}

pub(crate) fn count_retried(sink: &str, tenant: &str, event_count: usize) {
    counter!("albireo_events_retried_total", "sink" => sink.to_owned(), "tenant" => get_tenant_label(tenant))
        .increment(event_count as u64);
}

pub(crate) fn count_dead_letter(sink: &str, tenant: &str) {
    counter!("albireo_events_parked_total", "sink" => sink.to_owned(), "tenant" => get_tenant_label(tenant))
        .increment(1);
}

/// Counts events or dead letters that exceeded the spool's quota.
pub fn count_overflow(sink: &str, tenant: &str, count: usize) {
    counter!("albireo_spool_overflow_total", "sink" => sink.to_owned(), "tenant" => get_tenant_label(tenant))
        .increment(count as u64);
}

pub(crate) fn record_write_duration(sink: &str, duration: Duration) {
    histogram!("albireo_write_seconds", "sink" => sink.to_owned()).record(duration);
}

pub(crate) fn set_sink_up(sink: &str, is_up: bool) {
    gauge!("albireo_sink_up", "sink" => sink.to_owned()).set(u8::from(is_up));
}

/// Counts a background task that was restarted after a panic.
pub fn count_task_restart(task: &str) {
    counter!("albireo_task_restarts_total", "task" => task.to_owned()).increment(1);
}

/// Sets the number of quarantined spool files, and the count of each kind of damage since start-up.
pub fn set_spool_damage(quarantined_file_count: usize, counts_by_kind: [(&'static str, u64); 3]) {
    gauge!("albireo_spool_damaged_files").set(quarantined_file_count as f64);
    for (kind, count) in counts_by_kind {
        counter!("albireo_spool_damage_total", "kind" => kind).absolute(count);
    }
}

/// Reports the number of log lines that were dropped since the process started.
pub fn set_dropped_log_lines(line_count: u64) {
    counter!("albireo_log_lines_dropped_total").absolute(line_count);
}

/// The size and age of a sink's backlog, and its number of dead letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueStats {
    pub events: u64,
    pub bytes: u64,
    pub age_seconds: f64,
    pub dead_letters: u64,
}

/// Sets the backlog and dead letter gauges of `sink`.
pub fn set_queue_stats(sink: &str, stats: QueueStats) {
    let set_gauge = |name: &'static str, value: f64| gauge!(name, "sink" => sink.to_owned()).set(value);
    set_gauge("albireo_backlog_events", stats.events as f64);
    set_gauge("albireo_backlog_bytes", stats.bytes as f64);
    set_gauge("albireo_backlog_age_seconds", stats.age_seconds);
    set_gauge("albireo_dead_letters", stats.dead_letters as f64);
}

/// Counts an entity that has only `alterationType` and is not a deletion, and logs at most one such entity per minute.
pub(crate) fn report_only_alteration_type(tenant: &str, entity_id: &str) {
    const LOG_INTERVAL: Duration = Duration::from_secs(60);
    static LAST_LOG_TIME: Mutex<Option<std::time::Instant>> = Mutex::new(None);
    count_anomalies("only_alteration_type", 1);
    let mut last_log_time = LAST_LOG_TIME.lock();
    if last_log_time.is_none_or(|time| time.elapsed() >= LOG_INTERVAL) {
        *last_log_time = Some(std::time::Instant::now());
        drop(last_log_time);
        tracing::warn!(
            tenant,
            entity = entity_id,
            "a notification has only alterationType and no values: with onlyChangedAttrs, Orion ignores * in attrs. \
             Remove attrs from the subscription, and subscribe to deletions separately"
        );
    }
}
