//! The items of the options `row_fields` and `column_fields`.

use albireo_core::record::FixedColumn;
use itertools::Itertools;
use mongodb::bson::{cstr, raw::CStr};
use serde::{Deserialize, Deserializer, de::Error};
use strum::VariantArray;

/// A fixed column and the BSON key under which a document stores it.
#[derive(Clone, Copy, Debug)]
pub struct DocumentField {
    pub column: FixedColumn,
    pub name: &'static CStr,
}

impl DocumentField {
    /// Draco's name for `attrMd`.
    const ATTR_METADATA: Self = Self { column: FixedColumn::AttrMd, name: cstr!("attrMetadata") };

    pub fn from_column(column: FixedColumn) -> Self {
        Self { column, name: column.name().try_into().expect("a fixed column's name contains no NUL") }
    }

    /// Excludes `observedAt`: a document stores the observation time in `recvTime`, according to `sample_time`.
    fn iter_supported() -> impl Iterator<Item = Self> {
        let columns = FixedColumn::VARIANTS.iter().copied().filter(|column| *column != FixedColumn::ObservedAt);
        columns.map(Self::from_column).chain([Self::ATTR_METADATA])
    }
}

impl<'de> Deserialize<'de> for DocumentField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::iter_supported().find(|field| field.name.as_str() == name).ok_or_else(|| {
            let expected = Self::iter_supported().map(|field| field.name).join(", ");
            D::Error::custom(format!("{name:?} is not a document field; expected one of {expected}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_field(name: &str) -> Option<(FixedColumn, &'static str)> {
        let field: DocumentField = serde_json::from_value(name.into()).ok()?;
        Some((field.column, field.name.as_str()))
    }

    #[test]
    fn metadata_field_keeps_its_configured_name() {
        for name in ["attrMd", "attrMetadata"] {
            assert_eq!(parse_field(name), Some((FixedColumn::AttrMd, name)));
        }
    }

    #[test]
    fn unsupported_names_are_rejected() {
        for name in ["observedAt", "recvtime", "flow"] {
            assert_eq!(parse_field(name), None, "{name}");
        }
    }
}
