//! Bounds the memory that concurrent requests use beyond their bodies, which the HTTP layer bounds.

use http::HeaderMap;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    headers::estimate_event_header_bytes,
    limits::{MAX_BODY_BYTES, MAX_ENTITIES},
};

/// The size in bytes of an event and of its serialization, without the entity and the headers.
const EVENT_OVERHEAD_BYTES: usize = 320;

/// A number of bytes that concurrent requests share.
struct MemoryBudget {
    semaphore: Semaphore,
    capacity: usize,
    /// A reservation of up to this many bytes is not counted, so that large requests cannot block small ones.
    exempt_size: usize,
}

impl MemoryBudget {
    fn new(capacity: usize, exempt_size: usize) -> Self {
        Self { semaphore: Semaphore::new(capacity), capacity, exempt_size }
    }

    /// A `byte_count` above the capacity reserves the whole budget.
    async fn reserve(&self, byte_count: usize) -> Option<SemaphorePermit<'_>> {
        if byte_count <= self.exempt_size {
            return None;
        }
        self.semaphore.acquire_many(byte_count.min(self.capacity) as u32).await.ok()
    }
}

/// The budgets are separate because a request holds its share of the first while it waits for the second.
pub(crate) struct IngestMemory {
    decompressed_bodies: MemoryBudget,
    events: MemoryBudget,
}

impl Default for IngestMemory {
    fn default() -> Self {
        Self {
            decompressed_bodies: MemoryBudget::new(2 * MAX_BODY_BYTES, 32 << 10),
            events: MemoryBudget::new(32 << 20, 2 << 20),
        }
    }
}

impl IngestMemory {
    /// Waits until a decompressed body of `byte_count` bytes fits.
    pub async fn reserve_body(&self, byte_count: usize) -> Option<SemaphorePermit<'_>> {
        self.decompressed_bodies.reserve(byte_count).await
    }

    /// Waits until the events of `body` fit. Each repeats `headers`, so they can be a hundred times the body's size.
    pub async fn reserve_events(&self, headers: &HeaderMap, body: &[u8]) -> Option<SemaphorePermit<'_>> {
        if body.len() <= 4 << 10 {
            return None;
        }
        let max_entity_count = body.iter().filter(|byte| **byte == b'{').count().min(MAX_ENTITIES);
        self.events.reserve(max_entity_count * (EVENT_OVERHEAD_BYTES + estimate_event_header_bytes(headers))).await
    }
}
