//! Repartitions a backlog incrementally by [partition key](Pipeline::compute_partition_key).
//!
//! A store has a fixed cost per key in a write, and in arrival order every event may have a different key. Keys are
//! therefore hashed into partitions, which deliveries visit round-robin. A partitioned chunk holds the events of one
//! partition in arrival order. Its `due` is not a time but the sequence number of that partition's next visit, counted
//! from [`FIRST_SEQUENCE`].

use std::collections::HashSet;

use albireo_core::{Event, pipeline::Pipeline};
use itertools::Itertools;
use rusqlite::Result;
use tokio::task::spawn_blocking;

use crate::{SinkWorker, chunk::Chunk, database::SpoolDatabase, queue::LeasedChunk, retry::RetryState};

/// The uncompressed size at which a step stops loading chunks. A step with less than a quarter of it is skipped.
const MAX_STEP_TEXT_BYTES: usize = 12 << 20;
const MAX_STEP_STORED_BYTES: usize = 8 << 20;
const PARTITION_COUNT: usize = 128;
/// The size at which a partition's buffer is compressed.
const PARTITION_BUFFER_BYTES: usize = 32 << 10;
/// Sequence numbers are negative, so they sort before every timestamp.
const FIRST_SEQUENCE: i64 = i64::MIN / 2;

/// The partition index, chunk and retry state of each output chunk, and the number of distinct keys.
struct PartitionedChunks {
    chunks: Vec<(usize, Chunk, RetryState)>,
    key_count: usize,
}

impl SinkWorker {
    /// Runs one step on one tenant's backlog, if that is large enough. Returns the number of distinct keys in the step.
    pub(crate) async fn repartition_backlog(&self, leased_ids: HashSet<i64>, round: usize) -> Option<usize> {
        let (sink, pipeline) = (self.sink_name().to_owned(), self.pipeline.clone());
        let unpartitioned = self
            .spool
            .run_in_transaction(move |database| database.load_unpartitioned_chunks(&sink, &leased_ids, round))
            .await
            .ok()??;
        let (partitioned, unpartitioned) =
            spawn_blocking(move || (partition_chunks(&pipeline, &unpartitioned), unpartitioned)).await.ok()?;
        let (sink, key_count) = (self.sink_name().to_owned(), partitioned.key_count);
        self.spool
            .run_in_transaction(move |database| database.replace_chunks(&sink, &unpartitioned, partitioned))
            .await
            .ok()
            .map(|()| key_count)
    }
}

impl SpoolDatabase {
    /// Loads the input of one step, from the tenant at index `round` modulo the tenant count.
    fn load_unpartitioned_chunks(
        &self,
        sink: &str,
        leased_ids: &HashSet<i64>,
        round: usize,
    ) -> Result<Option<Vec<LeasedChunk>>> {
        let (mut chunks, mut text_bytes, mut stored_bytes) = (Vec::new(), 0, 0);
        let tenants = self.list_tenants_round_robin(sink, "")?;
        let Some(tenant) = round.checked_rem(tenants.len()).map(|index| &tenants[index]) else { return Ok(None) };
        self.for_each_due_chunk(sink, tenant, 0, |id, _| {
            if !leased_ids.contains(&id)
                && let Some(leased) = self.load_chunk(id, sink, tenant)?
            {
                (text_bytes, stored_bytes) =
                    (text_bytes + leased.chunk.text_size(), stored_bytes + leased.chunk.body.len());
                chunks.push(leased);
            }
            Ok(text_bytes < MAX_STEP_TEXT_BYTES && stored_bytes < MAX_STEP_STORED_BYTES)
        })?;
        Ok((text_bytes >= MAX_STEP_TEXT_BYTES / 4).then_some(chunks))
    }

    /// Replaces the `unpartitioned` chunks with the `partitioned` ones.
    fn replace_chunks(&self, sink: &str, unpartitioned: &[LeasedChunk], partitioned: PartitionedChunks) -> Result<()> {
        if !self.is_lease_valid(sink, unpartitioned)? {
            return Ok(());
        }
        let tenant = &unpartitioned[0].tenant;
        let select = "SELECT min(due) FROM chunks WHERE sink = ? AND tenant = ? AND due >= ?";
        let min_due = self.query_i64(select, (sink, tenant, FIRST_SEQUENCE))?;
        // New chunks of the partition being delivered wait for its next visit, or it could starve the others.
        let next_sequence = min_due.filter(|due| *due < 0).map_or(FIRST_SEQUENCE, |due| due + 1);
        for (partition, chunk, retry_state) in partitioned.chunks {
            let sequence = next_sequence + (partition as i64 - next_sequence).rem_euclid(PARTITION_COUNT as i64);
            self.enqueue(sink, tenant, &[chunk], sequence, retry_state)?;
        }
        // Delete after inserting, so that SQLite does not reuse an id that a worker may still hold as leased.
        self.dequeue(sink, unpartitioned)
    }
}

#[derive(Clone, Default)]
struct Partition {
    buffered: Vec<Chunk>,
    flushed: Vec<Chunk>,
}

impl Partition {
    fn add_event(&mut self, event: &Event) {
        Chunk::from_event(event).append_to(&mut self.buffered);
        if self.buffered.iter().map(Chunk::text_size).sum::<usize>() >= PARTITION_BUFFER_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.flushed.extend(self.buffered.drain(..).map(Chunk::compress));
    }
}

/// Distributes the events of `unpartitioned` over partitions. A retried or unparsable chunk is kept intact.
fn partition_chunks(pipeline: &Pipeline, unpartitioned: &[LeasedChunk]) -> PartitionedChunks {
    let (mut partitions, mut chunks, mut keys) =
        (vec![Partition::default(); PARTITION_COUNT], Vec::new(), HashSet::new());
    for LeasedChunk { chunk, retry_state, .. } in unpartitioned {
        let text = (*retry_state == RetryState::default()).then(|| chunk.decode_text());
        let Some(Ok(events)) = text.as_deref().map(|text| Event::parse_ndjson(text).try_collect::<_, Vec<_>, _>())
        else {
            chunks.push((0, chunk.clone(), *retry_state));
            continue;
        };
        for event in &events {
            let mut partition_key = 0;
            // An event without a destination is dead-lettered on delivery.
            _ = pipeline.settings().layout.for_each_update(event, |destination, update| {
                partition_key = pipeline.compute_partition_key(&destination, &update)
            });
            keys.insert(partition_key);
            partitions[partition_key as usize % PARTITION_COUNT].add_event(event);
        }
    }
    for (index, mut partition) in partitions.into_iter().enumerate() {
        partition.flush();
        chunks.extend(partition.flushed.into_iter().map(|chunk| (index, chunk, RetryState::default())));
    }
    PartitionedChunks { chunks, key_count: keys.len() }
}
