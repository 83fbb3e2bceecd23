//! The spool's implementation of [`DeadLetterStore`].

use std::time::Duration;

use albireo_core::{
    Event,
    dead_letter::{DeadLetter, DeadLetterPayload, DeadLetterStore, Filter},
};
use anyhow::Context;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use itertools::Itertools;
use rusqlite::{OptionalExtension, Result};

use crate::{
    Spool,
    chunk::Chunk,
    damage::build_damage_error,
    database::{QuotaKind, SpoolDatabase},
    queue::compute_due_time,
    retry::RetryState,
    row::{Checksums, DeadLetterRow, Integrity},
};

/// A page of a listing ends with the dead letter that takes it to this size.
const PAGE_BYTES: usize = 1 << 20;

impl SpoolDatabase {
    /// Inserts `dead_letter`, replacing any with the same id and sink. Returns `false` if the quota is exhausted.
    pub(crate) fn write_dead_letter(&self, dead_letter: &DeadLetter) -> Result<bool> {
        let row = DeadLetterRow::from_dead_letter(dead_letter);
        if !self.has_capacity(QuotaKind::DeadLetters, &row.sink, &row.tenant, row.body.len())? {
            self.report_overflow(QuotaKind::DeadLetters, &row.sink, &row.tenant, 1);
            return Ok(false);
        }
        self.insert_dead_letter(&row).map(|()| true)
    }

    /// Inserts `row` regardless of the quota, replacing any with the same id and sink.
    pub(crate) fn insert_dead_letter(&self, row: &DeadLetterRow) -> Result<()> {
        let DeadLetterRow { id, sink, tenant, body, .. } = row;
        let Checksums { header: header_checksum, body: body_checksum } = row.compute_checksums();
        self.delete_dead_letter(id, sink)?;
        self.execute(
            "INSERT INTO dead_letters (id, sink, tenant, body, header_checksum, body_checksum) VALUES (?, ?, ?, ?, ?, ?)",
            (id, sink, tenant, body, header_checksum, body_checksum),
        )?;
        self.update_usage(QuotaKind::DeadLetters, sink, tenant, 1, body.len() as i64)
    }

    /// Inserts the dead letter that replaces a damaged row. It ignores the quota, as the row cannot stay queued.
    pub(crate) fn insert_damage_dead_letter(&self, dead_letter: DeadLetter) -> Result<()> {
        self.insert_dead_letter(&DeadLetterRow::from_dead_letter(&dead_letter))?;
        self.damage_dead_letters.borrow_mut().push(dead_letter);
        Ok(())
    }

    /// Returns whether the dead letter existed.
    fn delete_dead_letter(&self, id: &str, sink: &str) -> Result<bool> {
        let mut select = self
            .connection
            .prepare_cached("SELECT tenant, length(body) FROM dead_letters WHERE id = ? AND sink = ?")?;
        let Some((tenant, bytes)) = select.query_row([id, sink], |row| <(String, i64)>::try_from(row)).optional()?
        else {
            return Ok(false);
        };
        self.execute("DELETE FROM dead_letters WHERE id = ? AND sink = ?", [id, sink])?;
        self.update_usage(QuotaKind::DeadLetters, sink, &tenant, -1, -bytes).map(|()| true)
    }

    /// Returns the serial number and row of matching dead letters with `after_serial < serial <= max_serial`.
    fn read_dead_letter_page(
        &self,
        filter: &Filter,
        after_serial: i64,
        max_serial: i64,
    ) -> Result<Vec<(i64, DeadLetterRow)>> {
        let ids = serde_json::to_string(&filter.ids).expect("strings serialise to JSON");
        let id_condition = if filter.ids.is_empty() { "?5 = ?5" } else { "id IN (SELECT value FROM json_each(?5))" };
        let mut select = self.connection.prepare_cached(&format!(
            "SELECT id, sink, tenant, body, header_checksum, body_checksum, serial FROM dead_letters
             WHERE serial > ?1 AND serial <= ?2
             AND sink = coalesce(?3, sink) AND tenant = coalesce(?4, tenant) AND {id_condition} ORDER BY serial"
        ))?;
        let mut page_bytes = 0;
        let rows = select.query_map((after_serial, max_serial, &filter.sink, &filter.tenant, ids), |row| {
            let (serial, row) = (row.get(6)?, DeadLetterRow::from_row(row)?);
            match row.integrity {
                Integrity::DamagedHeader => {
                    Err(build_damage_error(format!("the header of dead letter {serial} does not match its checksum")))
                }
                _ => Ok((serial, row)),
            }
        })?;
        let is_below_limit = |row: &Result<(i64, DeadLetterRow)>| {
            page_bytes += row.as_ref().map_or(0, |(_, row)| row.body.len());
            page_bytes < PAGE_BYTES
        };
        rows.take_while_inclusive(is_below_limit).collect()
    }
}

