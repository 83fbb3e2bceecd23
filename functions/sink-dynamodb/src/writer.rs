//! Writes a batch's items with concurrent `BatchWriteItem` requests.

use std::time::{Duration, Instant};

use albireo_core::{
    DestinationBatch, EntityUpdate, Layout, RetryAction, SinkError, pipeline::compute_backoff, sink::RejectedUpdate,
};
use anyhow::anyhow;
use aws_sdk_dynamodb::{
    Client,
    types::{PutRequest, WriteRequest},
};
use futures::{TryStreamExt, stream::FuturesOrdered};

use crate::{
    errors,
    item::ItemBuilder,
    options::Options,
    table::Table,
    value::{self, Item},
};

const MAX_ITEMS_PER_REQUEST: usize = 25;
/// Keeps a request under the 16 MB limit even with one more item, and with every byte escaped to six bytes of JSON.
const MAX_BYTES_PER_REQUEST: usize = 2 << 20;
const MAX_CONCURRENT_REQUESTS: usize = 4;
/// The number of consecutive attempts in which DynamoDB processes no item, after which the table backs off.
const MAX_UNPROCESSED_RETRIES: u32 = 5;
/// The maximum duration of a throttled write. Its progress is lost if the delivery times out.
const THROTTLING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Progress {
    /// The number of leading updates that are stored or rejected.
    completed_count: usize,
    rejected: Vec<RejectedUpdate>,
}

struct RequestResult {
    /// The number of leading updates that are complete once this request and all earlier ones succeed.
    completed_count: usize,
    was_throttled: bool,
}

/// Writes updates to `table`.
pub struct ItemWriter<'a> {
    pub client: &'a Client,
    pub layout: &'a Layout,
    pub options: &'a Options,
    pub table: &'a Table,
}

impl ItemWriter<'_> {
    pub async fn write_batch(&self, batch: &DestinationBatch<'_>) -> Result<Vec<RejectedUpdate>, SinkError> {
        let mut progress = Progress::default();
        match self.send_updates(batch.updates, &mut progress).await {
            // Only the remaining updates are retried; otherwise a backlog larger than the table's capacity would never
            // shrink.
            Err(failure)
                if failure.retry_action == RetryAction::RetryDestination
                    && !failure.cause.is::<errors::StaleTableError>() =>
            {
                let to_retry = |update: &EntityUpdate| RejectedUpdate {
                    id: update.id,
                    failure: failure.duplicate().with_destination(batch.destination),
                };
                progress.rejected.extend(batch.updates[progress.completed_count..].iter().map(to_retry));
            }
            result => result?,
        }
        Ok(progress.rejected)
    }

    /// Items are built lazily, because they use many times the memory of their event.
    async fn send_updates(&self, updates: &[EntityUpdate<'_>], progress: &mut Progress) -> Result<(), SinkError> {
        let (mut in_flight, started_at) = (FuturesOrdered::new(), Instant::now());
        let (mut request_items, mut request_bytes) = (Vec::new(), 0);
        for (index, update) in updates.iter().enumerate() {
            let items = ItemBuilder::new(self.layout, self.options, self.table, update);
            if let Err(cause) = items.check_sizes() {
                progress
                    .rejected
                    .push(RejectedUpdate { id: update.id, failure: RetryAction::Reject.with_cause(cause) });
                continue;
            }
            for item in items.build_items() {
                if request_items.len() == MAX_ITEMS_PER_REQUEST || request_bytes >= MAX_BYTES_PER_REQUEST {
                    in_flight.push_back(self.write_items(std::mem::take(&mut request_items), index));
                    request_bytes = 0;
                }
                if in_flight.len() == MAX_CONCURRENT_REQUESTS
                    && let Some(RequestResult { completed_count, was_throttled }) = in_flight.try_next().await?
                {
                    progress.completed_count = completed_count;
                    if was_throttled && completed_count > 0 && started_at.elapsed() > THROTTLING_TIMEOUT {
                        return Err(build_capacity_error(&self.table.name));
                    }
                }
                request_bytes += value::compute_item_size(&item);
                request_items.push(item);
            }
        }
        in_flight.push_back(self.write_items(request_items, updates.len()));
        while let Some(result) = in_flight.try_next().await? {
            progress.completed_count = result.completed_count;
        }
        Ok(())
    }

    async fn write_items(&self, items: Vec<Item>, completed_count: usize) -> Result<RequestResult, SinkError> {
        let table = &self.table.name;
        let build_request = |item| {
            let put = PutRequest::builder().set_item(Some(item)).build().expect("the item is set");
            WriteRequest::builder().put_request(put).build()
        };
        let mut requests: Vec<_> = items.into_iter().map(build_request).collect();
        let (mut stalled_attempts, mut was_throttled) = (0, false);
        while !requests.is_empty() {
            let sent_count = requests.len();
            let response = self.client.batch_write_item().request_items(table, requests).send().await;
            let unprocessed = response.map_err(errors::classify_write_error)?.unprocessed_items;
            requests = unprocessed.into_iter().flat_map(|tables| tables.into_values().flatten()).collect();
            stalled_attempts = if requests.len() < sent_count { 0 } else { stalled_attempts + 1 };
            if stalled_attempts == MAX_UNPROCESSED_RETRIES {
                return Err(build_capacity_error(table));
            }
            if !requests.is_empty() {
                was_throttled = true;
                tokio::time::sleep(compute_backoff(
                    stalled_attempts,
                    Duration::from_millis(50),
                    Duration::from_secs(1),
                ))
                .await;
            }
        }
        Ok(RequestResult { completed_count, was_throttled })
    }
}

fn build_capacity_error(table: &str) -> SinkError {
    RetryAction::RetryDestination
        .with_cause(anyhow!("table {table} keeps returning unprocessed items; it needs more write capacity"))
}
