//! Appends complete records to a file that may have concurrent writers, or end in a partial record after an interrupted
//! upload.

use std::{convert::Infallible, num::NonZeroU8, ops::Range, sync::Arc, time::Duration};

use albireo_core::RetryAction;
use anyhow::anyhow;
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use quick_cache::sync::Cache;
use reqwest::Method;
use tokio::sync::Mutex;

use crate::{
    directories::TenantDirectories,
    format::RecordEncoder,
    webhdfs::{Error, WebHdfsClient},
};

/// The number of bytes read from the end of a file to detect a partial record.
const TAIL_BYTES: u64 = 64 << 10;
/// The exceptions that a concurrent writer causes by holding the file's lease, or by creating or deleting the file.
const CONFLICT_EXCEPTIONS: [&str; 3] =
    ["AlreadyBeingCreatedException", "FileAlreadyExistsException", "FileNotFoundException"];

/// Serialises this process's appends to one file. The value is the last length, in bytes, at which the file was
/// verified to end in a complete record.
type FileLock = Arc<Mutex<u64>>;

pub struct FileAppender {
    client: Arc<WebHdfsClient>,
    directories: Arc<TenantDirectories>,
    encoder: Arc<RecordEncoder>,
    replication: Option<String>,
    file_locks: Cache<String, FileLock>,
}

impl FileAppender {
    pub fn new(
        client: Arc<WebHdfsClient>,
        directories: Arc<TenantDirectories>,
        encoder: Arc<RecordEncoder>,
        replication: Option<NonZeroU8>,
    ) -> Self {
        let replication = replication.map(|factor| factor.to_string());
        Self { client, directories, encoder, replication, file_locks: Cache::new(10_000) }
    }

    pub async fn append(&self, namespace: &str, path: &str, lines: Bytes) -> Result<(), Error> {
        let Ok(file_lock) = self.file_locks.get_or_insert_with(path, || Ok::<_, Infallible>(FileLock::default()));
        let mut verified_length = file_lock.lock().await;
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(25)).with_max_times(6).with_jitter();
        for force_terminator in [false, true] {
            let attempt = || self.try_append(namespace, path, &lines, *verified_length, force_terminator);
            if let Some(end) = attempt
                .retry(backoff)
                .when(|error| CONFLICT_EXCEPTIONS.iter().any(|exception| error.is_exception(exception)))
                .await?
            {
                *verified_length = end;
                return Ok(());
            }
        }
        Err(Error::new(
            RetryAction::RetryDestination,
            anyhow!("{path} does not contain the records that were just appended"),
        ))
    }

    /// Returns the offset at which `lines` end, or `None` if the file does not contain them as complete records.
    /// `force_terminator` terminates a partial record without checking for one.
    async fn try_append(
        &self,
        namespace: &str,
        path: &str,
        lines: &Bytes,
        verified_length: u64,
        force_terminator: bool,
    ) -> Result<Option<u64>, Error> {
        let length_before = match self.client.get_status(path).await? {
            Some(status) if status.is_directory() => {
                return Err(Error::new(
                    RetryAction::RetryDestination,
                    anyhow!("{path} is a directory; move or delete it"),
                ));
            }
            Some(status) => status.length,
            None => return self.create_file(namespace, path, lines).await.map(|()| Some(lines.len() as u64)),
        };
        let tail_offset = length_before.saturating_sub(TAIL_BYTES);
        let needs_terminator = force_terminator
            || (length_before != 0
                && length_before != verified_length
                && self.encoder.ends_in_partial_record(&self.read_tail(path, tail_offset..length_before).await?));
        let payload: Bytes = if needs_terminator {
            [self.encoder.get_partial_record_terminator(), lines].concat().into()
        } else {
            lines.clone()
        };
        self.client.transfer_data(Method::POST, path, "APPEND", &[], payload.clone()).await?;

        // An append cannot be conditional on the file's length, so a partial upload may have directly preceded it.
        let length_after = self.client.get_status(path).await?.map_or(0, |status| status.length);
        if length_after <= length_before + payload.len() as u64 {
            return Ok((length_after == length_before + payload.len() as u64).then_some(length_after));
        }
        let tail = self.client.read_range(path, tail_offset..length_after).await?;
        let start = memchr::memmem::rfind(&tail, &payload)
            .filter(|start| needs_terminator || !self.encoder.ends_in_partial_record(&tail[..*start]));
        Ok(start.map(|start| tail_offset + (start + payload.len()) as u64))
    }

    /// Reads `range`. A file that was open when its DataNode crashed is unreadable until its lease is recovered, which
    /// an empty append triggers.
    async fn read_tail(&self, path: &str, range: Range<u64>) -> Result<Bytes, Error> {
        match self.client.read_range(path, range.clone()).await {
            Err(error) if error.is_exception("CannotObtainBlockLengthException") => {
                self.client.transfer_data(Method::POST, path, "APPEND", &[], Bytes::new()).await?;
                self.client.read_range(path, range).await
            }
            result => result,
        }
    }

    /// The unmasked permissions apply only under the default ACL of `grant --write`, and keep that ACL effective.
    async fn create_file(&self, namespace: &str, path: &str, lines: &Bytes) -> Result<(), Error> {
        self.directories.create_if_missing(&self.client, namespace).await?;
        let directory = path.rsplit_once('/').map_or(path, |(directory, _)| directory);
        self.client.put_operation(directory, "MKDIRS", &[("permission", "755"), ("unmaskedpermission", "777")]).await?;
        let mut parameters = vec![("overwrite", "false"), ("permission", "644"), ("unmaskedpermission", "666")];
        parameters.extend(self.replication.as_deref().map(|factor| ("replication", factor)));
        self.client.transfer_data(Method::PUT, path, "CREATE", &parameters, lines.clone()).await.map(drop)
    }
}
