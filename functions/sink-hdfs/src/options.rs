//! The options specific to the HDFS sink.

use std::{num::NonZeroU8, path::PathBuf};

use albireo_core::{
    Profile,
    options::{ProfileDefaults, parse_comma_list},
};
use serde::Deserialize;

pub const PROFILE_DEFAULTS: ProfileDefaults =
    &[(Profile::Cygnus, "service_as_namespace=false&record_layout=cygnus&time_format=sql")];

#[derive(Deserialize)]
pub struct Options {
    /// Defaults to `json-row` or `json-column`, according to `attr_persistence`.
    pub file_format: Option<FileFormat>,
    /// The fields of a record: Albireo's or Cygnus's.
    #[serde(default)]
    pub record_layout: RecordLayout,
    /// The field delimiter of the CSV formats.
    pub csv_separator: Option<char>,
    /// The attributes that have a fixed column index in `csv-column`.
    #[serde(default, deserialize_with = "parse_comma_list")]
    pub csv_columns: Vec<String>,
    /// Whether tenant directories are in `/user` (the default) or in the home directory of the sink's user.
    pub service_as_namespace: Option<bool>,
    /// The replication factor of new files. Defaults to the cluster's.
    pub replication: Option<NonZeroU8>,
    /// A PEM file of trusted CA certificates.
    pub ssl_ca: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FileFormat {
    JsonRow,
    JsonColumn,
    CsvRow,
    CsvColumn,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordLayout {
    #[default]
    Standard,
    /// Omits `eventId`, writes `recvTimeTs` as a string and only in row mode, and puts CSV metadata in separate files.
    Cygnus,
}
