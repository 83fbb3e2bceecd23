//! Aggregates each event exactly once, without transactions.
//!
//! Each collection has a [`Head`] that contains at most one open [`Batch`]. A writer
//!
//! 1. reads the head and commits its open batch, regardless of which writer opened it;
//! 2. removes the events that are in the ledger from its input;
//! 3. opens the next batch with the remaining events by compare-and-swap on the head, and restarts on a conflict;
//! 4. commits the batch: applies it to the aggregates, records its events in the ledger and clears it from the head.
//!
//! A stored batch is immutable, and each part of step 4 is idempotent, also when several writers run it concurrently.
//! Step 3 succeeds only if no batch has been opened since step 1, so step 2 has observed every earlier batch.

use std::collections::{HashMap, HashSet};

use albireo_core::{Destination, EntityUpdate, RetryAction, SinkError, sink::RejectedUpdate};
use albireo_mongo::{
    ClassifyError, CollectionSpec, MAX_DOCUMENT_BYTES, MongoClient, VersionedUpdate, WriteCommand,
    compute_next_version, get_internal_namespace, to_bson_binary,
};
use anyhow::anyhow;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use mongodb::{
    Namespace,
    bson::{Binary, RawArrayBuf, RawBson, cstr, doc, rawdoc, serialize_to_raw_document_buf},
};
use serde::{Deserialize, Serialize};

use crate::{
    accumulator::{Accumulator, AggregationRules},
    aggregate::{self, Delta},
    generation::fetch_first_batch,
};

const HEADS_COLLECTION: &str = "sth_heads";
/// Contains one document per committed batch, with the ids of its events.
const LEDGER_COLLECTION: &str = "sth_ledger";
/// A batch accepts no more events once it exceeds this size.
const BATCH_THRESHOLD_BYTES: usize = 4 << 20;
/// The number of collections written concurrently. Each write buffers its new documents in memory.
const COLLECTION_CONCURRENCY: usize = 16;

/// The updates of one write that have the same collection.
pub struct CollectionBatch<'a> {
    pub destination: &'a Destination,
    pub collection: Namespace,
    pub updates: Vec<&'a EntityUpdate<'a>>,
}

/// A collection's journal state. A stored format, like [`Batch`] and [`LedgerEntry`].
#[derive(Deserialize)]
struct Head {
    #[serde(rename = "_id")]
    collection: String,
    /// The number of the last batch opened.
    version: i64,
    /// The name of the sink that opened that batch.
    sink: String,
    #[serde(default)]
    unfinished: bool,
    batch: Option<Batch>,
}

#[derive(Deserialize, Serialize)]
struct Batch {
    events: Vec<Binary>,
    deltas: Vec<Delta>,
}

#[derive(Deserialize)]
struct LedgerEntry {
    #[serde(rename = "_id")]
    id: BatchId,
    events: Vec<Binary>,
}

#[derive(Deserialize)]
struct BatchId {
    #[serde(rename = "batch")]
    number: i64,
    #[serde(rename = "of")]
    collection: String,
}

/// A batch that is stored in its collection's [`Head`] and is not committed yet.
struct OpenBatch<'s> {
    input: &'s CollectionBatch<'s>,
    number: i64,
    sink: String,
    batch: Batch,
}

fn build_ledger_id(update: &EntityUpdate) -> Binary {
    to_bson_binary(&update.id.to_bytes()).to_binary()
}

