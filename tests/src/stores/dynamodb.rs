//! DynamoDB, as MiniStack emulates it.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;
use aws_sdk_dynamodb::{
    Client,
    error::ProvideErrorMetadata,
    types::{AttributeValue, PutRequest, Select, WriteRequest},
};
use futures::{StreamExt, stream};
use itertools::Itertools;
use serde_json::json;

use crate::{
    Cell, Record,
    bench::{BenchmarkStore, build_sample_row},
    build_attr,
    suite::TestStore,
};

pub type Item = HashMap<String, AttributeValue>;

#[derive(Default)]
pub struct DynamoDb;

/// Returns the emulator's `host:port`.
pub fn get_emulator_address() -> String {
    format!("127.0.0.1:{}", get_emulator_port())
}

/// Panics unless the environment directs the AWS SDK to a local emulator with dummy credentials.
pub fn get_emulator_port() -> u16 {
    let get_variable = |name| std::env::var(name).unwrap_or_default();
    let port =
        get_variable("AWS_ENDPOINT_URL").strip_prefix("http://127.0.0.1:").and_then(|port| port.parse::<u16>().ok());
    let dummy_values = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"].map(get_variable);
    let is_isolated = dummy_values == ["test", "test", "true"] && get_variable("AWS_ENDPOINT_URL_DYNAMODB").is_empty();
    port.filter(|_| is_isolated).expect(r#"run eval "$(scripts/servers env)" first"#)
}

impl DynamoDb {
    pub async fn connect() -> Client {
        Self::connect_to_port(get_emulator_port())
    }

    /// Returns a client for the emulator on `port`.
    pub fn connect_to_port(port: u16) -> Client {
        Client::new(&crate::aws::build_sdk_config(port))
    }

    pub async fn read_items(table: &str) -> Vec<Item> {
        Self::scan_items(&Self::connect().await, table).await
    }

    pub async fn scan_items(client: &Client, table: &str) -> Vec<Item> {
        let scan = client.scan().table_name(table).consistent_read(true);
        match scan.into_paginator().items().send().try_collect().await {
            Err(error) if error.code() == Some("ResourceNotFoundException") => Vec::new(),
            items => items.unwrap(),
        }
    }
}

/// Converts `item` to a record of JSON values, decoding the fields listed in `jsonFields`.
pub fn convert_item(item: &Item) -> Record {
    let json_fields = item.get("jsonFields").map_or(&[][..], |names| names.as_ss().unwrap());
    let to_cell = |name, value: &AttributeValue| match json_fields.contains(name) {
        true => Cell::RawJson(value.as_s().unwrap().clone()),
        false => Cell::RawJson(to_json(value)),
    };
    item.iter().map(|(name, value)| (name.clone(), to_cell(name, value))).collect()
}

fn to_json(value: &AttributeValue) -> String {
    match value {
        AttributeValue::Null(_) => "null".into(),
        AttributeValue::Bool(boolean) => boolean.to_string(),
        AttributeValue::N(digits) => digits.clone(),
        AttributeValue::S(text) => json!(text).to_string(),
        AttributeValue::B(bytes) => json!(String::from_utf8_lossy(bytes.as_ref())).to_string(),
        AttributeValue::Ss(texts) => json!(texts).to_string(),
        AttributeValue::L(items) => format!("[{}]", items.iter().map(to_json).join(",")),
        AttributeValue::M(members) => {
            format!("{{{}}}", members.iter().map(|(key, value)| format!("{}:{}", json!(key), to_json(value))).join(","))
        }
        other => panic!("the sink does not write {other:?}"),
    }
}

#[async_trait]
impl TestStore for DynamoDb {
    const HEALTH_PATTERN: &str = r"DynamoDB in [a-z]+-[a-z]+-\d";
    const LARGE_VALUE_BYTES: usize = 399 << 10;

    fn url(&self, tenant: &str) -> String {
        get_emulator_address();
        format!("dynamodb:?tenant={tenant}")
    }

    fn build_unavailable_url(&self, _closed_address: SocketAddr) -> Option<String> {
        None
    }

    async fn read(&self, _: &SinkSettings, destination: &Destination) -> Vec<Record> {
        Self::read_items(&destination.name).await.iter().map(convert_item).collect()
    }

    fn build_poison_attr(&self) -> Option<String> {
        Some(build_attr("blob", "Text", json!("x".repeat(400 << 10))))
    }
}

#[async_trait]
impl BenchmarkStore for DynamoDb {
    const DEFAULT_NOTIFICATION_COUNT: usize = 4000;

    async fn count_rows(&self, _: &SinkSettings, destinations: &[Destination]) -> u64 {
        let (client, mut count) = (Self::connect().await, 0);
        for destination in destinations {
            let pages = client.scan().table_name(&destination.name).select(Select::Count).into_paginator().send();
            count += pages.try_collect().await.unwrap().iter().map(|page| page.count as u64).sum::<u64>();
        }
        count
    }

    async fn bulk_load(&self, _: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration> {
        let build_put_request = |n| {
            let row = build_sample_row(n);
            let keys =
                [("entityKey", format!("/plant;{};{}", row[4].1, row[3].1)), ("timeKey", format!("{};{n}", row[1].1))];
            let item = row.into_iter().chain(keys).map(|(name, text)| match name {
                "recvTimeTs" | "attrValue" => (name.to_owned(), AttributeValue::N(text)),
                _ => (name.to_owned(), AttributeValue::S(text)),
            });
            WriteRequest::builder()
                .put_request(PutRequest::builder().set_item(Some(item.collect())).build().unwrap())
                .build()
        };
        let client = Self::connect().await;
        let mut requests = Vec::new();
        for (start, destination) in (0..rows).step_by(25).zip(destinations.iter().cycle()) {
            let items = (start..rows.min(start + 25)).map(build_put_request).collect();
            requests.push(client.batch_write_item().request_items(&destination.name, items));
        }
        let started = Instant::now();
        stream::iter(requests)
            .for_each_concurrent(2, |request| async {
                assert!(request.send().await.unwrap().unprocessed_items.unwrap_or_default().is_empty());
            })
            .await;
        Some(started.elapsed())
    }
}
