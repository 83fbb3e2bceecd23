//! The WebHDFS protocol: NameNode failover, the redirect to a DataNode, and error classification.

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use albireo_core::{RetryAction, SinkError, SinkSettings};
use albireo_http::{BufferedResponse, send};
use anyhow::{anyhow, ensure};
use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{Client, Method, StatusCode, Url, header::CONTENT_TYPE};
use serde::{Deserialize, de::DeserializeOwned};
use unicode_normalization::UnicodeNormalization;

/// Short enough for a delivery to fail over to another NameNode before it times out.
const NAME_NODE_TIMEOUT: Duration = Duration::from_secs(15);
const PATH_ESCAPE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'_').remove(b'.').remove(b'-');

pub type Parameters<'a> = &'a [(&'a str, &'a str)];

pub struct WebHdfsClient {
    client: Client,
    user: String,
    name_nodes: Vec<Url>,
    /// The index in `name_nodes` of the NameNode that last responded as active.
    active_index: AtomicUsize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileStatus {
    pub length: u64,
    pub permission: String,
    pub path_suffix: String,
    r#type: String,
}

impl FileStatus {
    pub fn is_directory(&self) -> bool {
        self.r#type == "DIRECTORY"
    }
}

impl WebHdfsClient {
    pub fn new(settings: &SinkSettings, user: &str, ssl_ca: Option<&Path>) -> anyhow::Result<Self> {
        let tls = settings.scheme == "swebhdfs";
        let parse_name_node = |host: &str| {
            ensure!(!host.contains('/'), "the URL takes no path, as tenant directories are in /user");
            let has_port = host.rsplit_once(':').is_some_and(|(_, end)| !end.ends_with(']'));
            let port = if tls { 9871 } else { 9870 };
            albireo_http::parse_server_url(
                tls,
                &if has_port || host.is_empty() { host.into() } else { format!("{host}:{port}") },
            )
        };
        Ok(Self {
            client: albireo_http::build_client(tls, ssl_ca, settings.password().map(|token| ("x-auth-token", token)))?,
            user: user.to_owned(),
            name_nodes: settings
                .address
                .trim_end_matches('/')
                .split(',')
                .map(parse_name_node)
                .collect::<Result<_, _>>()?,
            active_index: AtomicUsize::new(0),
        })
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn get_active_node(&self) -> &str {
        self.name_nodes[self.active_index.load(Relaxed)].authority()
    }

    /// Returns `None` if `path` does not exist.
    pub async fn get_status(&self, path: &str) -> Result<Option<FileStatus>, Error> {
        match self.get_json(path, "GETFILESTATUS", &[], "/FileStatus").await {
            Err(error) if error.is_exception("FileNotFoundException") => Ok(None),
            status => status.map(Some),
        }
    }

    /// Runs `operation`, and deserialises the value at the JSON pointer `pointer` in its response.
    pub async fn get_json<T: DeserializeOwned>(
        &self,
        path: &str,
        operation: &str,
        parameters: Parameters<'_>,
        pointer: &str,
    ) -> Result<T, Error> {
        let response = self.call_operation(Method::GET, path, operation, parameters).await?;
        let document = serde_json::from_slice::<serde_json::Value>(&response.body).unwrap_or_default();
        document
            .pointer(pointer)
            .and_then(|part| T::deserialize(part).ok())
            .ok_or_else(|| Error::from_response(operation, path, &response))
    }

    pub async fn put_operation(&self, path: &str, operation: &str, parameters: Parameters<'_>) -> Result<(), Error> {
        self.call_operation(Method::PUT, path, operation, parameters).await.map(drop)
    }

    /// Runs an operation that the NameNode executes without a redirect.
    pub async fn call_operation(
        &self,
        method: Method,
        path: &str,
        operation: &str,
        parameters: Parameters<'_>,
    ) -> Result<BufferedResponse, Error> {
        let response = self.send_to_name_node(&method, path, operation, parameters).await?;
        if response.status.is_success() { Ok(response) } else { Err(Error::from_response(operation, path, &response)) }
    }

    pub async fn read_range(&self, path: &str, range: std::ops::Range<u64>) -> Result<Bytes, Error> {
        let (offset, length) = (range.start.to_string(), range.end.saturating_sub(range.start).to_string());
        self.transfer_data(Method::GET, path, "OPEN", &[("offset", &offset), ("length", &length)], Bytes::new()).await
    }

    /// Runs `CREATE`, `APPEND` or `OPEN`, which the NameNode redirects to a DataNode and HttpFS redirects to itself.
    pub async fn transfer_data(
        &self,
        method: Method,
        path: &str,
        operation: &str,
        parameters: Parameters<'_>,
        data: Bytes,
    ) -> Result<Bytes, Error> {
        let first_response = self.send_to_name_node(&method, path, operation, parameters).await?;
        let response = match &first_response.location {
            // HttpFS serves a read without a redirect.
            _ if first_response.status == StatusCode::OK && method == Method::GET => first_response,
            Some(target)
                if first_response.status == StatusCode::TEMPORARY_REDIRECT
                    && self.is_valid_redirect(target, path, operation) =>
            {
                let request = self.client.request(method, target.clone());
                let result = send(request.header(CONTENT_TYPE, "application/octet-stream").body(data)).await;
                // Other files may be on other DataNodes.
                result.map_err(|error| {
                    Error::new(RetryAction::RetryDestination, error.context(format!("{operation} {path}")))
                })?
            }
            _ => return Err(Error::from_response(operation, path, &first_response)),
        };
        if response.status.is_success() {
            Ok(response.body)
        } else {
            Err(Error::from_response(operation, path, &response))
        }
    }

    /// Returns whether `target` has the same scheme, `path` and `operation` as the original request.
    fn is_valid_redirect(&self, target: &Url, path: &str, operation: &str) -> bool {
        target.scheme() == self.name_nodes[0].scheme()
            && percent_decode_str(target.path()).decode_utf8_lossy().chars().eq("/webhdfs/v1".chars().chain(path.nfc()))
            && target.query_pairs().any(|(key, value)| key == "op" && value.eq_ignore_ascii_case(operation))
    }

    /// Returns the response of the first NameNode that is reachable and active.
    async fn send_to_name_node(
        &self,
        method: &Method,
        path: &str,
        operation: &str,
        parameters: Parameters<'_>,
    ) -> Result<BufferedResponse, Error> {
        let (start_index, node_count) = (self.active_index.load(Relaxed), self.name_nodes.len());
        let mut errors = Vec::new();
        // The NameNode normalises the path in its redirects to NFC, so every request uses that form.
        let path: String = path.nfc().collect();
        for index in (start_index..node_count).chain(0..start_index) {
            let url = format!("{}webhdfs/v1{}", self.name_nodes[index], utf8_percent_encode(&path, PATH_ESCAPE_SET));
            let request =
                self.client.request(method.clone(), url).query(&[("op", operation), ("user.name", &self.user)]);
            match send(request.query(parameters).timeout(NAME_NODE_TIMEOUT)).await {
                Ok(response) if !is_unavailable(&response) => {
                    self.active_index.store(index, Relaxed);
                    return Ok(response);
                }
                Ok(response) => {
                    errors.push(format!("{} responded with {response}", self.name_nodes[index].authority()))
                }
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        Err(Error::new(RetryAction::RetrySink, anyhow!("no NameNode is active: {}", errors.join("; "))))
    }
}

fn is_unavailable(response: &BufferedResponse) -> bool {
    match RemoteException::from_response(response) {
        Some(RemoteException { exception, message }) => {
            matches!(&*exception, "StandbyException" | "RetriableException" | "ObserverRetryOnActiveException")
                || message.contains("in state standby")
        }
        None => response.status.is_server_error(),
    }
}

#[derive(Deserialize)]
struct RemoteException {
    exception: String,
    #[serde(default)]
    message: String,
}

impl RemoteException {
    fn from_response(response: &BufferedResponse) -> Option<Self> {
        let mut document: serde_json::Value =
            (!response.status.is_success()).then(|| serde_json::from_slice(&response.body).ok())??;
        let remote = document.get_mut("RemoteException")?.as_object_mut()?;
        remote.retain(|_, value| !value.is_null());
        Self::deserialize(&*remote).ok()
    }

    /// Returns the retry action and a hint. Almost every error has status 403, so the exception class determines the
    /// action. HDFS accepts any content, so only an invalid path rejects an event.
    fn classify_error(&self) -> (RetryAction, &'static str) {
        let message_contains = |fragment| self.message.contains(fragment);
        match &*self.exception {
            "SafeModeException" | "StandbyException" | "RetriableException" => (RetryAction::RetrySink, ""),
            // The key server denies access to the key of one encryption zone.
            "AuthorizationException" if message_contains("_EEK") => (RetryAction::RetryDestination, ""),
            "SecurityException" | "InvalidToken" | "AuthorizationException" => (RetryAction::RetrySink, ""),
            _ if message_contains("could only be written to") || message_contains("Failed to find datanode") => {
                (RetryAction::RetrySink, "")
            }
            _ if message_contains("Failed to replace a bad datanode") => (
                RetryAction::RetryDestination,
                " (the file's replication factor exceeds the DataNode count: run hdfs dfs -setrep, and set replication)",
            ),
            "InvalidPathException" | "PathComponentTooLongException" => {
                (RetryAction::Reject, " (a name mapping can give the entity another path)")
            }
            _ => (RetryAction::RetryDestination, ""),
        }
    }
}

#[derive(Debug)]
pub struct Error {
    /// The Java exception class, or empty if the error is not a `RemoteException`.
    exception: String,
    sink_error: SinkError,
}

impl Error {
    fn from_response(operation: &str, path: &str, response: &BufferedResponse) -> Self {
        let Some(remote) = RemoteException::from_response(response) else {
            let retry_action = if response.status == StatusCode::PAYLOAD_TOO_LARGE {
                RetryAction::Reject
            } else {
                RetryAction::RetrySink
            };
            let response_kind = if response.status.is_redirection() { "a redirect" } else { "a response" };
            return Self::new(
                retry_action,
                anyhow!("{operation} {path} returned {response_kind} that WebHDFS does not define: {response}"),
            );
        };
        let (retry_action, hint) = remote.classify_error();
        let retry_action =
            if response.status == StatusCode::UNAUTHORIZED { RetryAction::RetrySink } else { retry_action };
        // A Java stack trace follows the first line.
        let message = remote.message.lines().next().unwrap_or_default();
        let sink_error = retry_action.with_cause(anyhow!("{operation} {path}: {}: {message}{hint}", remote.exception));
        Self { exception: remote.exception, sink_error }
    }

    pub fn new(retry_action: RetryAction, cause: anyhow::Error) -> Self {
        Self { exception: String::new(), sink_error: retry_action.with_cause(cause) }
    }

    pub fn is_exception(&self, exception: &str) -> bool {
        self.exception == exception
    }
}

impl From<Error> for SinkError {
    fn from(error: Error) -> Self {
        error.sink_error
    }
}

impl From<Error> for anyhow::Error {
    fn from(error: Error) -> Self {
        error.sink_error.into()
    }
}
