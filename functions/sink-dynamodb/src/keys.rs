//! Builds an item's primary key for any key schema.

use albireo_core::{
    EntityUpdate,
    naming::{append_hash, hash_parts},
    record::FixedColumn,
    time::TimeFormat,
};
use anyhow::{Context, ensure};
use aws_sdk_dynamodb::{
    primitives::Blob,
    types::{AttributeValue, KeyType, ScalarAttributeType, TableDescription},
};
use jiff::Timestamp;

use crate::value::Item;

const MAX_PARTITION_KEY_BYTES: usize = 2048;

#[derive(Debug)]
pub struct KeySchema {
    /// The partition key, if the table also has a sort key.
    entity: Option<KeyAttribute>,
    /// The key that makes an item unique: the sort key, or else the partition key.
    unique: KeyAttribute,
}

#[derive(Debug)]
struct KeyAttribute {
    name: String,
    attribute_type: ScalarAttributeType,
}

impl KeySchema {
    pub fn from_description(table: &TableDescription) -> anyhow::Result<Self> {
        let find_key = |key_type| {
            let name = &table.key_schema().iter().find(|key| key.key_type == key_type)?.attribute_name;
            let definition =
                table.attribute_definitions().iter().find(|definition| definition.attribute_name == *name)?;
            Some(KeyAttribute { name: name.clone(), attribute_type: definition.attribute_type.clone() })
        };
        let partition = find_key(KeyType::Hash).context("it has no partition key")?;
        let keys = match find_key(KeyType::Range) {
            Some(sort) => Self { entity: Some(partition), unique: sort },
            None => Self { entity: None, unique: partition },
        };
        let name = &keys.unique.name;
        ensure!(
            FixedColumn::from_name(name).is_none(),
            "its key {name} is a field that items can share, so they would overwrite each other; \
             select another table with the option table"
        );
        Ok(keys)
    }

    pub fn contains_name(&self, name: &str) -> bool {
        self.entity.iter().chain([&self.unique]).any(|key| key.name == name)
    }

    /// Inserts the key attributes into `item`, the item at `index` of `update`. A partition key that is already a field
    /// of `item` keeps its value.
    pub fn insert_keys(&self, item: &mut Item, update: &EntityUpdate, index: usize, time: Timestamp) {
        let id = format!("{};{index}", update.id);
        let unique = match &self.entity {
            None => self.unique.encode_value(id, |id| hash_to_digits(id, 38)),
            Some(partition) => {
                let entity = || partition.encode_value(build_entity_key(update), |entity| hash_to_digits(entity, 38));
                item.entry(partition.name.clone()).or_insert_with(entity);
                let text = format!("{};{id}", TimeFormat::Iso.format(time));
                self.unique
                    .encode_value(text, |_| format!("{}.{:0>23}", time.as_millisecond(), hash_to_digits(&id, 23)))
            }
        };
        item.insert(self.unique.name.clone(), unique);
    }
}

impl KeyAttribute {
    fn encode_value(&self, text: String, as_number: impl FnOnce(&str) -> String) -> AttributeValue {
        match self.attribute_type {
            ScalarAttributeType::N => AttributeValue::N(as_number(&text)),
            ScalarAttributeType::B => AttributeValue::B(Blob::new(text)),
            _ => AttributeValue::S(text),
        }
    }
}

fn build_entity_key(update: &EntityUpdate) -> String {
    let key = update.build_entity_key();
    if key.len() <= MAX_PARTITION_KEY_BYTES { key } else { append_hash(&key, &key, MAX_PARTITION_KEY_BYTES) }
}

/// Hashes `text` to a decimal number of at most `digit_count` digits.
fn hash_to_digits(text: &str, digit_count: u32) -> String {
    let hash = u128::from_be_bytes(*hash_parts(&[text]).first_chunk().expect("a digest has 32 bytes"));
    (hash % 10_u128.pow(digit_count)).to_string()
}
