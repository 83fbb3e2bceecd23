//! MongoDB, as the store of the MongoDB and STH sinks.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;
use futures::TryStreamExt;
use itertools::Itertools;
use jiff::Timestamp;
use mongodb::{
    Client, Collection,
    bson::{Bson, DateTime, Document, RawDocumentBuf, doc},
    options::WriteConcern,
};
use serde_json::json;

use crate::{
    Cell, Record,
    bench::{BATCH_ROWS, BenchmarkStore, build_sample_row},
    servers,
    suite::TestStore,
};

pub const STANDALONE: &str = "mongodb://root:secret@127.0.0.1:17017/?authSource=admin";

/// Returns the URL of the replica set, which requires TLS. `ca_file` is a CA certificate from `scripts/servers`.
pub fn build_replica_set_url(ca_file: &str) -> String {
    let ca = servers::get_file_path(ca_file);
    format!(
        "mongodb://root:secret@127.0.0.1:17018/?authSource=admin&replicaSet=rs0&tls=true&tlsCAFile={}",
        ca.display()
    )
}

pub async fn connect(url: &str) -> Client {
    Client::with_uri_str(url).await.unwrap()
}

/// Connects without TLS to the server in `settings`.
async fn connect_to_sink_server(settings: &SinkSettings) -> Client {
    connect(&format!("mongodb://root:secret@{}", settings.address)).await
}

pub fn get_collection(client: &Client, destination: &Destination) -> Collection<Document> {
    client.database(&destination.namespace).collection(&destination.name)
}

/// Reads every document at `destination`, sorted by `_id`.
pub async fn read_documents(client: &Client, destination: &Destination) -> Vec<Document> {
    // Read as raw BSON, because deserialisation interprets a key such as `$date` as extended JSON.
    let raw = get_collection(client, destination).clone_with_type::<RawDocumentBuf>();
    let cursor = raw.find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap();
    cursor.map_ok(|document| Document::try_from(document).unwrap()).try_collect().await.unwrap()
}

fn convert_document(document: Document) -> Record {
    let to_cell = |value| match value {
        Bson::DateTime(time) => Cell::Time(Timestamp::from_millisecond(time.timestamp_millis()).unwrap()),
        value => Cell::RawJson(format_json(&value)),
    };
    document.into_iter().map(|(name, value)| (name, to_cell(value))).collect()
}

fn format_json(value: &Bson) -> String {
    match value {
        Bson::Null | Bson::Boolean(_) | Bson::Int32(_) | Bson::Int64(_) => value.to_string(),
        Bson::Double(number) => json!(number).to_string(),
        Bson::Decimal128(number) => number.to_string(),
        Bson::String(text) => json!(text).to_string(),
        Bson::Array(items) => format!("[{}]", items.iter().map(format_json).join(",")),
        Bson::Document(fields) => {
            format!(
                "{{{}}}",
                fields.iter().map(|(key, value)| format!("{}:{}", json!(key), format_json(value))).join(",")
            )
        }
        other => json!(other.to_string()).to_string(),
    }
}

#[derive(Default)]
pub struct MongoDb;

#[async_trait]
impl TestStore for MongoDb {
    const HEALTH_PATTERN: &str = r"MongoDB \d+\.\d+";
    const OBSERVED_AT_FIELD: &str = "recvTime";

    fn url(&self, _tenant: &str) -> String {
        STANDALONE.into()
    }

    fn build_unavailable_url(&self, closed_address: SocketAddr) -> Option<String> {
        Some(format!("mongodb://{closed_address}/?serverSelectionTimeoutMS=200"))
    }

    async fn read(&self, settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        read_documents(&connect_to_sink_server(settings).await, destination)
            .await
            .into_iter()
            .map(convert_document)
            .collect()
    }

