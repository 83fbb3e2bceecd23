//! Detects the ledger entries whose aggregates no longer exist, because their collection was dropped or emptied.
//!
//! A batch that is applied to an empty collection first records its number. Entries with a lower number are obsolete,
//! and so are all entries of a collection that is empty.

use albireo_core::SinkError;
use albireo_mongo::{ClassifyError, MongoClient, get_internal_namespace};
use jiff::Timestamp;
use mongodb::{
    Namespace,
    bson::{Document, doc},
};
use serde::Deserialize;

const GENERATIONS_COLLECTION: &str = "sth_generations";

/// A stored format. Its `_id` is the collection's name.
#[derive(Deserialize)]
struct Generation {
    first_batch: i64,
}

/// Records `batch_number` as the first batch of `collection` if that is empty. Must precede the batch's inserts.
pub async fn record_first_batch(
    client: &MongoClient,
    collection: &Namespace,
    batch_number: i64,
) -> Result<(), SinkError> {
    if is_empty(client, collection).await? {
        let generations = client.get_collection::<Document>(&get_internal_namespace(GENERATIONS_COLLECTION)).await?;
        let update = doc! { "$max": { "first_batch": batch_number }, "$set": { "sink": &client.sink_name } };
        generations.update_one(doc! { "_id": collection.to_string() }, update).upsert(true).await.classify()?;
    }
    Ok(())
}

/// Returns the lowest number of a committed batch that `collection` still includes, or `i64::MAX` if it is empty.
pub async fn fetch_first_batch(client: &MongoClient, collection: &Namespace) -> Result<i64, SinkError> {
    // In this order, a collection that another writer refills concurrently is never paired with its previous number.
    if is_empty(client, collection).await? {
        return Ok(i64::MAX);
    }
    let generations = client.get_collection::<Generation>(&get_internal_namespace(GENERATIONS_COLLECTION)).await?;
    let generation = generations.find_one(doc! { "_id": collection.to_string() }).await.classify()?;
    Ok(generation.map_or(0, |generation| generation.first_batch))
}

/// Deletes the sink's records from before `redelivery_cutoff`. The ledger must have been pruned up to that time.
pub async fn prune_generations(client: &MongoClient, redelivery_cutoff: Timestamp) -> Result<(), SinkError> {
    let filter = doc! { "first_batch": { "$lt": redelivery_cutoff.as_microsecond() }, "sink": &client.sink_name };
    client.delete_matching(&get_internal_namespace(GENERATIONS_COLLECTION), &filter).await
}

async fn is_empty(client: &MongoClient, collection: &Namespace) -> Result<bool, SinkError> {
    let collection = client.get_collection::<Document>(collection).await?;
    Ok(collection.find_one(doc! {}).projection(doc! { "_id": 1 }).await.classify()?.is_none())
}
