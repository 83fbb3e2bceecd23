//! The MongoDB sink's options and their defaults for each profile.

use albireo_core::{
    Profile::{Cygnus, Draco, Standard},
    options::{ProfileDefaults, parse_comma_list},
};
use albireo_mongo::{CappedLimits, SampleTime};
use anyhow::bail;
use serde::Deserialize;

use crate::{field::DocumentField, id::IdFormat};

pub const PROFILE_DEFAULTS: ProfileDefaults = &[
    (
        Standard,
        "row_fields=recvTimeTs,recvTime,fiwareServicePath,entityId,entityType,attrName,attrType,attrValue,attrMd",
    ),
    (Standard, "column_fields=recvTimeTs,recvTime,fiwareServicePath,entityId,entityType,attrValue,attrMd"),
    (Standard, "identity_store=true&sample_time=observed&id_format=binary&attr_native_types=true&index=entity"),
    (Cygnus, "row_fields=entityId,entityType,attrName,attrType,attrValue,attrMd,recvTime"),
    (Cygnus, "column_fields=entityId,entityType,attrValue,attrMd,recvTime"),
    (Cygnus, "identity_store=false&sample_time=attribute&id_format=object-id&attr_native_types=true&index=cygnus"),
    (Draco, "row_fields=recvTime,entityId,entityType,attrName,attrType,attrValue,attrMetadata"),
    (Draco, "column_fields=recvTime,recvTimeTs,entityId,entityType,attrValue"),
    (Draco, "identity_store=false&sample_time=received&id_format=object-id&attr_native_types=false&index=entity"),
];

#[derive(Deserialize)]
pub struct Options {
    /// A document's fields in row mode, in order.
    #[serde(deserialize_with = "parse_comma_list")]
    pub row_fields: Vec<DocumentField>,
    /// A document's fields in column mode, in order. `attrValue` expands to the attributes, and `attrMd` adds an
    /// `<attr>_md` to each.
    #[serde(deserialize_with = "parse_comma_list")]
    pub column_fields: Vec<DocumentField>,
    /// Whether a document contains its entity and attribute name even if the collection name implies them.
    pub identity_store: bool,
    /// The timestamp stored in `recvTime`.
    pub sample_time: SampleTime,
    /// The BSON type of `_id`.
    pub id_format: IdFormat,
    /// Whether values keep their JSON types. If false, they are stored as strings.
    pub attr_native_types: bool,
    /// The index of new collections.
    pub index: IndexKind,
    /// The size limit of a new capped collection, in bytes. Requires `max_documents`.
    #[serde(default)]
    collections_size: u64,
    /// The document limit of a new capped collection. Requires `collections_size`.
    #[serde(default)]
    max_documents: u64,
    /// Accepted and ignored: Cygnus accepts it for both MongoDB sinks, but always stores blank values in raw history.
    #[serde(default, rename = "ignore_white_spaces")]
    _ignore_white_spaces: bool,
}

/// The index of a new collection.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IndexKind {
    /// `albireo_entity`, for queries by entity and time range.
    Entity,
    /// `cyg_raw_opt`, as Cygnus creates it.
    Cygnus,
}

impl Options {
    pub fn get_capped_limits(&self) -> anyhow::Result<Option<CappedLimits>> {
        match (self.collections_size, self.max_documents) {
            (0, 0) => Ok(None),
            (bytes @ 4096.., documents @ 1..) => Ok(Some(CappedLimits { bytes, documents })),
            (bytes, documents) => bail!(
                "a capped collection requires collections_size >= 4096 and max_documents >= 1, \
                 but they are {bytes} and {documents}"
            ),
        }
    }
}
