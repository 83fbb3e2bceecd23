//! The sink options that determine destination names.

use std::path::PathBuf;

use serde::Deserialize;

use super::{
    data_model::DataModel,
    identifier::{AGGREGATE_SUFFIX, append_hash, truncate_with_hash},
};
use crate::options::Profile;

/// The naming options that every sink has.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct NamingOptions {
    /// The naming rules: `standard`, `cygnus` or `draco`.
    #[serde(rename = "naming")]
    pub profile: Profile,
    /// The unit that gets its own destination, such as `by-entity`, `by-entity-type` or `by-service-path`.
    pub data_model: DataModel,
    /// Under Cygnus's or Draco's naming, uses the reversible `x002f` encoding instead of `_`.
    pub enable_encoding: bool,
    /// Converts names to lower case.
    pub enable_lowercase: bool,
    /// Under Cygnus's or Draco's naming, `ld` selects the names that they gave NGSI-LD entities.
    pub ngsi_version: NgsiVersion,
    /// The service of an event that has none; the gateway's default if unset.
    pub default_service: Option<String>,
    /// The service path of an event that has none.
    pub default_service_path: String,
    /// A file of name mappings in Cygnus's format.
    pub name_mappings: Option<PathBuf>,
    /// Stores mapped attribute names and types instead of the notified ones.
    pub map_attributes: bool,
    /// Appended to a history's name to get the name of its latest values.
    pub last_data_table_suffix: String,
}

/// The value of `ngsi_version`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NgsiVersion {
    V2,
    Ld,
}

impl Default for NamingOptions {
    fn default() -> Self {
        Self {
            profile: Profile::Standard,
            data_model: DataModel::default(),
            enable_encoding: false,
            enable_lowercase: false,
            ngsi_version: NgsiVersion::V2,
            default_service: None,
            default_service_path: "/".into(),
            name_mappings: None,
            map_attributes: true,
            last_data_table_suffix: "_last_data".into(),
        }
    }
}

impl NamingOptions {
    /// Returns `name` as a table or collection name of at most `max_length` bytes. A hash is appended if it starts
    /// with `system.` or one of `reserved_prefixes`, or ends like the name of latest values or aggregates.
    pub fn sanitise_table_name(&self, name: String, max_length: usize, reserved_prefixes: &[&str]) -> String {
        let has_prefix = |prefix: &&str| name.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
        if reserved_prefixes.iter().chain(&["system."]).any(has_prefix) {
            return append_hash(&format!("_{name}"), &name, max_length);
        }
        let has_suffix = |suffix: &str| {
            let end = name.len().checked_sub(suffix.len()).and_then(|start| name.get(start..));
            end.is_some_and(|end| end.eq_ignore_ascii_case(suffix))
        };
        if name.is_empty() || has_suffix(&self.last_data_table_suffix) || has_suffix(AGGREGATE_SUFFIX) {
            return append_hash(&name, &name, max_length);
        }
        truncate_with_hash(name, max_length)
    }
}
