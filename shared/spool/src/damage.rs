//! Classifies SQLite errors as damage, and describes damage to the host.

use rusqlite::{Error, ErrorCode, ffi};

/// The damage that the spool has detected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DamageReport {
    /// The directories of quarantined spool files, relative to the data directory. They remain until deleted manually.
    pub quarantined: Vec<String>,
    /// The number of rows that this process replaced with a dead letter.
    pub damaged_row_count: u64,
    /// The number of spool files that this process quarantined.
    pub damaged_file_count: u64,
    /// How often the spool file was deleted or replaced while this process had it open.
    pub replaced_file_count: u64,
}

/// Builds an error for an inconsistency that SQLite does not detect itself.
pub(crate) fn build_damage_error(message: String) -> Error {
    Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(message))
}

/// Whether `error` means that the file is malformed, or holds a value that the spool never writes.
pub(crate) fn is_damage(error: &Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
        || matches!(
            error,
            Error::FromSqlConversionFailure(..)
                | Error::IntegralValueOutOfRange(..)
                | Error::InvalidColumnType(..)
                | Error::Utf8Error(..)
        )
}
