//! Code shared by the MongoDB and STH sinks: the client, error classification, naming, retention and grants.

mod collections;
mod commands;
mod connection;
mod databases;
mod errors;
mod grant;
mod health;
mod naming;

use albireo_core::{Attr, EntityUpdate, Layout, naming::Granularity};
use jiff::Timestamp;
use mongodb::bson::{DateTime, RawBinaryRef, spec::BinarySubtype};
use serde::Deserialize;

pub use self::{
    collections::{CappedLimits, CollectionSpec},
    commands::{BulkWriteResult, MAX_DOCUMENT_BYTES, VersionedUpdate, WriteCommand, compute_next_version},
    connection::{MongoClient, get_internal_namespace},
    errors::{ClassifyError, WriteError},
    naming::{CollectionKind, MongoNamer, PROFILE_DEFAULTS, PrefixOptions},
};

/// The source of a sample's timestamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SampleTime {
    /// The attribute's observation time, else the entity's, else the reception time.
    #[default]
    Observed,
    /// The attribute's observation time, else the reception time.
    Attribute,
    Received,
}

impl SampleTime {
    pub fn get_timestamp(self, update: &EntityUpdate, attr: &Attr) -> Timestamp {
        match self {
            Self::Observed => update.get_attr_time(attr),
            Self::Attribute => attr.observed.unwrap_or(update.event.received),
            Self::Received => update.event.received,
        }
    }
}

/// Which identifying fields a document contains: the entity's id and type, and the attribute's name.
#[derive(Clone, Copy, Debug)]
pub struct IdentityFields {
    pub has_entity: bool,
    pub has_attr: bool,
}

impl IdentityFields {
    /// Selects all fields if `identity_store` is set, and otherwise those that the collection name does not imply.
    pub fn new(layout: &Layout, identity_store: bool) -> Self {
        let granularity = layout.naming.data_model.granularity;
        Self {
            has_entity: identity_store || !matches!(granularity, Granularity::Entity | Granularity::Attribute),
            has_attr: identity_store || granularity != Granularity::Attribute,
        }
    }
}

/// Rounds `time` down to milliseconds, also before 1970.
pub fn to_bson_date(time: Timestamp) -> DateTime {
    DateTime::from_millis(time.as_second() * 1000 + i64::from(time.subsec_nanosecond().div_euclid(1_000_000)))
}

pub fn to_bson_binary(bytes: &[u8]) -> RawBinaryRef<'_> {
    RawBinaryRef { subtype: BinarySubtype::Generic, bytes }
}
