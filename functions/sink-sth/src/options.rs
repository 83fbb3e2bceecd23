//! The STH sink's options and their defaults for each profile.

use albireo_core::{
    Profile::{Cygnus, Draco, Standard},
    options::{ProfileDefaults, parse_comma_list},
};
use albireo_mongo::SampleTime;
use serde::Deserialize;

use crate::resolution::Resolution;

pub const PROFILE_DEFAULTS: ProfileDefaults = &[
    (Standard, "resolutions=day,hour,minute&identity_store=true&sample_time=observed&count_any_value=false"),
    (
        Cygnus,
        "resolutions=month,day,hour,minute,second&identity_store=false&sample_time=attribute&count_any_value=true",
    ),
    (Cygnus, "map_attributes=false"),
    // Draco has no such sink.
    (Draco, "resolutions=day,hour,minute&identity_store=false&sample_time=received&count_any_value=false"),
];

#[derive(Deserialize)]
pub struct Options {
    /// The aggregation periods, of `month`, `day`, `hour`, `minute` and `second`.
    #[serde(deserialize_with = "parse_comma_list")]
    pub resolutions: Vec<Resolution>,
    /// Whether an `_id` contains its entity and attribute name even if the collection name implies them.
    pub identity_store: bool,
    /// The timestamp that selects a sample's period.
    pub sample_time: SampleTime,
    /// Whether null, arrays and objects are counted, by their JSON text.
    pub count_any_value: bool,
    /// Whether blank strings are skipped. Defaults to true.
    pub ignore_white_spaces: Option<bool>,
}