    fn build_poison_attr(&self) -> Option<String> {
        Some(crate::build_attr("cfg", "StructuredValue", r#"{"a\u0000b":1}"#))
    }
}

#[async_trait]
impl BenchmarkStore for MongoDb {
    const DEFAULT_NOTIFICATION_COUNT: usize = 80_000;

    async fn count_rows(&self, settings: &SinkSettings, destinations: &[Destination]) -> u64 {
        let (client, mut count) = (connect_to_sink_server(settings).await, 0);
        for destination in destinations {
            count += get_collection(&client, destination).estimated_document_count().await.unwrap();
        }
        count
    }

    async fn delete_data(&self, settings: &SinkSettings, destinations: &[Destination]) {
        let client = connect_to_sink_server(settings).await;
        for namespace in destinations.iter().map(|destination| &destination.namespace).dedup().collect_vec() {
            client.database(namespace).drop().await.unwrap();
        }
    }

    async fn bulk_load(&self, settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration> {
        let to_bson_field = |(name, text): (&str, String)| match name {
            "observedAt" => None,
            "recvTimeTs" => Some((name.to_owned(), Bson::Int64(text.parse().unwrap()))),
            "recvTime" => Some((name.to_owned(), DateTime::parse_rfc3339_str(text).unwrap().into())),
            "attrValue" => Some((name.to_owned(), Bson::Double(text.parse().unwrap()))),
            "attrMd" => Some((name.to_owned(), Bson::Array(Vec::new()))),
            _ => Some((name.to_owned(), text.into())),
        };
        let build_row = |n| {
            let id = ("_id".to_owned(), mongodb::bson::oid::ObjectId::new().into());
            RawDocumentBuf::try_from(
                [id].into_iter().chain(build_sample_row(n).into_iter().filter_map(to_bson_field)).collect::<Document>(),
            )
        };
        let rows: Vec<_> = (0..rows).map(build_row).try_collect().unwrap();
        let batches =
            rows.chunks((BATCH_ROWS / destinations.len()).max(1)).zip(destinations.iter().cycle()).collect_vec();
        let client = connect_to_sink_server(settings).await;
        client.list_database_names().await.unwrap();
        let load = async |offset| {
            for index in (offset..batches.len()).step_by(2) {
                let (rows, destination) = batches[index];
                let collection = get_collection(&client, destination).clone_with_type::<RawDocumentBuf>();
                let write_concern = WriteConcern::builder().journal(true).build();
                collection.insert_many(rows).ordered(false).write_concern(write_concern).await.unwrap();
            }
        };
        let started = Instant::now();
        tokio::join!(load(0), load(1));
        Some(started.elapsed())
    }
}

#[derive(Default)]
pub struct Sth;

#[async_trait]
impl TestStore for Sth {
    const HEALTH_PATTERN: &str = MongoDb::HEALTH_PATTERN;

    fn url(&self, _tenant: &str) -> String {
        format!("sth+{STANDALONE}")
    }

    fn build_unavailable_url(&self, closed_address: SocketAddr) -> Option<String> {
        MongoDb.build_unavailable_url(closed_address).map(|url| format!("sth+{url}"))
    }

    /// Returns a record for each point that has samples, including the fields of its document's `_id`.
    async fn read(&self, settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        read_points(&connect_to_sink_server(settings).await, destination).await
    }
}

pub async fn read_points(client: &Client, destination: &Destination) -> Vec<Record> {
    let mut records = Vec::new();
    for document in read_documents(client, destination).await {
        let points = document.get_array("points").unwrap().iter().filter_map(Bson::as_document);
        for point in points.filter(|point| point.get("samples") != Some(&Bson::Int32(0))) {
            records.push(convert_document(
                document.get_document("_id").unwrap().clone().into_iter().chain(point.clone()).collect(),
            ));
        }
    }
    records
}

#[async_trait]
impl BenchmarkStore for Sth {
    const DEFAULT_NOTIFICATION_COUNT: usize = 40_000;

    /// Every resolution counts each sample, so this sums the minimum count across resolutions.
    async fn count_rows(&self, settings: &SinkSettings, destinations: &[Destination]) -> u64 {
        let (client, mut count) = (connect_to_sink_server(settings).await, 0);
        let by_resolution =
            doc! { "$group": { "_id": "$_id.resolution", "n": { "$sum": { "$sum": "$points.samples" } } } };
        let min_total = doc! { "$group": { "_id": null, "n": { "$min": { "$toLong": "$n" } } } };
        for destination in destinations {
            let mut totals = get_collection(&client, destination)
                .aggregate([by_resolution.clone(), min_total.clone()])
                .await
                .unwrap();
            count += totals.try_next().await.unwrap().map_or(0, |total| total.get_i64("n").unwrap().unsigned_abs());
        }
        count
    }

    async fn bulk_load(
        &self,
        _settings: &SinkSettings,
        _destinations: &[Destination],
        _rows: usize,
    ) -> Option<Duration> {
        None
    }
}

/// Simulates a crash by dropping `future` after `wake_count` polls. Returns its output if it completed before that.
pub async fn cancel_after_wakes<T>(future: impl Future<Output = T>, mut wake_count: usize) -> Option<T> {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|context| match wake_count.checked_sub(1) {
        Some(remaining) => {
            wake_count = remaining;
            future.as_mut().poll(context).map(Some)
        }
        None => None.into(),
    })
    .await
}

/// Restores a collection from `tests/samples/cygnus-stored`, with `prefix` in place of `sth_` in its database name.
pub async fn restore_cygnus_collection(
    client: &Client,
    prefix: &str,
    stored: &Document,
    index: (&str, Document),
) -> Destination {
    let namespace = stored.get_str("space").unwrap().replacen("sth_", prefix, 1);
    let destination = Destination { namespace, container: None, name: stored.get_str("destination").unwrap().into() };
    let create = doc! { "createIndexes": &destination.name, "indexes": [{ "name": index.0, "key": index.1 }] };
    client.database(&destination.namespace).run_command(create).await.unwrap();
    let records = stored.get_array("records").unwrap().iter().filter_map(Bson::as_document);
    get_collection(client, &destination).insert_many(records).await.unwrap();
    destination
}

pub fn load_cygnus_sample(file: &str) -> String {
    std::fs::read_to_string(servers::get_repository_root().join("tests/samples/cygnus-stored").join(file)).unwrap()
}
