//! The names of attribute columns in column mode.

use super::identifier::{append_hash, has_hash_suffix, join_identifier};
use crate::{options::Profile, record::FixedColumn};

const METADATA_SUFFIX: &str = "_md";

/// The two names that an attribute's column can have. Its metadata column has the same name followed by `_md`.
///
/// The first attribute to claim `plain` in a table gets it, and the store records the claim. Any other gets `fallback`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnNames {
    /// `None` if the name is too long or reserved, or could be that of a fixed, metadata or fallback column.
    pub plain: Option<String>,
    pub fallback: String,
}

/// A store's restrictions on column names.
#[derive(Clone, Copy, Debug)]
pub struct ColumnRules {
    /// In bytes.
    pub max_length: usize,
    /// Converts a name to the letter case that the store requires.
    pub apply_case: fn(String) -> String,
    /// Whether the store reserves or misinterprets a name.
    pub is_reserved: fn(&str) -> bool,
}

impl ColumnRules {
    /// For a store that accepts any name of up to 64 bytes.
    pub const UNRESTRICTED: Self = Self { max_length: 64, apply_case: |name| name, is_reserved: |_| false };

    pub(crate) fn resolve_names(&self, profile: Profile, attr_key: &str) -> ColumnNames {
        let max_length = self.max_length - METADATA_SUFFIX.len();
        let encoded = (self.apply_case)(join_identifier([attr_key]));
        // Cygnus and Draco use an attribute's name unchanged.
        let is_verbatim =
            profile != Profile::Standard && attr_key.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"');
        let name = if is_verbatim { (self.apply_case)(attr_key.to_owned()) } else { encoded.clone() };
        let is_reserved = FixedColumn::ENTITY.iter().any(|column| column.name().eq_ignore_ascii_case(&name))
            || name.to_ascii_lowercase().ends_with(METADATA_SUFFIX)
            || has_hash_suffix(&name)
            || (self.is_reserved)(&name);
        let stem = Some(encoded.trim_start_matches('_')).filter(|stem| !stem.is_empty()).unwrap_or("attr");
        ColumnNames {
            fallback: (self.apply_case)(append_hash(stem, attr_key, max_length)),
            plain: (!is_reserved && name.len() <= max_length).then_some(name),
        }
    }
}
