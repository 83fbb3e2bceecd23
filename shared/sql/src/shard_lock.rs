//! Serialises the writes to each shard within a process.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub(crate) struct ShardLocks {
    locks: parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl ShardLocks {
    pub async fn acquire(&self, shard: &str) -> OwnedMutexGuard<()> {
        self.get_or_insert_lock(shard).lock_owned().await
    }

    fn get_or_insert_lock(&self, shard: &str) -> Arc<Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.get(shard).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.insert(shard.to_owned(), Arc::downgrade(&lock));
            lock
        })
    }
}
