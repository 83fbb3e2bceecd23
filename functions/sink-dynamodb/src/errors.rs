//! Maps DynamoDB's errors to retry actions.

use std::{error::Error, fmt};

use albireo_core::{RetryAction, SinkError};
use anyhow::anyhow;
use aws_sdk_dynamodb::error::ProvideErrorMetadata;

/// Marks an error that may mean that the cached table was dropped, or recreated with another key schema.
#[derive(Debug)]
pub struct StaleTableError;

impl fmt::Display for StaleTableError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("DynamoDB rejected the write")
    }
}

pub fn classify_write_error(error: impl ProvideErrorMetadata + Error + Send + Sync + 'static) -> SinkError {
    match error.code() {
        Some("ResourceNotFoundException") => {
            RetryAction::RetryDestination.with_cause(summarise_error(error).context(StaleTableError))
        }
        // The table's KMS key is disabled.
        Some("ValidationException") if error.message().is_some_and(|text| text.starts_with("KMS ")) => {
            classify_table_error(error)
        }
        Some("ValidationException") => RetryAction::Reject.with_cause(summarise_error(error).context(StaleTableError)),
        Some("ItemCollectionSizeLimitExceededException") => RetryAction::Reject
            .with_cause(summarise_error(error).context("a local secondary index limits an entity's items to 10 GB")),
        Some("SerializationException" | "RequestEntityTooLarge") => {
            RetryAction::RetryLimited.with_cause(summarise_error(error))
        }
        _ => classify_table_error(error),
    }
}

/// Classifies an error that no event caused, and so never rejects an event.
pub fn classify_table_error(error: impl ProvideErrorMetadata + Error + Send + Sync + 'static) -> SinkError {
    let retry_action = match error.code() {
        Some(
            "AccessDeniedException"
            | "LimitExceededException"
            | "ProvisionedThroughputExceededException"
            | "ReplicatedWriteConflictException"
            | "ResourceInUseException"
            | "ResourceNotFoundException"
            | "ThrottlingException"
            | "ValidationException",
        ) => RetryAction::RetryDestination,
        // No response, a server error, invalid credentials or the account's request limit.
        _ => RetryAction::RetrySink,
    };
    retry_action.with_cause(summarise_error(error))
}

fn summarise_error(error: impl ProvideErrorMetadata + Error + Send + Sync + 'static) -> anyhow::Error {
    match error.code() {
        // The later lines of a signature error repeat the request, including the session token.
        Some(code) => anyhow!("{code}: {}", error.message().and_then(|text| text.lines().next()).unwrap_or_default()),
        None => error.into(),
    }
}
