//! Events, their ids, and their serialization in queues.

use std::{borrow::Cow, fmt, str::FromStr};

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::json::deserialize_borrowed;

/// The format version of serialized events and dead letters. Deserializing any other version is an error.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl From<Version> for u32 {
    fn from(_: Version) -> u32 {
        1
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        (version == u32::from(Version))
            .then_some(Version)
            .ok_or_else(|| format!("format version {version} needs a later Albireo"))
    }
}

/// A notification's id and an entity's index in it, formatted as `<uuid>.<entity_index>[.<attr_index>]`.
///
/// ```
/// use albireo_core::EventId;
///
/// let id: EventId = "01a2d5ad-e606-77ca-aa31-7d9dce58dec8.2".parse()?;
/// assert_eq!((id.entity_index, id.attr_index), (2, 0));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId {
    /// A version 7 UUID, which starts with a timestamp. Ids that are derived from content start with six zero bytes.
    pub notification: Uuid,
    pub entity_index: u32,
    /// The attribute's 1-based index under the `by-attribute` data model. Otherwise 0, which is not formatted.
    pub attr_index: u32,
}

impl EventId {
    pub fn new(notification: Uuid, entity_index: u32) -> Self {
        Self { notification, entity_index, attr_index: 0 }
    }

    /// Returns a big-endian encoding, which has the same sort order as the ids.
    pub fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(self.notification.as_bytes());
        bytes[16..20].copy_from_slice(&self.entity_index.to_be_bytes());
        bytes[20..].copy_from_slice(&self.attr_index.to_be_bytes());
        bytes
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.attr_index {
            0 => write!(formatter, "{}.{}", self.notification, self.entity_index),
            attr_index => write!(formatter, "{}.{}.{attr_index}", self.notification, self.entity_index),
        }
    }
}

impl FromStr for EventId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (notification, indexes) =
            text.split_once('.').with_context(|| format!("an event id must be <uuid>.<index>, but is {text:?}"))?;
        let (entity_index, attr_index) = indexes.split_once('.').unwrap_or((indexes, "0"));
        Ok(Self {
            notification: notification.parse()?,
            entity_index: entity_index.parse()?,
            attr_index: attr_index.parse()?,
        })
    }
}

impl Serialize for EventId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for EventId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_borrowed(deserializer)?.unwrap_or_default().parse().map_err(D::Error::custom)
    }
}

/// The format of an entity's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Format {
    Normalized,
    KeyValues,
    /// NGSIv2 without a format header; `Normalized` or `KeyValues` is inferred per attribute.
    Mixed,
    /// An NGSIv1 `contextElement`.
    Legacy,
    /// NGSI-LD in which every object with a member such as `value` is a normalized or concise attribute.
    Ld,
    /// NGSI-LD that its broker declared simplified.
    LdKeyValues,
    /// NGSI-LD without a format header; the representation is inferred per attribute.
    LdUndeclared,
}

/// One notified entity. Its JSON is the format stored in queues, which later releases must be able to read.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event<'a> {
    pub v: Version,
    pub id: EventId,
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")]
    pub received: Timestamp,
    /// The tenant's key: the `NGSILD-Tenant`, else the service in lower case, else the default service.
    #[serde(borrow)]
    pub tenant: Cow<'a, str>,
    /// `Fiware-Service` as sent; `None` if it is absent or `NGSILD-Tenant` overrides it.
    #[serde(borrow, default, deserialize_with = "deserialize_borrowed", skip_serializing_if = "Option::is_none")]
    pub service: Option<Cow<'a, str>>,
    /// This entity's item of `Fiware-ServicePath`, as sent.
    #[serde(borrow, default, deserialize_with = "deserialize_borrowed", skip_serializing_if = "Option::is_none")]
    pub path: Option<Cow<'a, str>>,
    /// Whether `tenant` is from the `NGSILD-Tenant` header.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ld_tenant: bool,
    #[serde(borrow, default, deserialize_with = "deserialize_borrowed", skip_serializing_if = "Option::is_none")]
    pub correlator: Option<Cow<'a, str>>,
    /// `Fiware-TimeIndex-Attribute`, if the entity has a valid time under that name.
    #[serde(borrow, default, deserialize_with = "deserialize_borrowed", skip_serializing_if = "Option::is_none")]
    pub time_attribute: Option<Cow<'a, str>>,
    pub format: Format,
    /// The entity's JSON as sent.
    #[serde(borrow)]
    pub entity: &'a RawValue,
}

impl<'a> Event<'a> {
    /// Parses the output of [`Event::to_json`].
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    /// Parses the output of [`Event::to_ndjson`].
    pub fn parse_ndjson(text: &'a str) -> impl Iterator<Item = serde_json::Result<Self>> {
        serde_json::Deserializer::from_str(text).into_iter()
    }

    /// Serializes the event for a queue.
    pub fn to_json(&self) -> Box<RawValue> {
        serde_json::value::to_raw_value(self).expect("serializing an event cannot fail")
    }

    /// Serializes `events` for a queue, each followed by a newline.
    pub fn to_ndjson(events: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        let mut text = Vec::new();
        for event in events {
            text.reserve(event.entity.get().len() + 320);
            serde_json::to_writer(&mut text, event).expect("serializing an event cannot fail");
            text.push(b'\n');
        }
        text
    }
}

/// Returns `path` with a leading slash and no trailing slash.
pub fn normalise_path(path: &str) -> Cow<'_, str> {
    let path = path.strip_suffix('/').unwrap_or(path);
    if path.starts_with('/') { path.into() } else { format!("/{path}").into() }
}
