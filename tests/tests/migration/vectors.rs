//! Naming vectors from the tests, manuals and observed output of Cygnus and Draco.

use std::collections::BTreeMap;

use albireo_core::{Destination, SinkSettings};
use albireo_tests::{
    PipelineHarness, TestNotification, generate_unique_name, parse_sink,
    stores::{mongodb::MongoDb, mysql::MySql, postgresql::PostgreSql},
    suite::{TestStore, with_options},
};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{get_base_url, properties::assert_valid_destination, resolve_destination};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Vector {
    peer: String,
    store: String,
    settings: BTreeMap<String, Value>,
    service: Option<String>,
    service_path: Option<String>,
    entity_id: String,
    entity_type: String,
    attr_name: Option<String>,
    write_time: Option<Timestamp>,
    expected: Option<BTreeMap<String, String>>,
}

impl Vector {
    fn load_all() -> Vec<Self> {
        serde_json::from_str(include_str!("../../samples/naming-vectors.json")).unwrap()
    }

    fn get_setting(&self, key: &str) -> Option<String> {
        self.settings.get(key).map(|value| value.as_str().map_or(value.to_string(), String::from))
    }

    /// Formats the vector's settings as a URL query, except those that do not affect the resolved destination.
    fn format_options(&self) -> String {
        let excluded_keys = ["postgresql_database", "hdfs_username", "service_as_namespace", "hive"];
        let keys = self.settings.keys().filter(|key| !excluded_keys.contains(&key.as_str()));
        let options = keys.map(|key| format!("&{}={}", key.replace('-', "_"), self.get_setting(key).unwrap())).join("");
        format!("profile={}{options}", self.peer)
    }

    fn build_notification(&self) -> TestNotification {
        let attr = self.attr_name.as_deref().unwrap_or("flow");
        let entity = json!({ "id": self.entity_id, "type": self.entity_type, attr: { "type": "Number", "value": 1 } });
        let mut notification =
            TestNotification::from_body(json!({ "data": [entity] }).to_string()).without_header("Fiware-ServicePath");
        for (header, value) in [("Fiware-Service", &self.service), ("Fiware-ServicePath", &self.service_path)] {
            notification.headers.extend(value.clone().map(|value| (header.to_owned(), value)));
        }
        notification
    }

    fn resolve_destination(&self) -> Result<(SinkSettings, Destination), String> {
        let sink = parse_sink(&with_options(get_base_url(&self.store), &self.format_options())).unwrap();
        let result = resolve_destination(&sink, &self.build_notification(), self.write_time.unwrap_or_default());
        result.map(|(_, destination)| (sink, destination)).map_err(|error| error.description)
    }

    /// Returns the actual name for the expected name `key`, or `None` if `destination` does not determine it.
    fn get_name(&self, key: &str, destination: &Destination) -> Option<String> {
        match key {
            // Albireo creates no Hive tables.
            "hiveTable" => None,
            // The database comes from the URL, unless the data model has a database per tenant.
            "database" if self.store == "postgresql" && !self.format_options().contains("-database") => None,
            "database" if self.store == "postgresql" => Some(destination.container.clone().unwrap_or_default()),
            "package" => Some(destination.container.clone().unwrap_or_default()),
            "database" | "schema" | "organization" => Some(destination.namespace.clone()),
            "file" => {
                let home = self.get_setting("hdfs_username").map(|user| user + "/").unwrap_or_default();
                Some(format!("/user/{home}{}/{}", destination.namespace, destination.name))
            }
            _ => Some(destination.name.clone()),
        }
    }
}

#[test]
fn names_match_cygnus_and_draco() {
    let (mut compared_count, mut mismatches) = (0, Vec::new());
    for vector in Vector::load_all() {
        for (key, expected) in vector.expected.iter().flatten() {
            let Some(actual) =
                vector.resolve_destination().map_or_else(Some, |(_, destination)| vector.get_name(key, &destination))
            else {
                continue;
            };
            compared_count += 1;
            // A Cygnus defect: it stores all data in one collection if its sink does not support the data model.
            let expected = if expected == "sth_null" { "sth_/lab_Room" } else { expected };
            if actual != expected {
                mismatches.push(format!("{key} is {actual} for {vector:?}"));
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    assert!(compared_count > 200, "only {compared_count} names were compared");
}

#[test]
fn rejected_vectors_get_a_valid_name_or_an_error_message() {
    let mut messages = Vec::new();
    for vector in Vector::load_all().iter().filter(|vector| vector.expected.is_none()) {
        match vector.resolve_destination() {
            Ok((sink, destination)) => assert_valid_destination(sink.kind, &destination),
            Err(message) => messages.push(message),
        }
    }
    assert_eq!(messages, [format!("Fiware-Service must be 1 to 50 of A-Za-z0-9_-., but is \"{}\"", "s".repeat(51))]);
}

async fn assert_rejected_vectors_are_stored<B: TestStore>(store: &str) {
    let is_rejected =
        |vector: &Vector| vector.store == store && vector.expected.is_none() && vector.resolve_destination().is_ok();
    let (vectors, backend) = (Vector::load_all().into_iter().filter(is_rejected).collect_vec(), B::default());
    assert!(vectors.len() > 2);
    for vector in vectors {
        let tenant = generate_unique_name("t");
        let harness = PipelineHarness::new(&with_options(&backend.url(&tenant), &vector.format_options()));
        let events = harness.store(&[vector.build_notification().with_tenant(&tenant)]).await;
        let records = backend.read(harness.settings(), &harness.resolve_destinations(&events)[0]).await;
        assert_eq!(records.iter().map(|record| record.get_text("attrValue")).collect_vec(), ["1"], "{vector:?}");
    }
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_stores_the_rejected_vectors() {
    assert_rejected_vectors_are_stored::<MySql>("mysql").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgresql_stores_the_rejected_vectors() {
    assert_rejected_vectors_are_stored::<PostgreSql>("postgresql").await;
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn mongodb_stores_the_rejected_vectors() {
    assert_rejected_vectors_are_stored::<MongoDb>("mongodb").await;
}
