//! The sink options that determine which records are stored, and their fields.

use serde::Deserialize;

use crate::{
    options::{parse_comma_list, parse_duration},
    time::TimeFormat,
};

/// The record options that every sink has.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct RecordOptions {
    /// One record per attribute (`row`) or per entity (`column`).
    pub attr_persistence: Persistence,
    /// Stores attribute metadata.
    pub attr_metadata_store: bool,
    /// Stores Orion's `alterationType` in column mode.
    pub alteration_type_store: bool,
    /// Stores the observation time as `observedAt`.
    pub observed_at_store: bool,
    /// Further metadata or attribute names that hold the observation time, in order of preference, such as
    /// `dateObserved,timestamp`.
    #[serde(deserialize_with = "parse_comma_list")]
    pub time_attributes: Vec<String>,
    /// Optional fixed columns to store: `eventId`.
    #[serde(deserialize_with = "parse_comma_list")]
    pub extra_columns: Vec<ExtraColumn>,
    /// The format of `recvTime` where it is text.
    pub time_format: TimeFormat,
    /// The format of attribute metadata.
    pub metadata_format: MetadataFormat,
    /// The format of `fiwareServicePath`.
    pub path_format: PathFormat,
    /// Stores history (`insert`), latest values (`upsert`) or `both`.
    pub last_data_mode: LastDataMode,
    /// The age, from reception, after which history is deleted, such as `90d`. Unlimited if unset.
    #[serde(deserialize_with = "parse_duration")]
    pub retention: Option<jiff::SignedDuration>,
}

/// A value of `attr_persistence`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Persistence {
    /// One record for each attribute.
    Row,
    /// One record for each entity, with a field for each attribute.
    Column,
}

/// A value of `extra_columns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ExtraColumn {
    EventId,
}

/// A value of `metadata_format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MetadataFormat {
    /// `[{"name":"accuracy","type":"Number","value":0.8}]`
    List,
    /// Like `List`, with every scalar value as a string.
    TextList,
    /// `{"accuracy":{"type":"Number","value":0.8}}`
    Object,
    /// In column mode, a field `<attr>_<name>` for each item. In row mode, the same as `List`.
    Columns,
}

/// A value of `path_format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PathFormat {
    /// With a leading slash and no trailing slash.
    Normal,
    AsSent,
    NoSlashes,
}

/// A value of `last_data_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LastDataMode {
    /// History only.
    Insert,
    /// Latest values only.
    Upsert,
    Both,
}

impl Default for RecordOptions {
    fn default() -> Self {
        Self {
            attr_persistence: Persistence::Row,
            attr_metadata_store: true,
            alteration_type_store: true,
            observed_at_store: true,
            time_attributes: Vec::new(),
            extra_columns: Vec::new(),
            time_format: TimeFormat::Iso,
            metadata_format: MetadataFormat::List,
            path_format: PathFormat::Normal,
            last_data_mode: LastDataMode::Insert,
            retention: None,
        }
    }
}

impl RecordOptions {
    pub fn is_column_mode(&self) -> bool {
        self.attr_persistence == Persistence::Column
    }

    pub fn stores_history(&self) -> bool {
        self.last_data_mode != LastDataMode::Upsert
    }

    pub fn stores_latest(&self) -> bool {
        self.last_data_mode != LastDataMode::Insert
    }

    pub fn stores_event_id(&self) -> bool {
        self.extra_columns.contains(&ExtraColumn::EventId)
    }
}
