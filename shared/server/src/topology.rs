//! The running sinks, and the gateway that routes to them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use albireo_core::{Settings, gateway::Gateway, ingest::Ingest, pipeline::Pipeline};
use albireo_spool::{SinkWorker, Spool};
use arc_swap::ArcSwap;
use futures::future::join_all;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::supervisor::Supervisor;

/// How long a cancelled sink may continue to deliver before its tasks are aborted.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(4);

/// Pipelines by sink name.
pub type Pipelines = BTreeMap<String, Arc<Pipeline>>;

/// An immutable view of the topology. A request uses one snapshot from authorisation to response.
pub struct Snapshot {
    pub gateway: Gateway,
    pub pipelines: Pipelines,
}

/// Owns the tasks of each sink, and publishes the current [`Snapshot`].
pub struct Topology {
    settings: Settings,
    spool: Spool,
    supervisor: Supervisor,
    snapshot: Arc<ArcSwap<Snapshot>>,
    tasks: BTreeMap<String, SinkTask>,
}

impl Topology {
    /// Creates a topology with no sinks.
    pub fn new(settings: Settings, spool: Spool, supervisor: Supervisor) -> Self {
        let snapshot = Arc::new(ArcSwap::from_pointee(build_snapshot(&settings, &spool, &[])));
        Self { settings, spool, supervisor, snapshot, tasks: BTreeMap::new() }
    }

    /// Returns the handle from which requests load the current snapshot, without a lock.
    pub fn share_snapshot(&self) -> Arc<ArcSwap<Snapshot>> {
        self.snapshot.clone()
    }

    /// Makes `sinks`, whose names must be unique, the running set.
    ///
    /// A running sink continues if `sinks` has the same `Arc` under its name, and is stopped otherwise. The gateway is
    /// swapped first; the spool queues the events of a sink whose task has not started yet.
    pub async fn apply(&mut self, sinks: &[Arc<Pipeline>]) {
        let snapshot = Arc::new(build_snapshot(&self.settings, &self.spool, sinks));
        self.snapshot.store(snapshot.clone());

        let is_obsolete = |name: &String, task: &mut SinkTask| {
            snapshot.pipelines.get(name).is_none_or(|pipeline| !Arc::ptr_eq(pipeline, &task.pipeline))
        };
        // Leases are held in a worker's memory, so it must stop before another starts under the same name.
        join_all(self.tasks.extract_if(.., is_obsolete).map(|(_, task)| task.stop())).await;
        for (name, pipeline) in &snapshot.pipelines {
            self.tasks
                .entry(name.clone())
                .or_insert_with(|| SinkTask::spawn(&self.supervisor, self.spool.clone(), pipeline.clone()));
        }
    }

    /// Stops all sinks concurrently. Undelivered events remain in the spool.
    pub async fn stop(self) {
        join_all(self.tasks.into_values().map(SinkTask::stop)).await;
    }
}

fn build_snapshot(settings: &Settings, spool: &Spool, sinks: &[Arc<Pipeline>]) -> Snapshot {
    let routes = sinks.iter().map(|pipeline| pipeline.settings().to_route());
    Snapshot {
        gateway: Gateway::new(&settings.token, Ingest::new(settings, routes, Arc::new(spool.clone()))),
        pipelines: sinks.iter().map(|pipeline| (pipeline.settings().name.clone(), pipeline.clone())).collect(),
    }
}

/// The delivery and maintenance loops of one sink. Dropping it aborts both.
struct SinkTask {
    pipeline: Arc<Pipeline>,
    cancellation: CancellationToken,
    delivery: AbortOnDropHandle<()>,
    _maintenance: AbortOnDropHandle<()>,
}

impl SinkTask {
    fn spawn(supervisor: &Supervisor, spool: Spool, pipeline: Arc<Pipeline>) -> Self {
        let (worker, cancellation) = (SinkWorker::new(spool, pipeline.clone()), CancellationToken::new());
        let (maintenance_worker, worker_cancellation) = (worker.clone(), cancellation.clone());
        let name = &pipeline.settings().name;
        let maintenance = supervisor.spawn_task(format!("maintenance:{name}"), move || {
            let worker = maintenance_worker.clone();
            async move { worker.run_maintenance().await }
        });
        let delivery = supervisor.spawn_task(format!("delivery:{name}"), move || {
            let (worker, cancellation) = (worker.clone(), worker_cancellation.clone());
            async move { worker.run(cancellation).await }
        });
        Self { pipeline, cancellation, delivery, _maintenance: maintenance }
    }

    async fn stop(mut self) {
        self.cancellation.cancel();
        _ = timeout(DRAIN_TIMEOUT, &mut self.delivery).await;
    }
}
