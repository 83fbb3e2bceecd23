//! Limits concurrent inserts. Once the server is saturated, more concurrency reduces throughput.

use std::time::{Duration, Instant};

use albireo_core::SinkError;
use albireo_mongo::MongoClient;
use tokio::{
    sync::{OnceCell, Semaphore, SemaphorePermit},
    time::timeout,
};

/// An insert acquires one permit per document, up to this number.
const PERMITS_PER_INSERT: usize = 500;
/// The concurrency is `MIN_CONCURRENCY` plus one per millisecond of round-trip time, up to `MAX_CONCURRENCY`.
const MIN_CONCURRENCY: u128 = 2;
const MAX_CONCURRENCY: u128 = 16;
/// After this timeout an insert proceeds without permits, because inserts into a locked collection could hold them
/// indefinitely.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct InsertLimiter(OnceCell<Semaphore>);

impl InsertLimiter {
    pub async fn acquire(
        &self,
        client: &MongoClient,
        document_count: usize,
    ) -> Result<Option<SemaphorePermit<'_>>, SinkError> {
        let build_semaphore = async || {
            let mut round_trip = Duration::MAX;
            // Uses the minimum of three pings, because the first may include connection setup.
            for _ in 0..3 {
                let started = Instant::now();
                client.ping().await?;
                round_trip = round_trip.min(started.elapsed());
            }
            Ok(Semaphore::new(
                PERMITS_PER_INSERT * (MIN_CONCURRENCY + round_trip.as_millis()).min(MAX_CONCURRENCY) as usize,
            ))
        };
        let semaphore = self.0.get_or_try_init::<SinkError, _, _>(build_semaphore).await?;
        Ok(timeout(ACQUIRE_TIMEOUT, semaphore.acquire_many(document_count.min(PERMITS_PER_INSERT) as u32))
            .await
            .ok()
            .and_then(Result::ok))
    }
}
