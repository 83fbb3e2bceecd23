//! The internal table `generations`, which ties ledger entries and latest-value versions to one lifetime of a table.
//!
//! Both are valid only under the generation with which they were written. Two rules keep concurrent writers consistent:
//!
//! 1. A generation is replaced only if its table is missing or empty, which is checked under the row's exclusive lock.
//! 2. A write transaction verifies its tables' generations under a shared lock before it commits.

use std::collections::HashMap;

use albireo_core::{Destination, naming::hash_parts};
use anyhow::anyhow;
use itertools::Itertools;

use crate::{ErrorKind, Result, Session, SqlStore, batch::PreparedBatch, table::Generation};

const MAX_KEYS_PER_QUERY: usize = 500;

pub(crate) struct Generations<'s> {
    store: &'s SqlStore,
    table: String,
}

impl<'s> Generations<'s> {
    pub fn new(store: &'s SqlStore) -> Self {
        Self { store, table: store.dialect().quote_internal_table("generations") }
    }

    /// Returns the row id for `destination`. All destinations that resolve to one table have the same id.
    pub async fn compute_key(&self, session: &mut dyn Session, destination: &Destination) -> Result<String> {
        let mut names = [destination.namespace.clone(), destination.name.clone()];
        if self.store.has_case_insensitive_names(session).await? {
            names.iter_mut().for_each(|name| name.make_ascii_lowercase());
        }
        Ok(hex::encode(&hash_parts(&[&names[0], &names[1]])[..16]))
    }

    /// Returns the generation of the existing table at `destination`, after inserting generation 0 if it has none.
    pub async fn fetch_or_insert(&self, session: &mut dyn Session, destination: &Destination) -> Result<Generation> {
        let key = self.compute_key(session, destination).await?;
        let mut number = self.fetch_numbers(session, &[&key]).await?.remove(&key);
        if number.is_none() {
            self.upsert_number(session, &key, 0, "id").await?;
            number = self.fetch_numbers(session, &[&key]).await?.remove(&key);
        }
        Ok(Generation { key, number: number.unwrap_or_default() })
    }

    /// Assigns a new generation to `key`, and locks its row. The caller must then check rule 1, or roll back.
    pub async fn replace(&self, session: &mut dyn Session, key: &str) -> Result<()> {
        // Unlike a counter, a random number is not reused after the internal tables are restored from a backup.
        self.upsert_number(session, key, rand::random_range(1..i64::MAX), "generation").await
    }

    /// Fails with [`ErrorKind::NotFound`] if a table of `batches` has a new generation since it was described.
    pub async fn verify(&self, session: &mut dyn Session, batches: &[PreparedBatch<'_>]) -> Result<()> {
        let tables = batches.iter().flat_map(|batch| batch.iter_tables().map(|table| (batch.destination, table)));
        for tables in tables.collect_vec().chunks(MAX_KEYS_PER_QUERY) {
            let keys = tables.iter().map(|(_, table)| &*table.generation.key).collect_vec();
            let numbers = self.fetch_numbers(session, &keys).await?;
            for (destination, table) in tables {
                if numbers.get(&table.generation.key) != Some(&table.generation.number) {
                    let cause = anyhow!("another writer has recreated table {}", table.quoted_name);
                    return Err(ErrorKind::NotFound.with_cause(cause).with_destination(destination));
                }
            }
        }
        Ok(())
    }

    /// Acquires a shared lock on the row of each of `keys`, which are hexadecimal.
    async fn fetch_numbers(&self, session: &mut dyn Session, keys: &[&str]) -> Result<HashMap<String, i64>> {
        let dialect = self.store.dialect();
        let query = format!(
            "SELECT id, {} FROM {} WHERE id IN ('{}'){}",
            dialect.cast_to_text("generation"),
            self.table,
            keys.join("','"),
            dialect.get_shared_lock_clause()
        );
        let rows = session.fetch_all(query).await?.into_iter();
        Ok(rows.filter_map(|[key, number]| Some((key, number.parse().ok()?))).collect())
    }

    /// In a row that exists, only `updated_column` is set.
    async fn upsert_number(
        &self,
        session: &mut dyn Session,
        key: &str,
        number: i64,
        updated_column: &str,
    ) -> Result<()> {
        let upsert_clause = self.store.dialect().build_upsert_clause("id", updated_column);
        session.execute(format!("INSERT INTO {} VALUES ('{key}', {number}){upsert_clause}", self.table)).await.map(drop)
    }
}
