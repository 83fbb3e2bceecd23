//! The content of `/health` and `/metrics`.

use std::{collections::BTreeMap, time::Duration};

use albireo_core::{
    dead_letter::GATEWAY,
    telemetry::{self, QueueStats},
};
use albireo_spool::Spool;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{log_queue, supervisor::Supervisor, topology::Pipelines};

const WRITE_DURATION_BUCKETS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

pub struct Status {
    spool: Spool,
    supervisor: Supervisor,
    metrics: PrometheusHandle,
    _metrics_upkeep: AbortOnDropHandle<()>,
    /// The last statistics read from the spool, by sink name. No key is removed, so that its gauges return to zero.
    queue_stats: Mutex<BTreeMap<String, QueueStats>>,
}

#[derive(Serialize)]
struct SinkHealth {
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(flatten)]
    stats: QueueStats,
}

impl Status {
    pub fn new(spool: Spool, supervisor: Supervisor) -> anyhow::Result<Self> {
        let metrics = PrometheusBuilder::new().set_buckets(&WRITE_DURATION_BUCKETS)?.install_recorder()?;
        let upkeep_handle = metrics.clone();
        let upkeep = supervisor.spawn_task("metrics".into(), move || run_metrics_upkeep(upkeep_handle.clone()));
        Ok(Self { spool, supervisor, metrics, _metrics_upkeep: upkeep, queue_stats: Mutex::default() })
    }

    /// Returns liveness and the body of `/health/live`. Live means that no background task is in a crash loop.
    pub fn get_liveness(&self) -> (bool, Value) {
        match self.supervisor.find_crash_loop() {
            None => (true, json!({ "live": true })),
            Some(task) => (false, json!({ "live": false, "reason": format!("the task {task} panics repeatedly") })),
        }
    }

    pub async fn report_unconfigured_sinks(&self, pipelines: &Pipelines) -> anyhow::Result<()> {
        for (sink, stats) in self.spool.get_queue_stats().await? {
            if stats.events > 0 && !pipelines.contains_key(&sink) {
                tracing::warn!(
                    sink,
                    events = stats.events,
                    "events wait for a sink that is not in the settings; they stay queued until a sink of that name is configured"
                );
            }
        }
        Ok(())
    }

    /// Returns readiness and the body of `/health`. Ready means that the spool accepts writes, whatever the state of
    /// the stores. `with_reasons` includes the error of each sink that is down.
    pub async fn get_health(&self, pipelines: &Pipelines, with_reasons: bool) -> (bool, Value) {
        let (spool_error, mut queue_stats) =
            (self.spool.check_health().await, self.refresh_queue_stats(pipelines).await);
        let rejected_count = queue_stats.remove(GATEWAY).unwrap_or_default().dead_letters;
        let sinks = queue_stats.into_iter().map(|(name, stats)| {
            let (state, reason) = match pipelines.get(&name).map(|pipeline| pipeline.outage()) {
                None => ("unconfigured", None),
                Some(None) => ("up", None),
                Some(Some(reason)) => ("down", with_reasons.then(|| reason.to_string())),
            };
            (name, SinkHealth { state, reason, stats })
        });
        let sinks: BTreeMap<_, _> =
            sinks.filter(|(_, sink)| sink.state != "unconfigured" || sink.stats != QueueStats::default()).collect();
        let (is_live, _) = self.get_liveness();
        let quarantined = self.spool.get_damage_report().quarantined;
        let status = match spool_error {
            Some(_) => "failing",
            None if is_live && quarantined.is_empty() && sinks.values().all(|sink| sink.state == "up") => "ok",
            None => "degraded",
        };
        let is_ready = spool_error.is_none();
        (
            is_ready,
            json!({ "status": status, "live": is_live, "ready": is_ready, "reason": spool_error, "refusedNotifications": rejected_count, "damagedSpools": quarantined, "sinks": sinks }),
        )
    }

    pub async fn render_metrics(&self, pipelines: &Pipelines) -> String {
        self.refresh_queue_stats(pipelines)
            .await
            .into_iter()
            .for_each(|(sink, stats)| telemetry::set_queue_stats(&sink, stats));
        telemetry::set_dropped_log_lines(log_queue::count_dropped_lines());
        let damage = self.spool.get_damage_report();
        let counts = [
            ("row", damage.damaged_row_count),
            ("file", damage.damaged_file_count),
            ("replaced", damage.replaced_file_count),
        ];
        telemetry::set_spool_damage(damage.quarantined.len(), counts);
        self.metrics.render()
    }

    /// Includes each of `pipelines` and the gateway. If the spool cannot be read, returns the cached statistics.
    async fn refresh_queue_stats(&self, pipelines: &Pipelines) -> BTreeMap<String, QueueStats> {
        let current = self.spool.get_queue_stats().await;
        let mut cached = self.queue_stats.lock();
        if let Ok(current) = current {
            cached.values_mut().for_each(|stats| *stats = QueueStats::default());
            cached.extend(current);
        }
        for name in pipelines.keys().cloned().chain([GATEWAY.into()]) {
            cached.entry(name).or_default();
        }
        cached.clone()
    }
}

/// Histogram samples accumulate until they are rendered, and there may be no scraper.
async fn run_metrics_upkeep(metrics: PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        metrics.run_upkeep();
    }
}
