//! Migrates the schema when the spool is opened, and then backfills checksums incrementally.

use anyhow::{Context, ensure};
use rusqlite::{Connection, Result};

use crate::{
    database::{SCAN_STEP_BYTES, SCAN_STEP_ROWS, SpoolDatabase},
    row::{Checksums, ChunkRow, DeadLetterRow},
};

/// The script at index `n` migrates format version `n` to `n + 1`.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema-1.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];

/// Migrates to the current format. This is refused if `is_other_server_running`, as that server's writes would fail.
pub(crate) fn migrate_schema(
    connection: &Connection,
    is_other_server_running: impl Fn() -> bool,
) -> anyhow::Result<()> {
    connection.execute_batch("BEGIN IMMEDIATE")?;
    let format_version: u32 = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    let pending_migrations = MIGRATIONS
        .get(format_version as usize..)
        .with_context(|| format!("its format version {format_version} needs a later Albireo"))?;
    ensure!(
        format_version == 0 || pending_migrations.is_empty() || !is_other_server_running(),
        "a running server uses its format version {format_version}; restart that server with this release first"
    );
    pending_migrations.iter().try_for_each(|migration| connection.execute_batch(migration))?;
    Ok(connection.execute_batch("COMMIT")?)
}

impl SpoolDatabase {
    /// Adds checksums to the next rows of an earlier format version. Returns whether any remain.
    pub(crate) fn backfill_checksums(&self) -> Result<bool> {
        let backfill_chunk = |id| {
            let ChunkRow { sink, tenant, chunk, .. } = self.load_row(ChunkRow::SELECT, id, ChunkRow::from_row)?;
            let Checksums { header, body } = Checksums::from_chunk(&sink, &tenant, &chunk);
            // Version 2 kept the attempts above the exponent's 3 bits.
            let update = "UPDATE chunks SET header_checksum = ?, body_checksum = ?, attempts = backoff_exponent >> 3,
                          backoff_exponent = backoff_exponent & 7 WHERE id = ? AND header_checksum IS NULL";
            self.execute(update, (header, body, id)).map(|_| chunk.body.len())
        };
        let backfill_dead_letter = |serial| {
            let row = self.load_row(DeadLetterRow::SELECT, serial, DeadLetterRow::from_row)?;
            let Checksums { header, body } = row.compute_checksums();
            let update = "UPDATE dead_letters SET header_checksum = ?, body_checksum = ?
                          WHERE serial = ? AND header_checksum IS NULL";
            self.execute(update, (header, body, serial)).map(|_| row.body.len())
        };
        Ok(self.backfill_table("chunks", backfill_chunk)?
            | self.backfill_table("dead_letters", backfill_dead_letter)?)
    }

    /// Runs one step on `table`. `backfill_row` takes a row id and returns the row's size in bytes.
    fn backfill_table(&self, table: &str, backfill_row: impl Fn(i64) -> Result<usize>) -> Result<bool> {
        let cursor_name = format!("backfill/{table}");
        let Some(mut next_id) = self.find_cursor(&cursor_name)? else { return Ok(false) };
        let (select, mut step_bytes) = (format!("SELECT min(rowid) FROM {table} WHERE rowid >= ?"), 0);
        for _ in 0..SCAN_STEP_ROWS {
            let Some(id) = self.query_i64(&select, [next_id])? else {
                return self.execute("DELETE FROM cursors WHERE name = ?", [cursor_name]).map(|_| false);
            };
            (next_id, step_bytes) = (id.saturating_add(1), step_bytes + backfill_row(id)?);
            if step_bytes >= SCAN_STEP_BYTES {
                break;
            }
        }
        self.save_cursor(&cursor_name, next_id).map(|()| true)
    }
}
