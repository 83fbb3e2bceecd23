//! Estimates the work that a destination adds to a write.

use std::{collections::HashSet, hash::BuildHasher};

use parking_lot::Mutex;

use crate::{Destination, DestinationBatch};

/// The cost of a destination that the sink may have to create. One that it has written before costs 1.
const NEW_DESTINATION_COST: usize = 5;
/// The set is cleared at this size, which takes about 2 MiB.
const MAX_KNOWN_DESTINATIONS: usize = 200_000;

#[derive(Default)]
pub(super) struct CostEstimator {
    /// The hashes of the destinations that this process has written.
    known_hashes: Mutex<HashSet<u64>>,
}

impl CostEstimator {
    pub fn estimate_cost(&self, destination: &Destination) -> usize {
        let known_hashes = self.known_hashes.lock();
        if known_hashes.contains(&known_hashes.hasher().hash_one(destination)) { 1 } else { NEW_DESTINATION_COST }
    }

    pub fn record_write(&self, batches: &[DestinationBatch]) {
        let mut known_hashes = self.known_hashes.lock();
        if known_hashes.len() >= MAX_KNOWN_DESTINATIONS {
            known_hashes.clear();
        }
        for batch in batches {
            let hash = known_hashes.hasher().hash_one(batch.destination);
            known_hashes.insert(hash);
        }
    }
}
