//! Verifies that writes would succeed, without changing any tenant's data.

use std::path::Path;

use anyhow::{Context, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::session::open_connection;

/// Commits a transaction to a temporary database in `directory`, or in its nearest ancestor if it does not exist yet.
pub fn check_directory(directory: &Path) -> anyhow::Result<()> {
    let existing_ancestor =
        directory.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(Path::new("."));
    let write_database = || {
        let probe_directory = tempfile::tempdir_in(existing_ancestor)?;
        open_connection(&probe_directory.path().join("probe"))?.execute_batch("CREATE TABLE probe (value)")?;
        anyhow::Ok(())
    };
    write_database().with_context(|| format!("cannot write in {}", existing_ancestor.display()))
}

/// Verifies that the existing file at `path` is a database with a valid schema, and permits a write transaction.
pub fn check_database_file(path: &Path) -> anyhow::Result<()> {
    let begin_transaction = || {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        ensure!(!connection.is_readonly("main")?, "the file is read-only");
        connection.busy_timeout(std::time::Duration::ZERO)?;
        match connection.execute_batch("SELECT 1 FROM sqlite_schema LIMIT 0; BEGIN IMMEDIATE; ROLLBACK") {
            // A running server holds the write lock most of the time under load.
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => Ok(()),
            result => Ok(result?),
        }
    };
    begin_transaction().with_context(|| format!("cannot write to {}", path.display()))
}
