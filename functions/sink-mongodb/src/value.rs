//! Converts JSON to BSON. Keys are not interpreted as extended JSON, and numbers keep their precision.

use albireo_core::{RawJson, Value, json::parse_exact_f64};
use albireo_mongo::MAX_DOCUMENT_BYTES;
use anyhow::{anyhow, ensure};
use mongodb::bson::{Decimal128, RawArrayBuf, RawBson, RawBsonRef, RawDocumentBuf, raw::CStr};

pub fn parse_key(text: &str) -> anyhow::Result<&CStr> {
    text.try_into().map_err(|_| anyhow!("the key {text:?} contains a NUL character, which BSON does not allow in keys"))
}

pub fn check_size(bytes: &[u8]) -> anyhow::Result<()> {
    let size = bytes.len();
    ensure!(
        size <= MAX_DOCUMENT_BYTES,
        "the document size is at least {size} bytes, which exceeds MongoDB's limit of 16 MiB"
    );
    Ok(())
}

pub fn append_json(output: &mut RawDocumentBuf, key: &CStr, json: RawJson) -> anyhow::Result<()> {
    match json.value() {
        // Avoids copying a string that can be megabytes long.
        Value::Text(text) => output.append(key, &*text),
        _ => output.append(key, to_bson(json)?),
    }
    Ok(())
}

fn to_bson(json: RawJson) -> anyhow::Result<RawBson> {
    Ok(match json.value() {
        Value::Null => RawBson::Null,
        Value::Bool(boolean) => boolean.into(),
        Value::Number(digits) => parse_number(digits).into(),
        Value::Text(text) => text.into_owned().into(),
        Value::Array => {
            let mut array = RawArrayBuf::new();
            for item in json.items().into_iter().flatten() {
                array.push(to_bson(item)?);
                // A short item can be six times larger in BSON than in JSON.
                check_size(array.as_bytes())?;
            }
            array.into()
        }
        Value::Object => {
            let mut document = RawDocumentBuf::new();
            for (name, value) in json.entries().into_iter().flatten() {
                append_json(&mut document, parse_key(&name)?, value)?;
            }
            document.into()
        }
    })
}

/// Returns the first of int32, int64, double and decimal128 that represents `digits` exactly, or else a string.
fn parse_number(digits: &str) -> RawBsonRef<'_> {
    if let Ok(integer) = digits.parse::<i64>() {
        return i32::try_from(integer).map_or(integer.into(), Into::into);
    }
    // Parsing a `Decimal128` fails if it would round.
    parse_exact_f64(digits)
        .map(Into::into)
        .or_else(|| digits.parse::<Decimal128>().ok().map(Into::into))
        .unwrap_or(digits.into())
}

#[cfg(test)]
mod tests {
    use mongodb::bson::spec::ElementType::*;

    use super::*;

    #[test]
    fn number_uses_the_first_exact_type() {
        let cases = [
            ("-7", Int32),
            ("9007199254740993", Int64),
            ("7.0", Double),
            ("1e3", Double),
            ("18446744073709551617", Decimal128),
            ("0.1234567890123456789012345", Decimal128),
            ("1e400", Decimal128),
            ("0.12345678901234567890123456789012345", String),
            ("1e7000", String),
            ("1e-7000", String),
            ("1e99999999999999999999", String),
        ];
        for (digits, expected_type) in cases {
            assert_eq!(parse_number(digits).element_type(), expected_type, "{digits}");
        }
    }
}
