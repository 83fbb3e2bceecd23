//! Derives a history document's `_id` from its event id, so that redelivery is idempotent. This is a stored format.

use albireo_core::{EventId, naming::hash_parts};
use albireo_mongo::to_bson_binary;
use mongodb::bson::{RawDocumentBuf, cstr, oid::ObjectId};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IdFormat {
    /// The full event id and the attribute's index.
    Binary,
    /// A timestamp and a hash, for readers that expect an ObjectId.
    ObjectId,
}

/// Generates the `_id` of each document of one update.
#[derive(Clone, Copy)]
pub enum IdGenerator {
    Binary([u8; 24]),
    /// `time` is common to all ids. The attribute's index is added to `hash`, and the sum is limited by `mask`.
    Object {
        time: u128,
        hash: u128,
        mask: u128,
    },
}

impl IdFormat {
    pub fn build_generator(self, id: EventId) -> IdGenerator {
        if matches!(self, Self::Binary) {
            return IdGenerator::Binary(id.to_bytes());
        }
        let hash =
            hash_parts(&[&id.to_string()]).into_iter().take(12).fold(0, |hash, byte| hash << 8 | u128::from(byte));
        match id.notification.as_u128() >> 80 {
            // An imported event's id has no timestamp, so the hash uses 88 bits. The first byte, which is then 0,
            // distinguishes the two layouts.
            0 => IdGenerator::Object { time: 0, hash, mask: (1 << 88) - 1 },
            millis => {
                IdGenerator::Object { time: (millis / 1000) << 64 | (millis % 1000) << 54, hash, mask: (1 << 54) - 1 }
            }
        }
    }
}

impl IdGenerator {
    pub fn append_id(&self, attr_index: u32, output: &mut RawDocumentBuf) {
        match self {
            Self::Binary(event) => {
                let mut bytes = [0; 28];
                bytes[..24].copy_from_slice(event);
                bytes[24..].copy_from_slice(&attr_index.to_be_bytes());
                output.append(cstr!("_id"), to_bson_binary(&bytes));
            }
            Self::Object { time, hash, mask } => {
                let [_, _, _, _, bytes @ ..] = (time | ((hash + u128::from(attr_index)) & mask)).to_be_bytes();
                output.append(cstr!("_id"), ObjectId::from_bytes(bytes));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_object_id(event: &str, attr_index: u32) -> ObjectId {
        let mut document = RawDocumentBuf::new();
        IdFormat::ObjectId.build_generator(event.parse().unwrap()).append_id(attr_index, &mut document);
        document.get_object_id("_id").unwrap()
    }

    #[test]
    fn object_id_starts_with_the_event_time() {
        let [early, late] = ["01a2d4b1-6c00", "01a2d4b1-6c01"].map(|time| format!("{time}-7000-8000-000000000001.0"));
        assert_eq!(build_object_id(&early, 0).timestamp().timestamp_millis(), 0x01a2_d4b1_6c00 / 1000 * 1000);
        assert!(
            build_object_id(&early, 0) < build_object_id(&early, 1)
                && build_object_id(&early, 1) < build_object_id(&late, 0)
        );
    }

    #[test]
    fn imported_events_have_unique_ids() {
        let build_event_id = |n: u32| format!("00000000-0000-8000-8000-{:012x}.{}", n / 10, n % 10);
        let ids: std::collections::HashSet<_> =
            (0..5000).map(|n| build_object_id(&build_event_id(n / 5), n % 5)).collect();
        assert_eq!(ids.len(), 5000);
    }
}
