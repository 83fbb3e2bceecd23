//! Coalesces the queued writes to one table into one call, whose overhead equals the cost of hundreds of records.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::OnceCell;

use crate::api::Error;

const MAX_RECORDS_PER_CALL: usize = 5000;

#[derive(Default)]
pub struct WriteCoalescer(Mutex<Weak<PendingWrite>>);

struct PendingWrite {
    /// `None` once the records have been taken for sending.
    records: Mutex<Option<Vec<Box<RawValue>>>>,
    is_stored: OnceCell<bool>,
}

impl WriteCoalescer {
    /// Returns whether `records` were stored. One of the coalesced callers awaits its `acquire_locks` and calls its
    /// `write_records` with the records of all of them.
    pub async fn submit<T>(
        &self,
        records: &[impl Serialize],
        acquire_locks: impl Future<Output = Result<T, Error>>,
        write_records: impl AsyncFnOnce(&[Box<RawValue>]) -> Result<(), Error>,
    ) -> bool {
        let Ok(records) = records.iter().map(to_raw_value).collect() else { return false };
        let pending = self.enqueue_records(records);
        let flush = || async {
            let guards = acquire_locks.await;
            // `None` if the caller that took the records was cancelled. Whether CKAN stored them is unknown.
            let Some(records) = pending.records.lock().take() else { return false };
            guards.is_ok() && write_records(&records).await.is_ok()
        };
        *pending.is_stored.get_or_init(flush).await
    }

    fn enqueue_records(&self, records: Vec<Box<RawValue>>) -> Arc<PendingWrite> {
        let mut latest = self.0.lock();
        if let Some(pending) = latest.upgrade()
            && let Some(queued) = &mut *pending.records.lock()
            && queued.len() + records.len() <= MAX_RECORDS_PER_CALL
        {
            queued.extend(records);
            return pending.clone();
        }
        let pending = Arc::new(PendingWrite { records: Mutex::new(Some(records)), is_stored: OnceCell::new() });
        *latest = Arc::downgrade(&pending);
        pending
    }
}
