//! The rows of `chunks` and `dead_letters`, and their checksums.

use albireo_core::dead_letter::{DeadLetter, DeadLetterPayload, GATEWAY, RejectedRequest, UNKNOWN_TENANT};
use rusqlite::{Result, Row};

use crate::{chunk::Chunk, retry::RetryState};

/// The header has its own checksum because the indexes and usage counters depend on it: a row with a damaged body can
/// be deleted normally, whereas a damaged header requires a new file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checksums {
    pub header: u32,
    pub body: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Integrity {
    Intact,
    DamagedBody,
    DamagedHeader,
}

impl Checksums {
    /// The header is each of `texts` after its length, then `numbers`, then the length of `body`. Every integer is 8
    /// bytes, little-endian. This is part of the stored format.
    fn compute(texts: &[&str], numbers: &[i64], body: &[u8]) -> Self {
        let mut header = crc32fast::Hasher::new();
        for text in texts {
            header.update(&(text.len() as u64).to_le_bytes());
            header.update(text.as_bytes());
        }
        numbers.iter().for_each(|number| header.update(&number.to_le_bytes()));
        header.update(&(body.len() as u64).to_le_bytes());
        Self { header: header.finalize(), body: crc32fast::hash(body) }
    }

    pub fn from_chunk(sink: &str, tenant: &str, chunk: &Chunk) -> Self {
        let numbers = [chunk.received, chunk.event_count as i64, chunk.uncompressed_size.map_or(-1, i64::from)];
        Self::compute(&[sink, tenant], &numbers, &chunk.body)
    }

    /// Reads the columns `header_checksum` and `body_checksum` at `index`. They are NULL before the backfill.
    fn from_columns(row: &Row, index: usize) -> Result<Option<Self>> {
        let Some(header) = row.get(index)? else { return Ok(None) };
        Ok(Some(Self { header, body: row.get(index + 1)? }))
    }

    fn compare_with(self, stored: Option<Self>) -> Integrity {
        match stored {
            Some(stored) if stored.header != self.header => Integrity::DamagedHeader,
            Some(stored) if stored.body != self.body => Integrity::DamagedBody,
            _ => Integrity::Intact,
        }
    }
}

pub(crate) struct ChunkRow {
    pub sink: String,
    pub tenant: String,
    pub due: i64,
    pub retry_state: RetryState,
    pub chunk: Chunk,
    pub integrity: Integrity,
}

impl ChunkRow {
    pub const SELECT: &str = "SELECT sink, tenant, due, attempts, backoff_exponent, received, event_count, body,
                              uncompressed_size, header_checksum, body_checksum FROM chunks WHERE id = ?";

    /// Reads and verifies a row with the columns of [`Self::SELECT`].
    pub fn from_row(row: &Row) -> Result<Self> {
        let (sink, tenant, due, attempts, backoff_exponent): (String, String, _, _, _) = row.try_into()?;
        let chunk = Chunk {
            received: row.get(5)?,
            event_count: row.get::<_, u32>(6)? as usize,
            body: row.get(7)?,
            uncompressed_size: row.get(8)?,
        };
        let integrity = Checksums::from_chunk(&sink, &tenant, &chunk).compare_with(Checksums::from_columns(row, 9)?);
        let retry_state = RetryState::from_columns(attempts, backoff_exponent);
        Ok(Self { sink, tenant, due, retry_state, chunk, integrity })
    }

    /// Builds the dead letter that replaces a damaged row.
    pub fn to_dead_letter(&self) -> DeadLetter {
        let subject = format!("a spool chunk of {} events", self.chunk.event_count);
        build_damage_dead_letter(&self.sink, &self.tenant, self.integrity, &subject, self.chunk.encode_as_hex())
    }
}

pub(crate) struct DeadLetterRow {
    pub id: String,
    pub sink: String,
    pub tenant: String,
    /// The [`DeadLetter`] as JSON.
    pub body: Vec<u8>,
    pub integrity: Integrity,
}

impl DeadLetterRow {
    pub const SELECT: &str =
        "SELECT id, sink, tenant, body, header_checksum, body_checksum FROM dead_letters WHERE serial = ?";

    pub fn from_dead_letter(dead_letter: &DeadLetter) -> Self {
        let DeadLetter { id, sink, tenant, .. } = dead_letter;
        let body = serde_json::to_vec(dead_letter).expect("a dead letter serialises to JSON");
        Self { id: id.clone(), sink: sink.clone(), tenant: tenant.clone(), body, integrity: Integrity::Intact }
    }

    /// Reads and verifies a row with the columns of [`Self::SELECT`].
    pub fn from_row(row: &Row) -> Result<Self> {
        let (id, sink, tenant, body) = row.try_into()?;
        let unverified = Self { id, sink, tenant, body, integrity: Integrity::Intact };
        let integrity = unverified.compute_checksums().compare_with(Checksums::from_columns(row, 4)?);
        Ok(Self { integrity, ..unverified })
    }

    pub fn compute_checksums(&self) -> Checksums {
        Checksums::compute(&[&self.id, &self.sink, &self.tenant], &[], &self.body)
    }

    /// Builds the dead letter that replaces a damaged row. It has the same id.
    pub fn to_dead_letter(&self) -> DeadLetter {
        let payload = format!("hex:{}", hex::encode(&self.body));
        let dead_letter = build_damage_dead_letter(&self.sink, &self.tenant, self.integrity, "a dead letter", payload);
        DeadLetter { id: self.id.clone(), ..dead_letter }
    }
}

/// `payload` is neither JSON nor Base64, so a replay cannot store it.
fn build_damage_dead_letter(
    sink: &str,
    tenant: &str,
    integrity: Integrity,
    subject: &str,
    payload: String,
) -> DeadLetter {
    let (tenant, part) = match integrity {
        Integrity::DamagedHeader => (UNKNOWN_TENANT, format!("header, which names the tenant {tenant:?},")),
        _ => (tenant, "body".into()),
    };
    let reason = format!("{subject} is damaged: its {part} does not match its checksum");
    build_unreadable_dead_letter(sink, tenant, payload, &reason)
}

pub(crate) fn build_unreadable_dead_letter(sink: &str, tenant: &str, payload: String, reason: &str) -> DeadLetter {
    // The gateway has no queue to which an unreadable payload could be replayed.
    let content = match sink {
        GATEWAY => DeadLetterPayload::Request(RejectedRequest { headers: Default::default(), body: Some(payload) }),
        _ => DeadLetterPayload::Unreadable(payload),
    };
    DeadLetter { content, ..DeadLetter::from_unreadable(sink, tenant, "", reason) }
}
