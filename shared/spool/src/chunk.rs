//! Queued events are stored in chunks, one per row of `chunks`, to amortise the cost of a row.

use std::borrow::Cow;

use albireo_core::Event;

/// Appending never grows a chunk beyond this size. A single event may exceed it.
const MAX_CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    /// The events as newline-terminated JSON, possibly compressed.
    pub body: Vec<u8>,
    /// The size of the text in bytes, if `body` is an LZ4 block.
    pub uncompressed_size: Option<u32>,
    pub event_count: usize,
    /// The reception time of the oldest event, in epoch milliseconds.
    pub received: i64,
}

impl Chunk {
    pub fn from_single_event(body: Vec<u8>, received: jiff::Timestamp) -> Self {
        Self { body, uncompressed_size: None, event_count: 1, received: received.as_millisecond() }
    }

    pub fn from_event(event: &Event) -> Self {
        Self::from_single_event(Event::to_ndjson([event]), event.received)
    }

    pub fn pack_events<'a>(events: impl IntoIterator<Item = &'a Event<'a>>) -> Vec<Self> {
        let mut chunks = Vec::with_capacity(1);
        events.into_iter().for_each(|event| Self::from_event(event).append_to(&mut chunks));
        chunks
    }

    /// Merges this chunk into the last of `chunks` if it fits, or else pushes it. Both must be uncompressed.
    pub fn append_to(self, chunks: &mut Vec<Self>) {
        match chunks.last_mut().filter(|last| last.body.len() + self.body.len() <= MAX_CHUNK_BYTES) {
            Some(last) => {
                last.body.extend_from_slice(&self.body);
                last.event_count += self.event_count;
                last.received = last.received.min(self.received);
            }
            None => chunks.push(self),
        }
    }

    /// Compresses the body if that saves a quarter of it. Events are repetitive, and LZ4 costs far less than disk
    /// writes.
    pub fn compress(self) -> Self {
        let body = lz4_flex::block::compress(&self.body);
        match body.len() < self.body.len() / 4 * 3 {
            true => Self { uncompressed_size: Some(self.body.len() as u32), body: body.as_slice().into(), ..self },
            false => self,
        }
    }

    /// Returns the uncompressed size in bytes.
    pub fn text_size(&self) -> usize {
        self.uncompressed_size.map_or(self.body.len(), |size| size as usize)
    }

    /// Returns the uncompressed text. A corrupt body is returned in hex, which never parses as events.
    pub fn decode_text(&self) -> Cow<'_, str> {
        let text = match self.uncompressed_size {
            None => str::from_utf8(&self.body).ok().map(Cow::Borrowed),
            Some(size) => lz4_flex::block::decompress(&self.body, size as usize)
                .ok()
                .and_then(|text| String::from_utf8(text).ok().map(Cow::Owned)),
        };
        text.unwrap_or_else(|| self.encode_as_hex().into())
    }

    /// Returns the stored bytes as `hex:BYTES`, or as `lz4:SIZE:hex:BYTES` if they are compressed.
    pub fn encode_as_hex(&self) -> String {
        let prefix = self.uncompressed_size.map(|size| format!("lz4:{size}:")).unwrap_or_default();
        format!("{prefix}hex:{}", hex::encode(&self.body))
    }
}
