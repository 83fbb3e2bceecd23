//! Bulk writes as raw commands: the driver has no bulk update before MongoDB 8, and copies each inserted document.

use albireo_core::{RetryAction, SinkError};
use anyhow::anyhow;
use jiff::Timestamp;
use mongodb::{
    Namespace,
    bson::{RawArrayBuf, RawBson, RawDocumentBuf, cstr, deserialize_from_slice, rawdoc, serialize_to_raw_document_buf},
    options::Acknowledgment,
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::{ClassifyError, MongoClient, WriteError};

/// The server's 16 MiB limit, minus 1 KiB for the enclosing statement.
pub const MAX_DOCUMENT_BYTES: usize = (16 << 20) - 1024;
const MAX_COMMAND_BYTES: usize = 4 << 20;
/// Low enough that the response can contain one error per statement.
const MAX_COMMAND_STATEMENTS: usize = 20_000;

#[derive(Clone, Copy, Debug)]
pub enum WriteCommand {
    Insert,
    Update,
    Delete,
}

/// The result of an unordered bulk write, whose statements succeed or fail independently.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BulkWriteResult {
    /// The number of documents inserted or matched.
    #[serde(rename = "n")]
    pub count: usize,
    #[serde(default, rename = "writeErrors")]
    pub errors: Vec<WriteError>,
    write_concern_error: Option<WriteError>,
}

impl BulkWriteResult {
    /// Returns the indexes of the statements that failed with a duplicate `_id`. Fails on any other write error.
    pub fn into_duplicate_indexes(self) -> Result<Vec<usize>, SinkError> {
        self.errors
            .iter()
            .map(|error| if error.is_duplicate_id() { Ok(error.index) } else { Err(error.to_sink_error()) })
            .collect()
    }
}

/// A replacement document that is stored only if the current one still has `expected_version`.
pub struct VersionedUpdate {
    pub id: RawBson,
    /// 0 if the document did not exist.
    pub expected_version: i64,
    /// Must contain a `version` from [`compute_next_version`].
    pub state: RawDocumentBuf,
}

/// Returns a version above `expected_version`. Versions are Unix times in microseconds, so they keep increasing after a
/// tenant's database is restored without the internal database.
pub fn compute_next_version(expected_version: i64) -> i64 {
    Timestamp::now().as_microsecond().max(expected_version + 1)
}

impl MongoClient {
    /// Executes `statements` in as few commands as the size limits allow, and waits until the writes are durable.
    pub async fn bulk_write(
        &self,
        namespace: &Namespace,
        write_command: WriteCommand,
        statements: &[RawDocumentBuf],
    ) -> Result<BulkWriteResult, SinkError> {
        let (command_name, statements_key) = match write_command {
            WriteCommand::Insert => (cstr!("insert"), cstr!("documents")),
            WriteCommand::Update => (cstr!("update"), cstr!("updates")),
            WriteCommand::Delete => (cstr!("delete"), cstr!("deletes")),
        };
        let database = self.get_database(&namespace.db).await?;
        let write_concern = serialize_to_raw_document_buf(&database.write_concern()).map_err(Into::into).classify()?;
        let (mut total, mut sent_count) = (BulkWriteResult::default(), 0);
        while sent_count < statements.len() {
            let chunk = take_command_chunk(&statements[sent_count..]);
            let mut command = RawDocumentBuf::new();
            command.append(command_name, namespace.coll.as_str());
            command.append(cstr!("ordered"), false);
            command.append(cstr!("writeConcern"), &write_concern);
            command.append(statements_key, chunk.iter().collect::<RawArrayBuf>());
            let reply = database.run_raw_command(command).as_raw().await.classify()?;
            let result: BulkWriteResult = deserialize_from_slice(reply.as_bytes()).map_err(Into::into).classify()?;
            if let Some(error) = result.write_concern_error {
                return Err(RetryAction::RetrySink
                    .with_cause(anyhow!("the write to {namespace} is not durable: {}", error.errmsg)));
            }
            total.count += result.count;
            for mut error in result.errors {
                error.index += sent_count;
                total.errors.push(error);
            }
            sent_count += chunk.len();
        }
        Ok(total)
    }

    /// Fails unless all `documents` are durable. Before 7.1, `mongos` does not report a write concern error if it
    /// inserted no document.
    pub async fn check_durable(&self, namespace: &Namespace, documents: &[RawDocumentBuf]) -> Result<(), SinkError> {
        let ids: Vec<RawBson> =
            documents.iter().filter_map(|document| Some(document.get("_id").ok()??.into())).collect();
        let found: Vec<IgnoredAny> =
            self.find_by_values(namespace, (cstr!("_id"), &ids), rawdoc! {}, rawdoc! { "_id": 1 }).await?;
        if found.len() < ids.len() {
            return Err(RetryAction::RetryDestination.with_cause(anyhow!(
                "the documents that an earlier delivery wrote to {namespace} are not durable yet"
            )));
        }
        Ok(())
    }

    /// Applies `versioned_updates` and returns the indexes of those that failed with a version conflict.
    pub async fn compare_and_swap(
        &self,
        namespace: &Namespace,
        versioned_updates: Vec<VersionedUpdate>,
    ) -> Result<Vec<usize>, SinkError> {
        // If the version differs, the upsert attempts an insert, so a duplicate `_id` indicates a conflict.
        let build_statement = |VersionedUpdate { id, expected_version, state }| {
            rawdoc! {
                "q": { "_id": id, "version": expected_version }, "u": state, "upsert": true,
            }
        };
        let statements: Vec<_> = versioned_updates.into_iter().map(build_statement).collect();
        self.bulk_write(namespace, WriteCommand::Update, &statements).await?.into_duplicate_indexes()
    }

    /// Returns the documents that match `filter` and whose `field` is in `values`. An empty `projection` selects all
    /// fields. Under majority write concern it uses majority read concern, so no election can roll back the result.
    pub async fn find_by_values<T: DeserializeOwned>(
        &self,
        namespace: &Namespace,
        (field, values): (&'static mongodb::bson::raw::CStr, &[RawBson]),
        filter: RawDocumentBuf,
        projection: RawDocumentBuf,
    ) -> Result<Vec<T>, SinkError> {
        let database = self.get_database(&namespace.db).await?;
        let is_majority =
            database.write_concern().is_some_and(|write_concern| write_concern.w == Some(Acknowledgment::Majority));
        let mut found = Vec::new();
        for values in values.chunks(2000) {
            let mut filter = filter.clone();
            filter.append(field, rawdoc! { "$in": values.iter().collect::<RawArrayBuf>() });
            let find = rawdoc! {
                "find": namespace.coll.as_str(), "filter": filter, "projection": projection.clone(), "batchSize": 2001,
                "readConcern": { "level": if is_majority { "majority" } else { "local" } },
            };
            let mut cursor = database.run_raw_cursor_command(find).await.classify()?;
            while cursor.advance().await.classify()? {
                found.push(deserialize_from_slice(cursor.current().as_bytes()).map_err(Into::into).classify()?);
            }
        }
        Ok(found)
    }
}

/// Returns the longest prefix of `statements` that fits in one command, with at least one statement.
fn take_command_chunk(statements: &[RawDocumentBuf]) -> &[RawDocumentBuf] {
    let mut byte_count = 0;
    let within_limit = statements.iter().take(MAX_COMMAND_STATEMENTS).take_while(|build_statement| {
        byte_count += build_statement.as_bytes().len();
        byte_count <= MAX_COMMAND_BYTES
    });
    &statements[..within_limit.count().max(1)]
}
