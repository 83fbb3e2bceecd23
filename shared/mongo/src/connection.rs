//! Builds a MongoDB client from a sink's settings.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use albireo_core::{Layout, SinkError, SinkSettings, Tenant};
use anyhow::{anyhow, ensure};
use itertools::Itertools;
use mongodb::{
    Client, Collection, Database, Namespace,
    bson::doc,
    options::{Acknowledgment, ClientOptions, ConnectionString},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use quick_cache::sync::Cache;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;

use crate::ClassifyError;

/// The database that stores the sinks' internal state.
pub(crate) const INTERNAL_DATABASE: &str = "albireo";

const DRIVER_OPTIONS: &[&str] = &[
    "appName",
    "authMechanism",
    "authMechanismProperties",
    "authSource",
    "connectTimeoutMS",
    "directConnection",
    "heartbeatFrequencyMS",
    "journal",
    "loadBalanced",
    "localThresholdMS",
    "maxConnecting",
    "maxIdleTimeMS",
    "maxPoolSize",
    "minPoolSize",
    "replicaSet",
    "retryReads",
    "retryWrites",
    "serverMonitoringMode",
    "serverSelectionTimeoutMS",
    "srvMaxHosts",
    "srvServiceName",
    "ssl",
    "tls",
    "tlsAllowInvalidCertificates",
    "tlsCAFile",
    "tlsCertificateKeyFile",
    "tlsInsecure",
    "w",
    "wTimeoutMS",
];

/// Standard URI options that are accepted and ignored: the sinks must read from the primary, and the pipeline enforces
/// timeouts.
const IGNORED_OPTIONS: &[&str] = &[
    "compressors",
    "maxStalenessSeconds",
    "readConcernLevel",
    "readPreference",
    "readPreferenceTags",
    "socketTimeoutMS",
    "uuidRepresentation",
    "waitQueueTimeoutMS",
    "zlibCompressionLevel",
];

/// One sink's client for a MongoDB deployment.
pub struct MongoClient {
    pub sink_name: String,
    pub layout: Arc<Layout>,
    /// Set if the sink serves only one tenant.
    pub(crate) tenant: Option<Tenant<'static>>,
    uri: ConnectionString,
    driver: OnceCell<Client>,
    /// Database names, keyed by the destination's namespace and the service, if any, that must claim it.
    pub(crate) database_cache: Cache<(String, Option<String>), String>,
    /// When each collection and its index were last verified.
    pub(crate) verified_collections: Cache<Namespace, Instant>,
}

/// Returns the namespace of `collection` in the internal database.
pub fn get_internal_namespace(collection: &str) -> Namespace {
    Namespace::new(INTERNAL_DATABASE, collection)
}

impl MongoClient {
    /// Validates the URI and parses the sink's options as `T`. Does not connect.
    pub fn new<T: DeserializeOwned>(settings: &SinkSettings) -> anyhow::Result<(Self, T)> {
        let (options, mut query) = settings.parse_options_with_driver(&[DRIVER_OPTIONS, IGNORED_OPTIONS].concat())?;
        query.retain(|key, _| !IGNORED_OPTIONS.iter().any(|ignored| ignored.eq_ignore_ascii_case(key)));
        let percent_encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let user_info = match (&settings.user, settings.password()) {
            (Some(user), Some(password)) => format!("{}:{}@", percent_encode(user), percent_encode(password)),
            (Some(user), None) => format!("{}@", percent_encode(user)),
            (None, Some(_)) => anyhow::bail!("a password is set but no user; add the user to the URL"),
            (None, None) => String::new(),
        };
        let query = query.iter().map(|(key, value)| format!("{key}={}", percent_encode(value))).join("&");
        let uri = format!("{}://{user_info}{}?{query}", settings.scheme.trim_start_matches("sth+"), settings.address);
        let mut uri = ConnectionString::parse(uri.trim_end_matches('?'))
            .map_err(|error| anyhow!("{}", settings.redact(&error.kind.to_string())))?;

        uri.app_name.get_or_insert_with(|| "albireo".into());
        uri.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        uri.max_pool_size.get_or_insert(uri.min_pool_size.unwrap_or(0).max(32));
        let concern = uri.write_concern.get_or_insert_default();
        ensure!(
            concern.w != Some(Acknowledgment::Nodes(0)),
            "w=0 is not supported, because it disables write acknowledgements"
        );
        concern.w.get_or_insert(Acknowledgment::Majority);
        concern.journal.get_or_insert(true);
        let client = Self {
            sink_name: settings.name.clone(),
            layout: settings.layout.clone(),
            tenant: settings.tenant.clone(),
            uri,
            driver: OnceCell::new(),
            database_cache: Cache::new(10_000),
            verified_collections: Cache::new(20_000),
        };
        Ok((client, options))
    }

    /// Returns the driver's client. It is created on first use, because its options depend on the server's topology.
    pub(crate) async fn get_driver(&self) -> Result<&Client, SinkError> {
        let connect = || async {
            let mut options = ClientOptions::parse(self.uri.clone()).await?;
            let driver = Client::with_options(options.clone())?;
            let hello = driver.database("admin").run_command(doc! { "hello": 1 }).await?;
            // A member of an uninitiated replica set has no `setName` yet.
            let is_replica_member = hello.contains_key("setName") || hello.contains_key("isreplicaset");
            let is_standalone = !is_replica_member && hello.get_str("msg").ok() != Some("isdbgrid");
            match &mut options.write_concern {
                // With `w=majority` the server delegates the journal wait to replication, which a standalone server
                // does not run.
                Some(concern) if is_standalone && concern.w == Some(Acknowledgment::Majority) => {
                    concern.w = Some(Acknowledgment::Nodes(1));
                    Client::with_options(options)
                }
                _ => Ok(driver),
            }
        };
        self.driver.get_or_try_init(connect).await.map_err(crate::errors::to_connection_error)
    }

    pub(crate) async fn get_database(&self, name: &str) -> Result<Database, SinkError> {
        Ok(self.get_driver().await?.database(name))
    }

    pub async fn get_collection<T: Send + Sync>(&self, name: &Namespace) -> Result<Collection<T>, SinkError> {
        Ok(self.get_database(&name.db).await?.collection(&name.coll))
    }

    pub async fn ping(&self) -> Result<(), SinkError> {
        self.get_database(INTERNAL_DATABASE).await?.run_command(doc! { "ping": 1 }).await.classify().map(drop)
    }
}
