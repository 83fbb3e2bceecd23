//! Maps MongoDB errors to retry actions. The codes come from the server's `error_codes.yml`.

use albireo_core::{RetryAction, SinkError};
use anyhow::anyhow;
use mongodb::{
    bson::Document,
    error::{Error, ErrorKind, WriteFailure},
};
use serde::Deserialize;

pub(crate) const NAMESPACE_NOT_FOUND: i32 = 26;
pub(crate) const NAMESPACE_EXISTS: i32 = 48;
const UNAUTHORIZED: i32 = 13;
const DUPLICATE_KEY: i32 = 11000;

pub trait ClassifyError<T> {
    fn classify(self) -> Result<T, SinkError>;

    /// Like [`ClassifyError::classify`], but returns `None` for a command error with `code`.
    fn ignore_code(self, code: i32) -> Result<Option<T>, SinkError>;
}

impl<T> ClassifyError<T> for Result<T, Error> {
    fn classify(self) -> Result<T, SinkError> {
        self.map_err(|error| match &*error.kind {
            ErrorKind::Command(server_error) => classify_code(server_error.code, &server_error.message),
            ErrorKind::Write(WriteFailure::WriteError(server_error)) => {
                classify_code(server_error.code, &server_error.message)
            }
            kind @ (ErrorKind::InvalidArgument { .. } | ErrorKind::Bson(_) | ErrorKind::BsonDeserialization(_)) => {
                RetryAction::RetryLimited.with_cause(anyhow!("{kind}"))
            }
            _ => to_connection_error(error),
        })
    }

    fn ignore_code(self, code: i32) -> Result<Option<T>, SinkError> {
        match self {
            Err(error) if matches!(&*error.kind, ErrorKind::Command(server_error) if server_error.code == code) => {
                Ok(None)
            }
            other => other.classify().map(Some),
        }
    }
}

pub(crate) fn to_connection_error(error: Error) -> SinkError {
    RetryAction::RetrySink.with_cause(anyhow!("{}", error.kind))
}

/// The server's error for one statement of a bulk write.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WriteError {
    #[serde(default)]
    pub index: usize,
    pub code: i32,
    /// Empty if the response contains too many errors.
    #[serde(default)]
    pub errmsg: String,
    key_pattern: Option<Document>,
}

impl WriteError {
    /// Whether the error is a duplicate `_id`. A duplicate key in any other unique index is a data error.
    pub fn is_duplicate_id(&self) -> bool {
        let is_id_index = |keys: &Document| keys.keys().eq(["_id"]);
        self.code == DUPLICATE_KEY
            && self.key_pattern.as_ref().map_or_else(|| self.errmsg.contains(" _id_"), is_id_index)
    }

    pub fn to_sink_error(&self) -> SinkError {
        classify_code(self.code, &self.errmsg)
    }
}

fn classify_code(code: i32, message: &str) -> SinkError {
    use RetryAction::*;
    let (retry_action, hint) = match code {
        UNAUTHORIZED if message.starts_with("not authorized on albireo ") => {
            (RetrySink, "the sink's user needs readWrite on the database albireo: ")
        }
        UNAUTHORIZED if message.contains("requires authentication") => {
            (RetrySink, "give a user and password in the URL: ")
        }
        UNAUTHORIZED => (RetryDestination, "the sink's user needs readWrite on the tenant's database: "),
        // Atlas uses code 8000 for all Atlas-specific errors. These messages concern only one tenant's database.
        8000 if message.contains("is too long") || message.contains("cannot create a new") => (RetryDestination, ""),
        8000 if message.contains("not allowed to do action") && !message.contains("[albireo.") => {
            (RetryDestination, "")
        }
        // A standalone server, or one without a journal, reports an unsupported write concern as `BadValue`.
        2 if message.contains("when a host") => {
            (RetrySink, "set journal and w in the URL to values that the server supports: ")
        }
        // Authentication failed or expired.
        11 | 18 | 391
        // Network error, shutdown or election.
        | 6 | 7 | 89 | 91 | 133 | 134 | 189 | 202 | 262 | 9001 | 10058 | 10107 | 11600 | 11602 | 13435 | 13436
        // The write concern was not satisfied.
        | 64 | 79 | 100
        // Read-only, out of memory, overloaded, writes blocked, over an Atlas quota, out of disk.
        | 20 | 146 | 261 | 264 | 365 | 371 | 402 | 407 | 433 | 449 | 450 | 462 | 8000 | 14031
        | 91331 | 10045600 => (RetrySink, ""),
        // Locked, interrupted, or being dropped or indexed.
        24 | 46 | 50 | 112 | 117 | 11601 | NAMESPACE_NOT_FOUND | 175 | 215 | 276 | 12586 | 12587
        // Lost cursor, stale routing information or resharding.
        | 43 | 82 | 150 | 237 | 249 | 319 | 453 | 13388
        // A database whose name differs only in case was created concurrently.
        | 13297 => (RetryDestination, ""),
        166 => (RetryDestination, "rename the view that has the collection's name: "),
        121 => (Reject, "change the collection's validator: "),
        DUPLICATE_KEY | 171 | 16755 | 17280 => (Reject, "change or drop the collection's index: "),
        // Invalid value or field name, or a document that exceeds the depth or size limit.
        2 | 14 | 15 | 22 | 52 | 55 | 56 | 57 | 10334 | 17419 | 17420 => (Reject, ""),
        _ => (RetryLimited, ""),
    };
    retry_action.with_cause(anyhow!("{hint}{message} (MongoDB error {code})"))
}

#[cfg(test)]
mod tests {
    use super::{RetryAction::*, classify_code};

    #[test]
    fn ambiguous_codes_are_classified_by_message() {
        let cases = [
            (2, "cannot use 'j' option when a host does not have journaling enabled", RetrySink),
            (2, "cannot use 'w' > 1 when a host is not replicated", RetrySink),
            (2, "Invalid point in geo near query", Reject),
            (8000, "cannot create a new collection -- already using 500 collections of 500", RetryDestination),
            (8000, "user is not allowed to do action [insert] on [acme./plant]", RetryDestination),
            (8000, "user is not allowed to do action [insert] on [albireo.collections]", RetrySink),
            (8000, "you are over your space quota", RetrySink),
        ];
        for (code, message, retry_action) in cases {
            assert_eq!(classify_code(code, message).retry_action, retry_action, "{message}");
        }
    }
}
