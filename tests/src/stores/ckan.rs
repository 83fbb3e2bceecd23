//! CKAN with its DataStore.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::LazyLock,
    time::{Duration, Instant},
};

use albireo_core::{Destination, RawJson, SinkSettings};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    Record,
    bench::{BenchmarkStore, build_sample_row},
    build_attr, generate_unique_name, servers, stub,
    suite::TestStore,
};

pub const SITE: &str = "127.0.0.1:19500";

pub static SYSADMIN_TOKEN: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string(servers::get_file_path("ckan/token")).expect("CKAN has not been started"));

#[derive(Default)]
pub struct Ckan;

/// Calls `action` with the API token `token` and returns the response's status and body.
pub async fn call_with_token(token: &str, action: &str, input: impl ToString) -> (u16, String) {
    let request = stub::build_client().post(format!("http://{SITE}/api/3/action/{action}")).body(input.to_string());
    let response =
        request.header("Authorization", token).header("Content-Type", "application/json").send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// Calls `action` as the sysadmin and returns the response body. Panics unless the status is 200 or 404.
async fn call_as_sysadmin(action: &str, input: impl ToString) -> String {
    let (status, text) = call_with_token(&SYSADMIN_TOKEN, action, input).await;
    assert!(matches!(status, 200 | 404), "{action}: {text:.1000}");
    text
}

/// Calls `action` as the sysadmin and returns its `result`, which is null if the object is not found.
pub async fn call_action(action: &str, input: impl ToString) -> Value {
    serde_json::from_str::<Value>(&call_as_sysadmin(action, input).await).unwrap()["result"].take()
}

/// Returns the resource id for each of `destinations`, or `None` where the resource does not exist.
async fn find_resources(destinations: &[Destination]) -> Vec<Option<String>> {
    let mut packages = HashMap::new();
    for name in destinations.iter().map(|destination| &destination.container).collect::<BTreeSet<_>>() {
        packages.insert(name, call_action("package_show", json!({ "id": name })).await);
    }
    let find_id = |destination: &Destination| {
        let resources = packages[&destination.container]["resources"].as_array()?;
        resources.iter().find(|resource| resource["name"] == *destination.name)?["id"].as_str().map(String::from)
    };
    destinations.iter().map(find_id).collect()
}

pub async fn find_resource(destination: &Destination) -> Option<String> {
    find_resources(std::slice::from_ref(destination)).await.remove(0)
}

pub async fn read_records(resource: &str) -> Vec<Record> {
    let input = json!({ "resource_id": resource, "limit": 32_000, "sort": "_id" });
    let text = call_as_sysadmin("datastore_search", input).await;
    let records = RawJson::parse(&text).unwrap().get("result").and_then(|result| result.get("records"));
    let parse_record = |json: RawJson| {
        let mut record = Record::from_json(json.as_raw_str());
        record.0.remove("_id");
        record
    };
    records.and_then(RawJson::items).into_iter().flatten().map(parse_record).collect()
}

#[async_trait]
impl TestStore for Ckan {
    const HEALTH_PATTERN: &str = r"CKAN \d+\.\d+";
    const LARGE_VALUE_BYTES: usize = 4 << 20;

    fn url(&self, _tenant: &str) -> String {
        format!("ckan+http://:{}@{SITE}", *SYSADMIN_TOKEN)
    }

    fn build_unavailable_url(&self, closed_address: SocketAddr) -> Option<String> {
        Some(format!("ckan+http://:unused-token@{closed_address}"))
    }

    async fn read(&self, _settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        let Some(resource) = find_resource(destination).await else { return Vec::new() };
        read_records(&resource).await
    }

    fn build_poison_attr(&self) -> Option<String> {
        Some(build_attr("note", "Text", r#""a\u0000b""#))
    }
}

#[async_trait]
impl BenchmarkStore for Ckan {
    const DEFAULT_NOTIFICATION_COUNT: usize = 12_000;

    async fn count_rows(&self, _settings: &SinkSettings, destinations: &[Destination]) -> u64 {
        let mut row_count = 0;
        for resource in find_resources(destinations).await.into_iter().flatten() {
            let result = call_action("datastore_search", json!({ "resource_id": resource, "limit": 0 })).await;
            row_count += result["total"].as_u64().unwrap_or(0);
        }
        row_count
    }

    async fn bulk_load(&self, _settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration> {
        let run_id = generate_unique_name("bare");
        let build_record =
            |n| Value::from_iter(build_sample_row(n).into_iter().chain([("albireoKey", format!("{run_id}#{n}"))]));
        let mut tables = Vec::new();
        for (offset, resource) in find_resources(destinations).await.into_iter().enumerate() {
            let records: Vec<_> = (offset..rows).step_by(destinations.len()).map(build_record).collect();
            let build_input =
                |records| json!({ "resource_id": resource, "method": "insert", "records": records }).to_string();
            tables.push(records.chunks(5000).map(build_input).collect::<Vec<_>>());
        }
        let started = Instant::now();
        // Concurrent calls on one resource can fail.
        let insert_all = |inputs| async {
            for input in inputs {
                assert!(!call_action("datastore_upsert", input).await.is_null());
            }
        };
        stream::iter(tables).for_each_concurrent(2, insert_all).await;
        Some(started.elapsed())
    }
}