#[async_trait]
impl DeadLetterStore for Spool {
    fn list<'a>(&'a self, filter: &'a Filter) -> BoxStream<'a, anyhow::Result<DeadLetter>> {
        let pages =
            futures::stream::try_unfold((0, None), move |(after_serial, max_serial): (i64, Option<i64>)| async move {
                let filter = filter.clone();
                let read_page = move |database: &SpoolDatabase| {
                    let max_serial =
                        max_serial.or(database.query_i64("SELECT max(serial) FROM dead_letters", [])?).unwrap_or(0);
                    Ok((max_serial, database.read_dead_letter_page(&filter, after_serial, max_serial)?))
                };
                self.wait_for_salvage().await;
                let (max_serial, page) = match self.run_in_transaction(read_page.clone()).await {
                    // The file may have been replaced, and its serial numbers with it, so only the first page is retried.
                    Err(_) if max_serial.is_none() => {
                        self.run_in_transaction(|_| Ok(())).await?;
                        self.wait_for_salvage().await;
                        self.run_in_transaction(read_page).await?
                    }
                    result => result.context("cannot list the dead letters; run the command again")?,
                };
                let next_cursor = page.last().map(|(serial, _)| (*serial, Some(max_serial)));
                let dead_letters = page.into_iter().map(|(_, row)| match row.integrity {
                    Integrity::Intact => {
                        serde_json::from_slice(&row.body).context("a dead letter in the spool cannot be read")
                    }
                    _ => Ok(row.to_dead_letter()),
                });
                anyhow::Ok(next_cursor.map(|next_cursor| (futures::stream::iter(dead_letters), next_cursor)))
            });
        pages.try_flatten().boxed()
    }

    /// Runs in one transaction, and ignores the queue's quota because the bytes only move between tables.
    async fn requeue(&self, dead_letters: &[DeadLetter]) -> anyhow::Result<()> {
        let mut entries = Vec::new();
        for DeadLetter { id, sink, tenant, content, created_at, .. } in dead_letters {
            let (chunk, needs_separate_chunk) = match content {
                DeadLetterPayload::Event(event) => (Chunk::from_event(&Event::parse(event.get())?), false),
                // A payload that is still unparsable would invalidate the other events in a shared chunk.
                DeadLetterPayload::Unreadable(text) => {
                    (Chunk::from_single_event(text.as_str().into(), *created_at), true)
                }
                DeadLetterPayload::Request(_) => {
                    anyhow::bail!("dead letter {id} is a rejected request and cannot be requeued")
                }
            };
            entries
                .push(((sink.clone(), tenant.clone(), needs_separate_chunk.then(|| id.clone())), (id.clone(), chunk)));
        }
        let requeue = |database: &SpoolDatabase| {
            for ((sink, tenant, _), events) in entries.into_iter().into_group_map() {
                let mut chunks = Vec::new();
                for (id, event) in events {
                    if database.delete_dead_letter(&id, &sink)? {
                        event.append_to(&mut chunks);
                    }
                }
                database.enqueue(&sink, &tenant, &chunks, compute_due_time(Duration::ZERO), RetryState::default())?;
            }
            Ok(())
        };
        self.run_in_transaction(requeue).await
    }

    async fn remove(&self, dead_letters: &[DeadLetter]) -> anyhow::Result<()> {
        let keys =
            dead_letters.iter().map(|dead_letter| (dead_letter.id.clone(), dead_letter.sink.clone())).collect_vec();
        self.run_in_transaction(move |database| {
            keys.iter().try_for_each(|(id, sink)| database.delete_dead_letter(id, sink).map(drop))
        })
        .await
    }
}
