//! Counts the attempts that an event gets after its destination was locked.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use albireo_core::{
    DestinationBatch, RetryAction, Settings, Sink, SinkError,
    gateway::Gateway,
    ingest::Ingest,
    pipeline::Pipeline,
    sink::{BatchScope, BatchSettings, RejectedUpdate},
    testing::TEST_REGISTRY,
};
use albireo_spool::{SinkWorker, Spool};
use anyhow::anyhow;
use async_trait::async_trait;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Covers four deliveries: the first, and the retries after at most 0.5, 1.5 and 3.5 seconds.
const LOCK_DURATION: Duration = Duration::from_millis(4500);

/// Reports a lock for [`LOCK_DURATION`] from its first write, and afterwards an error of unknown cause.
struct LockedSink {
    first_write_time: OnceLock<Instant>,
    unknown_error_count: Arc<AtomicUsize>,
}

#[async_trait]
impl Sink for LockedSink {
    fn get_batch_settings(&self) -> BatchSettings {
        BatchSettings { scope: BatchScope::Destination, max_updates: 1, concurrency: 1 }
    }

    async fn write(&self, _: &[DestinationBatch<'_>]) -> Result<Vec<RejectedUpdate>, SinkError> {
        if self.first_write_time.get_or_init(Instant::now).elapsed() < LOCK_DURATION {
            return Err(RetryAction::RetryDestination.with_cause(anyhow!("the table is locked")));
        }
        self.unknown_error_count.fetch_add(1, SeqCst);
        Err(RetryAction::RetryLimited.with_cause(anyhow!("unknown error")))
    }

    async fn check_health(&self) -> Result<String, SinkError> {
        Ok("locked".into())
    }
}

#[tokio::test]
async fn a_lock_wait_consumes_no_attempt() {
    let data_directory = tempfile::tempdir().unwrap();
    let mut settings = Settings::default();
    settings.data_dir = data_directory.path().into();
    let spool = Spool::open(&settings).unwrap();
    let sink_settings = TEST_REGISTRY.parse_sink("test:").unwrap();
    let gateway = Gateway::new(&[], Ingest::new(&settings, [sink_settings.to_route()], Arc::new(spool.clone())));
    let (request, ()) = http::Request::post("/notify").body(()).unwrap().into_parts();
    let body = br#"{"data":[{"id":"Pump1","flow":1}]}"#;
    gateway.ingest_notification(gateway.authorise_request(&request).unwrap(), &request.headers, body).await.unwrap();

    let unknown_error_count = Arc::<AtomicUsize>::default();
    let sink = LockedSink { first_write_time: OnceLock::new(), unknown_error_count: unknown_error_count.clone() };
    let worker = SinkWorker::new(spool.clone(), Arc::new(Pipeline::new(sink_settings, Box::new(sink))));
    let shutdown = CancellationToken::new();
    let wait_for_dead_letter = async {
        while spool.get_queue_stats().await.unwrap()["test"].dead_letters == 0 {
            sleep(Duration::from_millis(100)).await;
        }
        shutdown.cancel();
    };
    let run = async { tokio::join!(worker.run(shutdown.clone()), wait_for_dead_letter) };
    timeout(Duration::from_secs(120), run).await.expect("expected a dead letter within 120 seconds");
    assert_eq!(unknown_error_count.load(SeqCst), 5);
}