pub async fn aggregate_once(
    client: &MongoClient,
    rules: &AggregationRules,
    spec: &CollectionSpec,
    mut inputs: Vec<CollectionBatch<'_>>,
) -> Result<Vec<RejectedUpdate>, SinkError> {
    let ledger_spec = CollectionSpec::with_index("events", ["events"]);
    client.ensure_collection(&get_internal_namespace(LEDGER_COLLECTION), &ledger_spec).await?;
    let ensure_collection = async |input: &CollectionBatch<'_>| {
        client
            .ensure_collection(&input.collection, spec)
            .await
            .map_err(|error| error.with_destination(input.destination))
    };
    stream::iter(inputs.iter().map(ensure_collection).collect_vec())
        .buffer_unordered(COLLECTION_CONCURRENCY)
        .try_collect::<()>()
        .await?;

    let mut rejected = Vec::new();
    while !inputs.is_empty() {
        let versions = recover_open_batches(client, &inputs).await?;
        remove_duplicates(client, &mut inputs).await?;

        let (mut versioned_updates, mut open_batches, mut consumed_counts) = (Vec::new(), Vec::new(), Vec::new());
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| !input.updates.is_empty()) {
            let name = input.collection.to_string();
            let expected_version = versions.get(&name).copied().unwrap_or(0);
            let (number, Some(batch)) = (compute_next_version(expected_version), build_batch(rules, &input.updates))
            else {
                let cause = anyhow!("the entity's aggregates exceed 16 MiB; notify fewer attributes");
                rejected
                    .push(RejectedUpdate { id: input.updates[0].id, failure: RetryAction::Reject.with_cause(cause) });
                consumed_counts.push((index, 1));
                continue;
            };
            let serialized =
                serialize_to_raw_document_buf(&batch).map_err(|error| RetryAction::Reject.with_cause(error))?;
            let state = rawdoc! {
                "version": number, "sink": client.sink_name.as_str(), "unfinished": true, "batch": serialized,
            };
            versioned_updates.push(VersionedUpdate { id: name.into(), expected_version, state });
            open_batches.push(Some((index, OpenBatch { input, number, sink: client.sink_name.clone(), batch })));
        }
        for index in client.compare_and_swap(&get_internal_namespace(HEADS_COLLECTION), versioned_updates).await? {
            open_batches[index] = None;
        }
        consumed_counts
            .extend(open_batches.iter().flatten().map(|(index, open_batch)| (*index, open_batch.batch.events.len())));
        commit_batches(client, open_batches.into_iter().flatten().map(|(_, open_batch)| open_batch).collect()).await?;

        consumed_counts.into_iter().for_each(|(index, count)| _ = inputs[index].updates.drain(..count));
        inputs.retain(|input| !input.updates.is_empty());
    }
    Ok(rejected)
}

/// Builds a batch from a prefix of `updates`. Returns `None` if the first update alone exceeds `MAX_DOCUMENT_BYTES`.
fn build_batch(rules: &AggregationRules, updates: &[&EntityUpdate]) -> Option<Batch> {
    let (mut accumulator, mut events) = (Accumulator::new(rules), Vec::new());
    for update in updates {
        accumulator.add_update(update);
        if accumulator.estimated_bytes > MAX_DOCUMENT_BYTES {
            return if events.is_empty() { None } else { build_batch(rules, &updates[..events.len()]) };
        }
        events.push(build_ledger_id(update));
        if accumulator.estimated_bytes > BATCH_THRESHOLD_BYTES {
            break;
        }
    }
    Some(Batch { events, deltas: accumulator.into_deltas() })
}

