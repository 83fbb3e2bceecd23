//! Verifies, without writing, that HDFS accepts the sink's writes.

use reqwest::Method;
use uuid::Uuid;

use crate::webhdfs::{Error, FileStatus, WebHdfsClient};

/// Checks that the user can create tenant directories in `root`, or write to an existing one other than its home.
pub async fn check_any_tenant_directory(client: &WebHdfsClient, root: &str) -> Result<(), Error> {
    let denial = match check_writable(client, root).await {
        Err(error) if error.is_exception("AccessControlException") => error,
        result => return result,
    };
    let entries = client.get_json::<Vec<FileStatus>>(root, "LISTSTATUS", &[], "/FileStatuses/FileStatus").await;
    for entry in entries.unwrap_or_default() {
        if entry.is_directory()
            && entry.path_suffix != client.user()
            && delete_missing_file(client, &format!("{root}/{}", entry.path_suffix)).await.is_ok()
        {
            return Ok(());
        }
    }
    Err(denial)
}

/// Checks that the user can write to `directory`, or to its nearest existing ancestor.
pub async fn check_writable(client: &WebHdfsClient, mut directory: &str) -> Result<(), Error> {
    while !directory.is_empty() && client.get_status(directory).await?.is_none() {
        directory = directory.rsplit_once('/').map_or("", |(parent, _)| parent);
    }
    delete_missing_file(client, directory).await
}

/// The NameNode checks safe mode and the write permission on `directory` before it looks for the file.
async fn delete_missing_file(client: &WebHdfsClient, directory: &str) -> Result<(), Error> {
    let path = format!("{directory}/.albireo-{}", Uuid::now_v7());
    client.call_operation(Method::DELETE, &path, "DELETE", &[]).await.map(drop)
}
