//! The STH sink: aggregates by period, in the documents that STH-Comet reads.

mod accumulator;
mod aggregate;
mod generation;
mod journal;
mod options;
mod resolution;

use albireo_core::{
    DestinationBatch, Sink, SinkDescriptor, SinkError, SinkSettings,
    sink::{BatchScope, BatchSettings, Grant, GrantRequest, RejectedUpdate},
    sink_settings::{AddressSyntax, Capabilities},
};
use albireo_mongo::{CollectionKind, CollectionSpec, MongoClient, MongoNamer, to_bson_date};
use anyhow::ensure;
use async_trait::async_trait;
use itertools::Itertools;
use jiff::Timestamp;
use mongodb::bson::doc;
use strum::VariantArray;

use self::{accumulator::AggregationRules, journal::CollectionBatch, options::Options, resolution::Resolution};

/// The STH sink.
pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    name: "sth",
    schemes: &[("sth+mongodb", AddressSyntax::Authority), ("sth+mongodb+srv", AddressSyntax::Authority)],
    profile_defaults: &[albireo_mongo::PROFILE_DEFAULTS, options::PROFILE_DEFAULTS],
    capabilities: Capabilities { multi_tenant: true, latest_values: false, retention: true, state_per_entity: true },
    new_namer: |options| Ok(Box::new(MongoNamer::new(options.take()?, CollectionKind::Aggregates))),
    open_sink,
    open_reader: None,
    check_name_collision: None,
};

fn open_sink(settings: &SinkSettings) -> anyhow::Result<Box<dyn Sink>> {
    let (client, options) = MongoClient::new::<Options>(settings)?;
    let layout = &settings.layout;
    ensure!(
        !options.resolutions.is_empty(),
        "resolutions must include at least one of month, day, hour, minute and second"
    );
    ensure!(
        !layout.record.is_column_mode(),
        "attr_persistence=column is not supported: aggregates have no column mode"
    );
    ensure!(!layout.record.stores_event_id(), "eventId cannot be stored, because an aggregate combines many events");
    let rules = AggregationRules::new(layout, options);
    let mut spec = rules.build_collection_spec();
    spec.is_history = true;
    Ok(Box::new(SthSink { client, rules, spec }))
}

struct SthSink {
    client: MongoClient,
    rules: AggregationRules,
    spec: CollectionSpec,
}

#[async_trait]
impl Sink for SthSink {
    fn get_batch_settings(&self) -> BatchSettings {
        // Larger batches merge more samples into each document update.
        BatchSettings { scope: BatchScope::Namespace, max_updates: 50_000, concurrency: 4 }
    }

    async fn write(&self, batches: &[DestinationBatch<'_>]) -> Result<Vec<RejectedUpdate>, SinkError> {
        let mut collection_batches: Vec<CollectionBatch> = Vec::new();
        for batch in batches {
            let partitions = self.client.group_by_collection(batch).await?.into_iter();
            collection_batches.extend(partitions.map(|(collection, updates)| CollectionBatch {
                destination: batch.destination,
                collection,
                updates,
            }));
        }
        journal::aggregate_once(&self.client, &self.rules, &self.spec, collection_batches).await
    }

    async fn check_health(&self) -> Result<String, SinkError> {
        self.client.check_health().await
    }

    async fn run_maintenance(&self, redelivery_cutoff: Timestamp) -> Result<(), SinkError> {
        journal::prune_batches(&self.client, redelivery_cutoff).await?;
        generation::prune_generations(&self.client, redelivery_cutoff).await?;
        let Some(retention) = self.client.layout.record.retention else { return Ok(()) };
        // A document expires only when its entire range is before `cutoff`.
        let cutoff = Timestamp::now() - retention;
        let build_filter = |resolution: &Resolution| {
            doc! { "_id.resolution": resolution.name(), "_id.origin": { "$lt": resolution.locate_point(cutoff).0 } }
        };
        let expired_ranges = Resolution::VARIANTS.iter().map(build_filter).collect_vec();
        self.client
            .expire_documents(
                "_id.origin",
                doc! { "_id.origin": { "$lt": to_bson_date(cutoff) }, "$or": expired_ranges },
            )
            .await
    }

    async fn grant_access(&self, request: &GrantRequest) -> anyhow::Result<Option<Grant>> {
        self.client.grant_access(request).await.map(Some)
    }
}