/// Step 1. Returns the version of each head. All batches up to that version are then committed.
async fn recover_open_batches(
    client: &MongoClient,
    inputs: &[CollectionBatch<'_>],
) -> Result<HashMap<String, i64>, SinkError> {
    let by_name: HashMap<_, _> = inputs.iter().map(|input| (input.collection.to_string(), input)).collect();
    let names = by_name.keys().cloned().map(RawBson::from).collect_vec();
    let namespace = get_internal_namespace(HEADS_COLLECTION);
    let heads: Vec<Head> =
        client.find_by_values(&namespace, (cstr!("_id"), &names), rawdoc! {}, rawdoc! { "batch": 0 }).await?;
    let heads_collection = client.get_collection::<Head>(&namespace).await?;
    let mut open_batches = Vec::new();
    for Head { collection, version, .. } in heads.iter().filter(|head| head.unfinished) {
        // `findAndModify` waits until the batch is durable. A batch that could be rolled back must not be applied.
        let filter = doc! { "_id": collection, "version": version, "unfinished": true };
        let head = heads_collection.find_one_and_update(filter, doc! { "$inc": { "resumed": 1 } }).await.classify()?;
        if let Some(Head { version: number, sink, batch: Some(batch), .. }) = head {
            open_batches.push(OpenBatch { input: by_name[collection], number, sink, batch });
        }
    }
    commit_batches(client, open_batches).await?;
    Ok(heads.into_iter().map(|head| (head.collection, head.version)).collect())
}

/// Step 2. Removes from `inputs` the updates that have a ledger entry whose aggregates still exist.
async fn remove_duplicates(client: &MongoClient, inputs: &mut [CollectionBatch<'_>]) -> Result<(), SinkError> {
    let ids = inputs.iter().flat_map(|input| &input.updates).map(|update| build_ledger_id(update).into()).collect_vec();
    let filter = rawdoc! { "sink": client.sink_name.as_str() };
    let entries: Vec<LedgerEntry> = client
        .find_by_values(&get_internal_namespace(LEDGER_COLLECTION), (cstr!("events"), &ids), filter, rawdoc! {})
        .await?;
    let entries = entries.into_iter().into_group_map_by(|entry| entry.id.collection.clone());
    let filter_input = async |input: &mut CollectionBatch<'_>| {
        let Some(entries) = entries.get(&input.collection.to_string()) else { return Ok(()) };
        let first_batch = fetch_first_batch(client, &input.collection).await;
        let first_batch = first_batch.map_err(|error| error.with_destination(input.destination))?;
        let valid_entries = entries.iter().filter(|entry| entry.id.number >= first_batch);
        let committed_ids: HashSet<_> = valid_entries.flat_map(|entry| &entry.events).map(|id| &id.bytes[..]).collect();
        input.updates.retain(|update| !committed_ids.contains(&update.id.to_bytes()[..]));
        Ok(())
    };
    stream::iter(inputs.iter_mut().map(filter_input).collect_vec())
        .buffer_unordered(COLLECTION_CONCURRENCY)
        .try_collect()
        .await
}

/// Step 4. A failure in one collection does not prevent the other batches from being committed.
async fn commit_batches(client: &MongoClient, open_batches: Vec<OpenBatch<'_>>) -> Result<(), SinkError> {
    let applications = open_batches.iter().map(|open_batch| {
        aggregate::apply_batch(client, &open_batch.input.collection, open_batch.number, &open_batch.batch.deltas)
    });
    let results: Vec<_> = stream::iter(applications.collect_vec()).buffered(COLLECTION_CONCURRENCY).collect().await;
    let (mut entries, mut clear_statements, mut outcome) = (Vec::new(), Vec::new(), Ok(()));
    for (OpenBatch { input, number, sink, batch }, result) in open_batches.into_iter().zip(results) {
        if let Err(mut error) = result {
            // A partially applied batch must be committed, so none of its events can be dead-lettered.
            if error.retry_action != RetryAction::RetrySink {
                error.retry_action = RetryAction::RetryDestination;
            }
            outcome = outcome.and(Err(error.with_destination(input.destination)));
            continue;
        }
        let (name, events) = (input.collection.to_string(), RawArrayBuf::from_iter(&batch.events));
        entries.push(rawdoc! { "_id": { "batch": number, "of": name.as_str() }, "sink": sink, "events": events });
        let clear = rawdoc! { "$unset": { "unfinished": true, "batch": true, "resumed": true } };
        clear_statements.push(rawdoc! { "q": { "_id": name, "version": number }, "u": clear });
    }
    client
        .bulk_write(&get_internal_namespace(LEDGER_COLLECTION), WriteCommand::Insert, &entries)
        .await?
        .into_duplicate_indexes()?;
    client
        .bulk_write(&get_internal_namespace(HEADS_COLLECTION), WriteCommand::Update, &clear_statements)
        .await?
        .into_duplicate_indexes()?;
    outcome
}

/// Deletes the sink's ledger entries and idle heads that are older than `redelivery_cutoff`. A batch number is a Unix
/// time in microseconds.
pub async fn prune_batches(client: &MongoClient, redelivery_cutoff: Timestamp) -> Result<(), SinkError> {
    let (sink, number) = (&client.sink_name, redelivery_cutoff.as_microsecond());
    client
        .delete_matching(
            &get_internal_namespace(LEDGER_COLLECTION),
            &doc! { "_id": { "$lt": { "batch": number } }, "sink": sink },
        )
        .await?;
    client
        .delete_matching(
            &get_internal_namespace(HEADS_COLLECTION),
            &doc! { "version": { "$lt": number }, "sink": sink, "unfinished": { "$ne": true } },
        )
        .await
}
