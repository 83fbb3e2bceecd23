//! Values to bind or insert.

use std::borrow::Cow;

/// A value for a column. The server casts text to the column's type.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum SqlValue<'a> {
    Null,
    Text(Cow<'a, str>),
    Integer(i64),
    /// Serialised as a string, because MySQL's JSON parser can change the last digit of a number.
    Real(#[serde(serialize_with = "serialize_as_string")] f64),
}

/// A store's syntax for values. It is plain data, so that encoding a value makes no virtual call.
#[derive(Clone, Copy, Debug)]
pub struct ValueFormat {
    /// False and true, as they appear in a boolean column that is altered to text.
    pub boolean_literals: [&'static str; 2],
    /// Whether `attr_native_types` writes booleans to text columns as `1` and `0`.
    pub numeric_booleans: bool,
    /// Whether a timestamp is written with the separator `T` and the suffix `Z`.
    pub iso_timestamps: bool,
}

impl SqlValue<'_> {
    /// Returns `None` for NULL.
    pub fn to_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(Cow::Borrowed(text)),
            Self::Integer(integer) => Some(integer.to_string().into()),
            Self::Real(real) => Some(format!("{real:?}").into()),
        }
    }

    pub(crate) fn into_owned(self) -> SqlValue<'static> {
        match self {
            Self::Null => SqlValue::Null,
            Self::Text(text) => SqlValue::Text(text.into_owned().into()),
            Self::Integer(integer) => SqlValue::Integer(integer),
            Self::Real(real) => SqlValue::Real(real),
        }
    }
}

fn serialize_as_string<S: serde::Serializer>(real: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{real:?}"))
}
