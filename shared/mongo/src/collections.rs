//! Creates collections, registers the ones that each sink writes, and applies retention to them.

use std::time::Instant;

use albireo_core::{RetryAction, SinkError, sink::SCHEMA_CACHE_TTL};
use mongodb::{
    Collection, IndexModel, Namespace,
    bson::{Binary, Bson, DateTime, Document, doc, rawdoc},
    options::IndexOptions,
};
use serde::Deserialize;

use crate::{
    ClassifyError, MongoClient, WriteCommand,
    errors::{NAMESPACE_EXISTS, NAMESPACE_NOT_FOUND},
    get_internal_namespace,
};

/// Lists the history collections that each sink has written to.
const REGISTRY_COLLECTION: &str = "collections";
/// Building an index on a larger collection would delay its writes.
const MAX_DOCUMENTS_TO_INDEX: u64 = 1_000_000;
const DELETE_BATCH_SIZE: i64 = 1000;

/// The index and options of a new collection.
#[derive(Clone, Debug)]
pub struct CollectionSpec {
    index: IndexModel,
    pub cap: Option<CappedLimits>,
    /// Whether `retention` applies to it.
    pub is_history: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CappedLimits {
    pub bytes: u64,
    pub documents: u64,
}

#[derive(Deserialize)]
struct RegistryEntry {
    #[serde(rename = "_id")]
    id: RegistryKey,
}

#[derive(Deserialize)]
struct RegistryKey {
    database: String,
    collection: String,
}

impl CollectionSpec {
    /// Describes a collection with one index, `name`, that is ascending on each of `keys`.
    pub fn with_index<'a>(name: &str, keys: impl IntoIterator<Item = &'a str>) -> Self {
        Self { index: build_index(name, keys), cap: None, is_history: false }
    }
}

fn build_index<'a>(name: &str, keys: impl IntoIterator<Item = &'a str>) -> IndexModel {
    let keys: Document = keys.into_iter().map(|key| (key.to_owned(), Bson::Int32(1))).collect();
    IndexModel::builder().keys(keys).options(IndexOptions::builder().name(name.to_owned()).build()).build()
}

/// Returns the first key of each index, or an empty list if `collection` does not exist.
async fn list_leading_keys(collection: &Collection<Document>) -> Result<Vec<String>, SinkError> {
    let mut keys = Vec::new();
    if let Some(mut indexes) = collection.list_indexes().await.ignore_code(NAMESPACE_NOT_FOUND)? {
        while indexes.advance().await.classify()? {
            keys.extend(indexes.deserialize_current().classify()?.keys.keys().next().cloned());
        }
    }
    Ok(keys)
}

impl MongoClient {
    /// Creates the collection and its index if they are missing. An existing collection is left unchanged if it has a
    /// secondary index or at least `MAX_DOCUMENTS_TO_INDEX` documents.
    pub async fn ensure_collection(&self, namespace: &Namespace, spec: &CollectionSpec) -> Result<(), SinkError> {
        // The cache entry expires because a write silently recreates a dropped collection without its index.
        let is_cached = self
            .verified_collections
            .get(namespace)
            .is_some_and(|verified_at| verified_at.elapsed() < SCHEMA_CACHE_TTL);
        // A collection cannot be capped after creation, so a capped one is checked before every write.
        if is_cached && spec.cap.is_none() {
            return Ok(());
        }
        if spec.is_history && !is_cached {
            let entry = rawdoc! {
                "sink": self.sink_name.as_str(),
                "database": namespace.db.as_str(),
                "collection": namespace.coll.as_str(),
            };
            self.bulk_write(
                &get_internal_namespace(REGISTRY_COLLECTION),
                WriteCommand::Insert,
                &[rawdoc! { "_id": entry }],
            )
            .await?
            .into_duplicate_indexes()?;
        }
        if let Err(mut error) = self.create_collection(namespace, spec).await {
            // A database whose name differs only in case may have been created since this name was cached.
            self.database_cache.retain(|_, database| *database != namespace.db);
            if error.retry_action != RetryAction::RetrySink {
                error.retry_action = RetryAction::RetryDestination;
            }
            return Err(error);
        }
        self.verified_collections.insert(namespace.clone(), Instant::now());
        Ok(())
    }

