//! Test notifications: sample files and builders.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct TestNotification {
    pub name: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// The samples that ingest rejects, because they contain no entity or have an invalid header.
pub const REJECTED_SAMPLES: [&str; 4] =
    ["values", "custom-headers-rewrite-service", "custom-json-payload", "custom-text-payload"];

/// The value of a deleted NGSI-LD attribute.
pub const LD_NULL: &str = r#""urn:ngsi-ld:null""#;

impl TestNotification {
    /// Loads `tests/samples/{file_stem}.jsonl`.
    pub fn load_samples(file_stem: &str) -> Vec<Self> {
        let text =
            std::fs::read_to_string(format!("{}/samples/{file_stem}.jsonl", env!("CARGO_MANIFEST_DIR"))).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Loads the samples of every format, except [`REJECTED_SAMPLES`].
    pub fn load_accepted_samples() -> Vec<Self> {
        let samples = ["orion-v2", "legacy-v1", "ngsi-ld"].into_iter().flat_map(Self::load_samples);
        samples.filter(|sample| !REJECTED_SAMPLES.contains(&&*sample.name)).collect()
    }

    /// Builds a notification with service path `/plant` and no format header.
    pub fn from_body(body: impl Into<String>) -> Self {
        Self { name: String::new(), headers: BTreeMap::new(), body: body.into() }
            .with_header("Content-Type", "application/json; charset=utf-8")
            .with_header("Fiware-ServicePath", "/plant")
    }

    /// Builds a normalized notification of one `Pump` entity. Each of `attrs` is a JSON member built by [`build_attr`].
    pub fn build_entity(id: &str, attrs: &[String]) -> Self {
        let attrs: String = attrs.iter().map(|attr| format!(",{attr}")).collect();
        let id = serde_json::json!(id);
        Self::from_body(format!(r#"{{"subscriptionId":"s1","data":[{{"id":{id},"type":"Pump"{attrs}}}]}}"#))
            .with_header("Ngsiv2-AttrsFormat", "normalized")
    }

    /// Calls [`Self::build_entity`] with the id `Pump1`.
    pub fn build_v2(attrs: &[String]) -> Self {
        Self::build_entity("Pump1", attrs)
    }

    /// Builds an NGSI-LD notification of `urn:Pump1`. Each of `attrs` is a JSON member built by [`build_property`].
    pub fn build_ld(attrs: &[String]) -> Self {
        let attrs = attrs.join(",");
        Self::from_body(format!(
            r#"{{"id":"n","type":"Notification","data":[{{"id":"urn:Pump1","type":"Pump",{attrs}}}]}}"#
        ))
    }

    /// Builds the reference notification: the temperature of `Room1`, for service `qsg` and service path `test`.
    pub fn build_reference() -> Self {
        let entity = r#"{"id":"Room1","type":"Room","temperature":{"type":"Float","value":30.73,"metadata":{}}}"#;
        Self::from_body(format!(r#"{{"subscriptionId":"s1","data":[{entity}]}}"#))
            .with_header("Fiware-Service", "qsg")
            .with_header("Fiware-ServicePath", "test")
    }

    #[must_use]
    pub fn with_header(self, header: &str, value: &str) -> Self {
        let mut notification = self.without_header(header);
        notification.headers.insert(header.into(), value.into());
        notification
    }

    #[must_use]
    pub fn without_header(mut self, header: &str) -> Self {
        self.headers.retain(|name, _| !name.eq_ignore_ascii_case(header));
        self
    }

    /// Sets `Fiware-Service` to `tenant` and removes `NGSILD-Tenant`.
    #[must_use]
    pub fn with_tenant(self, tenant: &str) -> Self {
        self.without_header("NGSILD-Tenant").with_header("Fiware-Service", tenant)
    }

    pub fn to_header_map(&self) -> HeaderMap {
        self.headers.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect()
    }
}

/// Builds a normalized attribute without metadata. `value` is JSON text.
pub fn build_attr(name: &str, attr_type: &str, value: impl std::fmt::Display) -> String {
    format!(r#"{}:{{"type":"{attr_type}","value":{value},"metadata":{{}}}}"#, serde_json::json!(name))
}

/// Builds an NGSI-LD property whose sub-properties are `members`. `value` is JSON text.
pub fn build_property(name: &str, value: impl std::fmt::Display, members: &[String]) -> String {
    let members: String = members.iter().map(|member| format!(",{member}")).collect();
    format!(r#""{name}":{{"type":"Property","value":{value}{members}}}"#)
}

/// Builds a `Number` attribute whose `TimeInstant` metadata is `time`.
pub fn build_timed_attr(name: &str, value: impl std::fmt::Display, time: &str) -> String {
    format!(
        r#""{name}":{{"type":"Number","value":{value},"metadata":{{"TimeInstant":{{"type":"DateTime","value":"{time}"}}}}}}"#
    )
}
