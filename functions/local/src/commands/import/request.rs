//! Converts a document into the headers and body that a broker would have sent.

use std::{borrow::Cow, collections::BTreeMap};

use albireo_core::{
    RawJson,
    notification::{MAX_BODY_BYTES, STORED_HEADERS},
};
use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};

/// The header values for notifications that have none.
#[derive(clap::Args)]
pub struct RequestDefaults {
    /// The Fiware-Service header, for notifications that name no tenant.
    #[arg(long)]
    service: Option<HeaderValue>,
    /// The NGSILD-Tenant header, instead of --service.
    #[arg(long, conflicts_with = "service")]
    tenant: Option<HeaderValue>,
    /// The Fiware-ServicePath header, for notifications that have none.
    #[arg(long, visible_alias = "path")]
    service_path: Option<HeaderValue>,
    /// The entities' format [default: detected from their structure]
    #[arg(long, ignore_case = true, value_parser = ["normalized", "keyValues", "ld"])]
    format: Option<String>,
}

/// The keys that distinguish a request with headers from a body, and a bare entity from a notification.
#[derive(Default, Deserialize)]
#[serde(default)]
struct DocumentKeys<'a> {
    #[serde(borrow)]
    headers: Option<RawJson<'a>>,
    #[serde(borrow)]
    body: Option<RawJson<'a>>,
    id: Option<IgnoredAny>,
    #[serde(borrow, rename = "type")]
    document_type: Option<RawJson<'a>>,
}

impl RequestDefaults {
    pub fn build_request<'a>(&self, document: &'a [u8]) -> anyhow::Result<(HeaderMap, Cow<'a, [u8]>)> {
        let is_ld = self.format.as_ref().is_some_and(|format| format.eq_ignore_ascii_case("ld"));
        // A parse error is ignored here, because ingest reports it with a more precise message.
        let keys: DocumentKeys = serde_json::from_slice(document).unwrap_or_default();
        let is_bare_entity =
            keys.id.is_some() && keys.document_type.and_then(RawJson::string).as_deref() != Some("Notification");
        let (mut headers, body): (_, Cow<[u8]>) = match keys {
            DocumentKeys { id: None, body: Some(body), headers, .. } => {
                let text = body.string().unwrap_or(body.as_raw_str().into());
                (headers.map(parse_headers).transpose()?.unwrap_or_default(), text.into_owned().into_bytes().into())
            }
            _ if is_bare_entity && is_ld => {
                (HeaderMap::new(), [br#"{"type":"Notification","data":["#, document, b"]}"].concat().into())
            }
            _ => (HeaderMap::new(), document.into()),
        };
        ensure!(
            body.len() <= MAX_BODY_BYTES,
            "a body may have {MAX_BODY_BYTES} bytes at most, but this one has {}",
            body.len()
        );

        let has_tenant = headers.contains_key("fiware-service") || headers.contains_key("ngsild-tenant");
        let format = self.format.as_ref().filter(|_| !is_ld).and_then(|format| format.parse().ok());
        for (name, value) in [
            ("fiware-service", self.service.as_ref().filter(|_| !has_tenant)),
            ("ngsild-tenant", self.tenant.as_ref().filter(|_| !has_tenant)),
            ("fiware-servicepath", self.service_path.as_ref()),
            ("ngsiv2-attrsformat", format.as_ref()),
        ] {
            if let Some(value) = value {
                headers.entry(name).or_insert(value.clone());
            }
        }
        Ok((headers, body))
    }
}

fn parse_headers(raw_headers: RawJson) -> anyhow::Result<HeaderMap> {
    let raw_headers: BTreeMap<String, RawJson> = serde_json::from_str(raw_headers.as_raw_str())
        .ok()
        .context("\"headers\" must be an object of names and values")?;
    let mut headers = HeaderMap::new();
    for (name, value) in raw_headers.into_iter().filter(|(_, value)| !value.is_null()) {
        if let Some(header_name) =
            STORED_HEADERS.into_iter().find(|header_name| header_name.eq_ignore_ascii_case(name.trim()))
        {
            let value = HeaderValue::from_bytes(value.to_unquoted().as_bytes());
            headers.append(
                header_name,
                value.with_context(|| format!("the header {header_name} contains a control character"))?,
            );
        }
    }
    Ok(headers)
}