    /// Returns the UUID that the server assigned to the collection, if any. Recreates a collection that was dropped.
    pub async fn fetch_collection_uuid(
        &self,
        namespace: &Namespace,
        spec: &CollectionSpec,
    ) -> Result<Option<Binary>, SinkError> {
        let database = self.get_database(&namespace.db).await?;
        loop {
            let mut found = database.list_collections().filter(doc! { "name": &namespace.coll }).await.classify()?;
            if found.advance().await.classify()? {
                return Ok(found.deserialize_current().classify()?.info.uuid);
            }
            self.verified_collections.remove(namespace);
            self.ensure_collection(namespace, spec).await?;
        }
    }

    async fn create_collection(&self, namespace: &Namespace, spec: &CollectionSpec) -> Result<(), SinkError> {
        let collection = self.get_collection(namespace).await?;
        let index_count = list_leading_keys(&collection).await?.len();
        if let (0, Some(CappedLimits { bytes, documents })) = (index_count, spec.cap) {
            let database = self.get_database(&namespace.db).await?;
            database
                .create_collection(&namespace.coll)
                .capped(true)
                .size(bytes)
                .max(documents)
                .await
                .ignore_code(NAMESPACE_EXISTS)?;
        }
        if index_count == 0
            || (index_count == 1 && collection.estimated_document_count().await.classify()? < MAX_DOCUMENTS_TO_INDEX)
        {
            collection.create_index(spec.index.clone()).await.classify()?;
        }
        Ok(())
    }

    /// Deletes the documents that match `filter` from every history collection that this sink has written to. `filter`
    /// must bound `time_field`, which is indexed if necessary.
    pub async fn expire_documents(&self, time_field: &str, filter: Document) -> Result<(), SinkError> {
        let registry = self.get_collection::<RegistryEntry>(&get_internal_namespace(REGISTRY_COLLECTION)).await?;
        // Least recently swept first, so that every collection is processed even if calls are cancelled.
        let mut entries =
            registry.find(doc! { "_id.sink": &self.sink_name }).sort(doc! { "swept": 1 }).await.classify()?;
        let mut outcome = Ok(());
        while entries.advance().await.classify()? {
            let RegistryKey { database, collection } = entries.deserialize_current().classify()?.id;
            let entry = doc! { "_id": { "sink": &self.sink_name, "database": &database, "collection": &collection } };
            registry.update_one(entry, doc! { "$set": { "swept": DateTime::now() } }).await.classify()?;
            match self.expire_collection(&Namespace::new(database, collection), time_field, &filter).await {
                Err(error) if error.retry_action == RetryAction::RetrySink => return Err(error),
                result => outcome = outcome.and(result),
            }
        }
        outcome
    }

    async fn expire_collection(
        &self,
        namespace: &Namespace,
        time_field: &str,
        filter: &Document,
    ) -> Result<(), SinkError> {
        let collection = self.get_collection(namespace).await?;
        let keys = list_leading_keys(&collection).await?;
        if !keys.is_empty() && !keys.iter().any(|key| key == time_field) {
            collection.create_index(build_index("albireo_retention", [time_field])).await.classify()?;
        }
        self.delete_matching(namespace, filter).await
    }

    /// Deletes the documents that match `filter`, in batches of `DELETE_BATCH_SIZE`.
    pub async fn delete_matching(&self, namespace: &Namespace, filter: &Document) -> Result<(), SinkError> {
        let collection = self.get_collection::<Document>(namespace).await?;
        loop {
            let query = collection.find(filter.clone()).projection(doc! { "_id": 1 }).limit(DELETE_BATCH_SIZE);
            let (mut cursor, mut ids) = (query.await.classify()?, Vec::new());
            while cursor.advance().await.classify()? {
                ids.extend(cursor.deserialize_current().classify()?.remove("_id"));
            }
            if ids.is_empty() {
                return Ok(());
            }
            collection.delete_many(doc! { "$and": [{ "_id": { "$in": ids } }, filter] }).await.classify()?;
        }
    }
}
