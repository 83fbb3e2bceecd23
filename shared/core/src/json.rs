//! Lazily parsed JSON, which preserves every digit and code point as it was sent.

use std::borrow::Cow;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::IgnoredAny, ser::Error as _};
use serde_json::value::RawValue;

/// The text of one valid JSON value, parsed on demand.
///
/// ```
/// use albireo_core::{RawJson, Value};
///
/// let json = RawJson::parse(r#"{ "flow": 0.10, "unit": "l/s" }"#)?;
/// assert_eq!(json.get("flow").map(RawJson::value), Some(Value::Number("0.10")));
/// assert_eq!(json.to_compact(), r#"{"flow":0.10,"unit":"l/s"}"#);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawJson<'a>(&'a str);

/// The JSON type of a [`RawJson`], with the content of a scalar.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// The digits as sent.
    Number(&'a str),
    Text(Cow<'a, str>),
    Array,
    Object,
}

/// The members of an object, in the order sent and including duplicate keys.
#[derive(Debug, Default)]
pub struct Members<'a>(pub Vec<(Cow<'a, str>, RawJson<'a>)>);

impl<'a> RawJson<'a> {
    pub const NULL: RawJson<'static> = RawJson("null");

    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    /// Returns the text as sent, including whitespace.
    pub fn as_raw_str(self) -> &'a str {
        self.0
    }

    #[inline]
    pub fn value(self) -> Value<'a> {
        match self.0.as_bytes()[0] {
            b'n' => Value::Null,
            b't' => Value::Bool(true),
            b'f' => Value::Bool(false),
            b'[' => Value::Array,
            b'{' => Value::Object,
            b'"' if !self.0.contains('\\') => Value::Text(self.0[1..self.0.len() - 1].into()),
            // Ingest rejects unpaired surrogates, the only escapes that fail to decode.
            b'"' => Value::Text(serde_json::from_str(self.0).map_or(self.0.into(), Cow::Owned)),
            _ => Value::Number(self.0),
        }
    }

    pub fn is_null(self) -> bool {
        self == RawJson::NULL
    }

    /// Whether this is `"urn:ngsi-ld:null"`, which NGSI-LD sends for a deleted value.
    pub fn is_ld_null(self) -> bool {
        self.as_raw_str() == r#""urn:ngsi-ld:null""#
    }

    /// Returns the unescaped string, or `None` if this is not a string.
    #[inline]
    pub fn string(self) -> Option<Cow<'a, str>> {
        match self.value() {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns a string unescaped and without quotes, and any other value as compact JSON.
    #[inline]
    pub fn to_unquoted(self) -> Cow<'a, str> {
        self.string().unwrap_or_else(|| self.to_compact())
    }

    /// Returns the text without whitespace between tokens.
    pub fn to_compact(self) -> Cow<'a, str> {
        if !self.0.starts_with(['[', '{']) {
            return self.0.into();
        }
        let (mut compact, mut start) = (String::new(), 0);
        for (index, _) in iter_unquoted_bytes(self.0).filter(|(_, byte)| byte.is_ascii_whitespace()) {
            compact.push_str(&self.0[start..index]);
            start = index + 1;
        }
        if start == 0 { self.0.into() } else { (compact + &self.0[start..]).into() }
    }

    /// Collects the members, or returns `None` if this is not an object.
    pub fn members(self) -> Option<Members<'a>> {
        Some(Members(self.entries()?.collect()))
    }

    /// Iterates over the members, or returns `None` if this is not an object.
    pub fn entries(self) -> Option<impl Iterator<Item = (Cow<'a, str>, RawJson<'a>)>> {
        Some(self.iter_elements('{')?.tuples().map(|(key, value)| (key.to_unquoted(), value)))
    }

    /// Returns the first member for each of `names` and the remaining members, or `None` if this is not an object.
    pub(crate) fn split_members<const N: usize>(
        self,
        names: [&str; N],
    ) -> Option<([Option<RawJson<'a>>; N], Members<'a>)> {
        let (mut selected, mut others) = ([None; N], Vec::new());
        for (key, member) in self.entries()? {
            match names.iter().position(|name| *name == key).filter(|index| selected[*index].is_none()) {
                Some(index) => selected[index] = Some(member),
                None => others.push((key, member)),
            }
        }
        Some((selected, Members(others)))
    }

    /// Returns the first member named `key`, or `None` if there is none or this is not an object.
    pub fn get(self, key: &str) -> Option<RawJson<'a>> {
        self.entries()?.find_map(|(name, value)| (name == key).then_some(value))
    }

    /// Iterates over the items, or returns `None` if this is not an array.
    pub fn items(self) -> Option<impl Iterator<Item = RawJson<'a>>> {
        self.iter_elements('[')
    }

    /// Iterates over an array's items if `bracket` is `[`, or an object's alternating keys and values if it is `{`.
    pub(crate) fn iter_elements(self, bracket: char) -> Option<impl Iterator<Item = RawJson<'a>>> {
        let mut remainder = self.0.strip_prefix(bracket)?.strip_suffix([']', '}'])?;
        Some(std::iter::from_fn(move || {
            remainder = &remainder[remainder.bytes().position(|byte| !matches!(byte, b',' | b':' | ..=b' '))?..];
            let mut values = serde_json::Deserializer::from_str(remainder).into_iter::<IgnoredAny>();
            values.next()?.ok()?;
            let element;
            (element, remainder) = remainder.split_at(values.byte_offset());
            Some(RawJson(element))
        }))
    }
}

