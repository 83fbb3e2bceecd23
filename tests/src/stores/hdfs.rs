//! HDFS, through WebHDFS.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use reqwest::{Client, Method, Response, Url};
use serde_json::Value;

use crate::{
    Record,
    bench::{BATCH_ROWS, BenchmarkStore, build_sample_row},
    suite::TestStore,
};

pub const NAME_NODE: &str = "127.0.0.1:19870";
pub const SUPERUSER: &str = "hdfs";

#[derive(Default)]
pub struct Hdfs;

/// A WebHDFS client that acts as one user and follows the NameNode's redirects.
pub struct User(Client, String);

impl User {
    pub fn new(name: &str) -> Self {
        Self(Client::builder().no_proxy().tls_certs_only([]).build().unwrap(), name.into())
    }

    /// `op` may be followed by further query parameters.
    pub async fn call(&self, method: Method, path: &str, op: &str, body: impl Into<Bytes>) -> Response {
        let mut url = Url::parse(&format!("http://{NAME_NODE}/webhdfs/v1?user.name={}&op={op}", self.1)).unwrap();
        url.path_segments_mut().unwrap().extend(path.split('/').skip(1));
        let body: Bytes = body.into();
        let mut request = self.0.request(method.clone(), url.clone());
        if !body.is_empty() {
            let redirect = parse_json(request.query(&[("noredirect", true)]).send().await.unwrap()).await;
            let Some(target) = redirect["Location"].as_str() else {
                return self.0.request(method, url).send().await.unwrap();
            };
            request = self.0.request(method, target).body(body);
        }
        request.send().await.unwrap()
    }

    pub async fn put(&self, path: &str, op: &str) {
        self.call(Method::PUT, path, op, "").await.error_for_status().unwrap();
    }

    pub async fn append(&self, path: &str, data: impl Into<Bytes>) -> bool {
        self.call(Method::POST, path, "APPEND", data).await.status().is_success()
    }

    /// Returns the content of the file at `path`, or the HTTP error status.
    pub async fn read(&self, path: &str) -> Result<String, u16> {
        let response = self.call(Method::GET, path, "OPEN", "").await;
        if response.status().is_success() {
            Ok(response.text().await.unwrap())
        } else {
            Err(response.status().as_u16())
        }
    }

    /// Returns the `FileStatus` of `path`, or null if `path` does not exist.
    pub async fn status(&self, path: &str) -> Value {
        parse_json(self.call(Method::GET, path, "GETFILESTATUS", "").await).await["FileStatus"].take()
    }
}

async fn parse_json(response: Response) -> Value {
    response.json().await.unwrap()
}

/// Returns the absolute path of `destination` for a sink with `service_as_namespace=true`.
pub fn get_file_path(destination: &Destination) -> String {
    format!("/user/{}/{}", destination.namespace, destination.name)
}

async fn read_text(destination: &Destination) -> String {
    match User::new(SUPERUSER).read(&get_file_path(destination)).await {
        Err(404) => String::new(),
        text => text.unwrap(),
    }
}

#[async_trait]
impl TestStore for Hdfs {
    const HEALTH_PATTERN: &str = r"WebHDFS at 127\.0\.0\.1:\d+";
    const AT_LEAST_ONCE: bool = true;

    fn url(&self, _tenant: &str) -> String {
        format!("webhdfs://{SUPERUSER}@{NAME_NODE}")
    }

    fn build_unavailable_url(&self, closed_address: SocketAddr) -> Option<String> {
        Some(format!("webhdfs://{SUPERUSER}@{closed_address}"))
    }

    async fn read(&self, _settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        read_text(destination).await.lines().map(Record::from_json).collect()
    }
}

#[async_trait]
impl BenchmarkStore for Hdfs {
    const DEFAULT_NOTIFICATION_COUNT: usize = 24_000;

    async fn count_rows(&self, _settings: &SinkSettings, destinations: &[Destination]) -> u64 {
        let mut line_count = 0;
        for destination in destinations {
            line_count += read_text(destination).await.lines().count() as u64;
        }
        line_count
    }

    async fn bulk_load(&self, _settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Option<Duration> {
        let mut batches = vec![vec![String::new(); destinations.len()]; rows.div_ceil(BATCH_ROWS)];
        for n in 0..rows {
            batches[n / BATCH_ROWS][n % destinations.len()] += &format!("{}\n", Value::from_iter(build_sample_row(n)));
        }
        let (user, started) = (&User::new(SUPERUSER), Instant::now());
        let append =
            |(destination, lines)| async move { assert!(user.append(&get_file_path(destination), lines).await) };
        for files in batches {
            stream::iter(destinations.iter().zip(files)).for_each_concurrent(2, append).await;
        }
        Some(started.elapsed())
    }
}
