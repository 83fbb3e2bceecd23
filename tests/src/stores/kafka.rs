//! Kafka.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use albireo_core::{Destination, RawJson, SinkSettings};
use async_trait::async_trait;
use itertools::Itertools;
use rand::distr::{Alphanumeric, SampleString};
use rdkafka::{
    ClientConfig, Message as _, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions},
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
    message::Headers,
    producer::{FutureProducer, FutureRecord},
};

use crate::{
    Record,
    bench::{BenchmarkStore, build_sample_row},
    build_attr,
    suite::TestStore,
};

pub const BROKER: &str = "127.0.0.1:19092";
const TIMEOUT: Duration = Duration::from_secs(60);
/// The number of attributes per message in the benchmark's workload.
const ROWS_PER_MESSAGE: usize = 5;

#[derive(Default)]
pub struct Kafka;

#[derive(Debug)]
pub struct Message {
    pub partition: i32,
    pub key: String,
    pub headers: BTreeMap<String, String>,
    pub value: String,
}

fn build_config(broker: &str) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", broker).set("allow.auto.create.topics", "false").clone()
}

fn create_consumer(broker: &str) -> BaseConsumer {
    let settings = [("group.id", "tests"), ("enable.auto.commit", "false"), ("fetch.wait.max.ms", "10")];
    let mut config = build_config(broker);
    config.extend(settings.map(|(key, value)| (key.to_owned(), value.to_owned())));
    config.create().unwrap()
}

/// Returns the high watermark of each partition of `topic`, which equals its message count.
fn fetch_high_watermarks(consumer: &BaseConsumer, topic: &str) -> Vec<i64> {
    let partition_count = consumer.fetch_metadata(Some(topic), TIMEOUT).unwrap().topics()[0].partitions().len();
    (0..partition_count as i32)
        .map(|partition| consumer.fetch_watermarks(topic, partition, TIMEOUT).unwrap().1)
        .collect()
}

impl Kafka {
    pub fn create_admin_client() -> AdminClient<DefaultClientContext> {
        build_config(BROKER).create().unwrap()
    }

    /// Deletes `topic` and waits until the broker's metadata no longer lists it.
    pub async fn delete_topic(broker: &str, topic: &str) {
        let admin: AdminClient<DefaultClientContext> = build_config(broker).create().unwrap();
        admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        let started = Instant::now();
        while admin.inner().fetch_metadata(Some(topic), TIMEOUT).unwrap().topics()[0].error().is_none() {
            assert!(started.elapsed() < TIMEOUT, "{topic} still exists {TIMEOUT:?} after its deletion");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Reads every message in `topic`.
    pub async fn read_messages(broker: &str, topic: &str) -> Vec<Message> {
        let (broker, topic) = (broker.to_owned(), topic.to_owned());
        let read = move || {
            let consumer = create_consumer(&broker);
            let (high_watermarks, mut assignment) =
                (fetch_high_watermarks(&consumer, &topic), TopicPartitionList::new());
            for partition in 0..high_watermarks.len() as i32 {
                assignment.add_partition_offset(&topic, partition, Offset::Offset(0)).unwrap();
            }
            consumer.assign(&assignment).unwrap();
            let decode_utf8 = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().to_vec()).unwrap();
            let poll_message = |_| {
                let message = consumer.poll(TIMEOUT).unwrap().unwrap();
                let headers =
                    message.headers().unwrap().iter().map(|header| (header.key.into(), decode_utf8(header.value)));
                let (key, value) = (decode_utf8(message.key()), decode_utf8(message.payload()));
                Message { partition: message.partition(), key, headers: headers.collect(), value }
            };
            (0..high_watermarks.iter().sum()).map(poll_message).collect()
        };
        tokio::task::spawn_blocking(read).await.unwrap()
    }
}

impl Message {
    /// Returns one record per attribute, each including the entity's fields.
    pub fn records(&self) -> Vec<Record> {
        let attributes = RawJson::parse(&self.value).unwrap().get("attributes").unwrap();
        let mut entity_fields = Record::from_json(&self.value);
        entity_fields.0.remove("attributes");
        let build_record = |attribute: RawJson| {
            Record::from_json(attribute.as_raw_str()).0.into_iter().chain(entity_fields.0.clone()).collect()
        };
        attributes.items().unwrap().map(build_record).collect()
    }
}

#[async_trait]
impl TestStore for Kafka {
    const HEALTH_PATTERN: &str = r"Kafka, [1-9]\d* broker";
    const AT_LEAST_ONCE: bool = true;
    const LARGE_VALUE_BYTES: usize = 1_000_000;

    fn url(&self, tenant: &str) -> String {
        format!("kafka://{BROKER}?tenant={tenant}")
    }

    fn build_unavailable_url(&self, _closed_address: SocketAddr) -> Option<String> {
        None
    }

    async fn read(&self, settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        Self::read_messages(&settings.address, &destination.name).await.iter().flat_map(Message::records).collect()
    }

    /// Exceeds the broker's message size limit even after compression.
    fn build_poison_attr(&self) -> Option<String> {
        Some(build_attr("noise", "Text", format!("{:?}", Alphanumeric.sample_string(&mut rand::rng(), 2 << 20))))
    }
}

#[async_trait]
impl BenchmarkStore for Kafka {
    const DEFAULT_NOTIFICATION_COUNT: usize = 200_000;

    async fn count_rows(&self, settings: &SinkSettings, destinations: &[Destination]) -> u64 {
        let consumer = create_consumer(&settings.address);
        destinations.iter().flat_map(|destination| fetch_high_watermarks(&consumer, &destination.name)).sum::<i64>()
            as u64
            * ROWS_PER_MESSAGE as u64
    }

    /// Uses the sink's guarantees: an idempotent producer, `acks=all`, and every delivery report awaited.
    async fn bulk_load(&self, settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration> {
        let format_members =
            |fields: &[(&str, String)]| fields.iter().map(|(name, text)| format!("{name:?}:{text:?}")).join(",");
        let build_message = |start| {
            let rows = (start..start + ROWS_PER_MESSAGE).map(build_sample_row).collect_vec();
            let attributes = rows.iter().map(|row| format!("{{{}}}", format_members(&row[5..]))).join(",");
            (rows[0][3].1.clone(), format!(r#"{{{},"attributes":[{attributes}]}}"#, format_members(&rows[0][..5])))
        };
        let messages = (0..rows).step_by(ROWS_PER_MESSAGE).map(build_message).collect_vec();
        let load = |half: &[(String, String)], producer: FutureProducer| {
            for chunk in half.chunks(20_000) {
                let deliveries = chunk.iter().zip(destinations.iter().cycle()).map(|((key, value), destination)| {
                    producer.send_result(FutureRecord::to(&destination.name).key(key).payload(value)).unwrap()
                });
                for delivery in deliveries.collect_vec() {
                    futures::executor::block_on(delivery).unwrap().unwrap();
                }
            }
            Instant::now()
        };
        let mut config = build_config(&settings.address);
        config.set("enable.idempotence", "true").set("compression.type", "lz4");
        let halves = messages.chunks(messages.len().div_ceil(2)).map(|half| {
            let producer: FutureProducer = config.create().unwrap();
            // Connects and obtains a producer id before timing starts.
            load(&half[..1], producer.clone());
            (&half[1..], producer)
        });
        let halves = halves.collect_vec();
        let started = Instant::now();
        std::thread::scope(|scope| {
            let loaders = halves.into_iter().map(|(half, producer)| scope.spawn(move || load(half, producer)));
            loaders.collect_vec().into_iter().map(|loader| loader.join().unwrap() - started).max()
        })
    }
}