impl<'a> Members<'a> {
    pub fn get(&self, key: &str) -> Option<RawJson<'a>> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }

    /// Removes and returns the first member named `key`.
    pub fn take(&mut self, key: &str) -> Option<RawJson<'a>> {
        let index = self.0.iter().position(|(name, _)| name == key)?;
        Some(self.0.remove(index).1)
    }
}

/// Whether arrays and objects in `text` nest more than `max_depth` levels.
pub(crate) fn exceeds_depth(text: &str, max_depth: usize) -> bool {
    let is_opening = |byte: u8| matches!(byte, b'[' | b'{');
    let mut depth = 0_usize;
    text.bytes().filter(|&byte| is_opening(byte)).count() > max_depth
        && iter_unquoted_bytes(text).any(|(_, byte)| {
            depth = (depth + usize::from(is_opening(byte))).saturating_sub(usize::from(matches!(byte, b']' | b'}')));
            depth > max_depth
        })
}

fn iter_unquoted_bytes(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let (mut in_string, mut is_escaped) = (false, false);
    text.bytes().enumerate().filter(move |&(_, byte)| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !in_string
    })
}

impl<'a> From<&'a RawValue> for RawJson<'a> {
    fn from(raw: &'a RawValue) -> Self {
        RawJson(raw.get())
    }
}

/// Writes the compact text. Only `serde_json` serializers are supported.
impl Serialize for RawJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.to_compact()).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for RawJson<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(deserializer).map(RawJson::from)
    }
}

/// A string that is borrowed unless it contains escapes. A plain `Cow` always deserializes as owned.
#[derive(Deserialize)]
struct BorrowedStr<'a>(#[serde(borrow)] Cow<'a, str>);

pub(crate) fn deserialize_borrowed<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Cow<'de, str>>, D::Error> {
    Ok(Option::<BorrowedStr>::deserialize(deserializer)?.map(|text| text.0))
}

/// Parses a JSON `number`, if formatting the result with as many significant digits reproduces it.
pub fn parse_exact_f64(number: &str) -> Option<f64> {
    let double = number.parse::<f64>().ok().filter(|double| double.is_finite())?;
    let get_significant_digits = |text: &str| {
        let digits: String =
            text.chars().take_while(|c| !matches!(c, 'e' | 'E')).filter(char::is_ascii_digit).collect();
        digits.trim_matches('0').to_owned()
    };
    // Up to 15 digits always round-trip, unless the exponent is outside the normal range.
    if number.len() <= 15 && double.is_normal() {
        return Some(double);
    }
    let input_digits = get_significant_digits(number);
    let round_trip =
        (input_digits.len() <= 64).then(|| format!("{double:.*e}", input_digits.len().saturating_sub(1)))?;
    (get_significant_digits(&round_trip) == input_digits).then_some(double)
}
