//! Converts JSON to DynamoDB's types, and computes item sizes.

use std::collections::HashMap;

use albireo_core::{RawJson, Value};
use aws_sdk_dynamodb::types::AttributeValue;

pub type Item = HashMap<String, AttributeValue>;

/// The maximum nesting depth, including the value itself and its innermost scalars.
const MAX_DEPTH: usize = 32;

/// Returns `None` if DynamoDB would reject or lose any part of `json`.
pub fn to_attribute_value(json: RawJson) -> Option<AttributeValue> {
    convert_nested(json, MAX_DEPTH)
}

fn convert_nested(json: RawJson, remaining_depth: usize) -> Option<AttributeValue> {
    let child_depth = remaining_depth.checked_sub(1)?;
    Some(match json.value() {
        Value::Null => AttributeValue::Null(true),
        Value::Bool(boolean) => AttributeValue::Bool(boolean),
        Value::Text(text) => AttributeValue::S(text.into_owned()),
        Value::Number(number) => is_representable(number).then(|| AttributeValue::N(number.to_owned()))?,
        Value::Array => {
            AttributeValue::L(json.items()?.map(|item| convert_nested(item, child_depth)).collect::<Option<_>>()?)
        }
        Value::Object => {
            let mut map = Item::new();
            for (key, member) in json.entries()? {
                if !(1..64 << 10).contains(&key.len())
                    || map.insert(key.into_owned(), convert_nested(member, child_depth)?).is_some()
                {
                    return None;
                }
            }
            AttributeValue::M(map)
        }
    })
}

/// Returns whether `number` has at most 38 significant digits, and a magnitude from 1E-130 to below 1E+126.
fn is_representable(number: &str) -> bool {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let Ok(exponent) = exponent.parse::<i16>() else { return false };
    let integer_digits = mantissa.bytes().take_while(|&byte| byte != b'.').filter(u8::is_ascii_digit).count();
    let (leading_zeros, significant) = count_digits(mantissa);
    let magnitude = integer_digits as i64 - leading_zeros as i64 - 1 + i64::from(exponent);
    significant <= 38 && (-130..126).contains(&magnitude)
}

/// Returns the counts of leading zeros and of significant digits in the mantissa of `number`.
fn count_digits(number: &str) -> (usize, usize) {
    let digits = number.bytes().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e')).filter(u8::is_ascii_digit);
    let mut nonzero_indices = digits.enumerate().filter(|(_, digit)| *digit != b'0').map(|(index, _)| index);
    nonzero_indices.next().map_or((0, 0), |first| (first, nonzero_indices.last().unwrap_or(first) - first + 1))
}

/// Returns the size of `item` in bytes, as DynamoDB computes it for the item size limit.
pub fn compute_item_size(item: &Item) -> usize {
    item.iter().map(|(name, value)| name.len() + compute_value_size(value)).sum()
}

fn compute_value_size(value: &AttributeValue) -> usize {
    match value {
        AttributeValue::S(text) => text.len(),
        AttributeValue::B(bytes) => bytes.as_ref().len(),
        AttributeValue::N(number) => count_digits(number).1.div_ceil(2) + 1,
        AttributeValue::Ss(texts) => texts.iter().map(String::len).sum(),
        AttributeValue::L(items) => 3 + items.len() + items.iter().map(compute_value_size).sum::<usize>(),
        AttributeValue::M(members) => 3 + members.len() + compute_item_size(members),
        _ => 1,
    }
}
