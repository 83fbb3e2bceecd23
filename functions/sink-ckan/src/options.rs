//! The CKAN sink's options and their defaults for each profile.

use std::path::PathBuf;

use albireo_core::{
    Profile,
    options::{ProfileDefaults, parse_comma_list},
};
use serde::Deserialize;

pub const PROFILE_DEFAULTS: ProfileDefaults =
    &[(Profile::Cygnus, "empty_metadata_store=false"), (Profile::Draco, "attr_native_types=false&time_format=iso")];

#[derive(Deserialize)]
#[serde(default)]
pub struct Options {
    /// Whether new packages are private.
    pub private: bool,
    /// Whether new fields have types other than `text`.
    pub attr_native_types: bool,
    /// Whether absent metadata is stored as `[]`. If false, it is null.
    pub empty_metadata_store: bool,
    /// Whether `albireoKey` is added to an existing table that has no primary key.
    pub add_key: bool,
    /// The organizations to write to even if a user other than a sysadmin may have created them or their packages.
    #[serde(deserialize_with = "parse_comma_list")]
    pub adopt_organizations: Vec<String>,
    /// A PEM file of trusted CA certificates.
    pub ssl_ca: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            private: true,
            attr_native_types: true,
            empty_metadata_store: true,
            add_key: true,
            adopt_organizations: Vec::new(),
            ssl_ca: None,
        }
    }
}
