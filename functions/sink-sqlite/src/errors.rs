//! Classifies SQLite's errors.

use albireo_sql::{Error, ErrorKind};
use rusqlite::ErrorCode;

/// All schema errors have the same code in SQLite, so they are classified by their message.
pub fn classify_error(error: rusqlite::Error) -> Error {
    let message = error.to_string();
    let contains_any = |patterns: &[&str]| patterns.iter().any(|pattern| message.contains(pattern));
    let kind = match error.sqlite_error_code() {
        Some(ErrorCode::ConstraintViolation) if contains_any(&["UNIQUE"]) => ErrorKind::DuplicateKey,
        Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => ErrorKind::InvalidData,
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::OutOfMemory) => ErrorKind::Unavailable,
        Some(ErrorCode::Unknown) | None => match () {
            () if contains_any(&["no such table", "no such column", "has no column"]) => ErrorKind::NotFound,
            () if contains_any(&["already exists", "duplicate column"]) => ErrorKind::Conflict,
            () if contains_any(&["too many columns"]) => ErrorKind::InvalidData,
            () => ErrorKind::Unknown,
        },
        // The file is locked, read-only, inaccessible or corrupt.
        Some(_) => ErrorKind::Blocked,
    };
    kind.with_cause(anyhow::anyhow!(message))
}
