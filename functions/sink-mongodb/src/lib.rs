//! The MongoDB sink: raw history in documents that STH-Comet can read, and latest values.

mod document;
mod field;
mod id;
mod insert_limiter;
mod latest;
mod options;
mod value;

use albireo_core::{
    Destination, DestinationBatch, EntityUpdate, EventId, RetryAction, Sink, SinkDescriptor, SinkError, SinkSettings,
    record::FixedColumn,
    sink::{BatchScope, BatchSettings, Grant, GrantRequest, RejectedUpdate},
    sink_settings::{AddressSyntax, Capabilities},
};
use albireo_mongo::{CollectionKind, CollectionSpec, MongoClient, MongoNamer, WriteCommand, to_bson_date};
use async_trait::async_trait;
use itertools::Itertools;
use jiff::Timestamp;
use mongodb::{
    Namespace,
    bson::{RawDocumentBuf, doc},
};

use self::{
    document::DocumentEncoder, id::IdFormat, insert_limiter::InsertLimiter, latest::LatestWriter, options::Options,
};

/// The size at which an insert is sent. It is small because the documents are copied several times in transit.
const INSERT_THRESHOLD_BYTES: usize = 128 << 10;

/// The MongoDB sink.
pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    name: "mongodb",
    schemes: &[("mongodb", AddressSyntax::Authority), ("mongodb+srv", AddressSyntax::Authority)],
    profile_defaults: &[albireo_mongo::PROFILE_DEFAULTS, options::PROFILE_DEFAULTS],
    capabilities: Capabilities { multi_tenant: true, latest_values: true, retention: true, state_per_entity: false },
    new_namer: |options| Ok(Box::new(MongoNamer::new(options.take()?, CollectionKind::History))),
    open_sink,
    open_reader: None,
    check_name_collision: None,
};

fn open_sink(settings: &SinkSettings) -> anyhow::Result<Box<dyn Sink>> {
    let (client, options) = MongoClient::new::<Options>(settings)?;
    let encoder = DocumentEncoder::new(&settings.layout, &options, options.identity_store)?;
    let mut spec = encoder.build_collection_spec(options.index);
    (spec.cap, spec.is_history) = (options.get_capped_limits()?, true);
    let latest_writer = LatestWriter::new(DocumentEncoder::new(&settings.layout, &options, true)?);
    Ok(Box::new(MongoDbSink {
        client,
        encoder,
        spec,
        id_format: options.id_format,
        latest_writer,
        limiter: InsertLimiter::default(),
    }))
}

struct MongoDbSink {
    client: MongoClient,
    encoder: DocumentEncoder,
    spec: CollectionSpec,
    id_format: IdFormat,
    latest_writer: LatestWriter,
    limiter: InsertLimiter,
}

impl MongoDbSink {
    async fn write_history(
        &self,
        namespace: &Namespace,
        updates: &[&EntityUpdate<'_>],
    ) -> Result<Vec<RejectedUpdate>, SinkError> {
        let attr_count: usize = updates.iter().map(|update| update.entity.attrs.len()).sum();
        if attr_count > 0 {
            self.client.ensure_collection(namespace, &self.spec).await?;
        }
        let _permit = self.limiter.acquire(&self.client, attr_count).await?;
        let (mut documents, mut event_ids, mut byte_count, mut rejected) = (Vec::new(), Vec::new(), 0, Vec::new());
        for update in updates {
            let encoded = self.encoder.encode_history(update, self.id_format);
            let reject =
                |cause| rejected.push(RejectedUpdate { id: update.id, failure: RetryAction::Reject.with_cause(cause) });
            for document in encoded.map_err(reject).into_iter().flatten() {
                if byte_count >= INSERT_THRESHOLD_BYTES {
                    rejected.extend(self.insert_documents(namespace, &documents, &event_ids).await?);
                    documents.clear();
                    event_ids.clear();
                    byte_count = 0;
                }
                byte_count += document.as_bytes().len();
                documents.push(document);
                event_ids.push(update.id);
            }
        }
        rejected.extend(self.insert_documents(namespace, &documents, &event_ids).await?);
        Ok(rejected)
    }

    /// Inserts `documents`, whose events are `event_ids`. A duplicate `_id` means that an earlier delivery stored the
    /// document, and is not an error.
    async fn insert_documents(
        &self,
        namespace: &Namespace,
        documents: &[RawDocumentBuf],
        event_ids: &[EventId],
    ) -> Result<Vec<RejectedUpdate>, SinkError> {
        let errors = self.client.bulk_write(namespace, WriteCommand::Insert, documents).await?.errors;
        if errors.iter().filter(|error| error.is_duplicate_id()).count() == documents.len() {
            self.client.check_durable(namespace, documents).await?;
        }
        let mut rejected = Vec::new();
        for error in errors
            .iter()
            .filter(|error| !error.is_duplicate_id())
            .dedup_by(|a, b| event_ids[a.index] == event_ids[b.index])
        {
            match error.to_sink_error() {
                failure if matches!(failure.retry_action, RetryAction::RetrySink | RetryAction::RetryDestination) => {
                    return Err(failure);
                }
                failure => rejected.push(RejectedUpdate { id: event_ids[error.index], failure }),
            }
        }
        Ok(rejected)
    }

    async fn write_batch(&self, batch: &DestinationBatch<'_>) -> Result<Vec<RejectedUpdate>, SinkError> {
        let layout = &self.client.layout;
        let mut rejected = Vec::new();
        for (namespace, mut updates) in self.client.group_by_collection(batch).await? {
            if layout.record.stores_history() {
                let history_rejected = self.write_history(&namespace, &updates).await?;
                updates.retain(|update| !history_rejected.iter().any(|rejection| rejection.id == update.id));
                rejected.extend(history_rejected);
            }
            if layout.record.stores_latest() {
                let Destination { name, .. } = layout.resolve_latest_destination(batch.destination);
                self.latest_writer.write(&self.client, &Namespace::new(namespace.db, name), &updates).await?;
            }
        }
        Ok(rejected)
    }
}

#[async_trait]
impl Sink for MongoDbSink {
    fn get_batch_settings(&self) -> BatchSettings {
        // Concurrent writes to one destination would conflict on its latest values, so those use larger batches.
        let max_updates = if self.client.layout.record.stores_latest() { 20_000 } else { 1000 };
        BatchSettings { scope: BatchScope::Destination, max_updates, concurrency: 16 }
    }

    async fn write(&self, batches: &[DestinationBatch<'_>]) -> Result<Vec<RejectedUpdate>, SinkError> {
        let mut rejected = Vec::new();
        for batch in batches {
            rejected
                .extend(self.write_batch(batch).await.map_err(|failure| failure.with_destination(batch.destination))?);
        }
        Ok(rejected)
    }

    async fn check_health(&self) -> Result<String, SinkError> {
        self.client.check_health().await
    }

    async fn run_maintenance(&self, _redelivery_cutoff: Timestamp) -> Result<(), SinkError> {
        let Some(retention) = self.client.layout.record.retention else { return Ok(()) };
        let cutoff = Timestamp::now() - retention;
        if self.encoder.has_column(FixedColumn::RecvTimeTs) {
            self.client.expire_documents("recvTimeTs", doc! { "recvTimeTs": { "$lt": cutoff.as_millisecond() } }).await
        } else {
            self.client.expire_documents("recvTime", doc! { "recvTime": { "$lt": to_bson_date(cutoff) } }).await
        }
    }

    async fn grant_access(&self, request: &GrantRequest) -> anyhow::Result<Option<Grant>> {
        self.client.grant_access(request).await.map(Some)
    }
}
