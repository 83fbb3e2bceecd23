//! Verifies, without changing any document, that the deployment accepts the sink's writes.

use albireo_core::{RetryAction, SinkError};
use anyhow::anyhow;
use mongodb::{
    Namespace,
    bson::{Bson, Document, doc, rawdoc},
};

use crate::{ClassifyError, MongoClient, WriteCommand, connection::INTERNAL_DATABASE};

const MIN_MAJOR_VERSION: u32 = 5;

impl MongoClient {
    /// Checks the server's version, the user's privileges and the write concern, and returns the version.
    pub async fn check_health(&self) -> Result<String, SinkError> {
        let database = self.get_database(INTERNAL_DATABASE).await?;
        let build_info = database.run_command(doc! { "buildInfo": 1 }).await.classify()?;
        let version = build_info.get_str("version").unwrap_or("of unknown version");
        let major_version = version.split('.').next().and_then(|number| number.parse::<u32>().ok());
        if major_version.is_some_and(|major| major < MIN_MAJOR_VERSION) {
            let cause = anyhow!("the sink needs MongoDB {MIN_MAJOR_VERSION}.0 or later, not {version}");
            return Err(RetryAction::RetrySink.with_cause(cause));
        }
        self.check_writable(INTERNAL_DATABASE).await?;
        if let Some(tenant) = &self.tenant {
            let input = self.layout.build_tenant_input(tenant);
            let namespace = self.layout.resolve_destination(&input).namespace;
            self.check_writable(&self.look_up_database(&namespace, &input.tenant.name).await?).await?;
        } else {
            let status =
                database.run_command(doc! { "connectionStatus": 1, "showPrivileges": true }).await.classify()?;
            if lacks_tenant_privilege(&status) {
                let cause = anyhow!("the sink's user has readWrite on no tenant's database");
                return Err(RetryAction::RetrySink.with_cause(cause));
            }
        }
        Ok(format!("MongoDB {version}"))
    }

    /// Deletes from a collection that does not exist, which needs a primary and a write privilege but creates nothing.
    async fn check_writable(&self, database: &str) -> Result<(), SinkError> {
        let statement = rawdoc! { "q": { "_id": { "$in": [] } }, "limit": 1 };
        let namespace = Namespace::new(database, "albireo:check");
        self.bulk_write(&namespace, WriteCommand::Delete, &[statement]).await?.into_duplicate_indexes().map(drop)
    }
}

/// Whether `status`, a response to `connectionStatus`, allows inserts only into the internal database. It lists no
/// privileges if access control is disabled.
fn lacks_tenant_privilege(status: &Document) -> bool {
    let allows_tenant_insert = |privilege: &Document| {
        let database = privilege.get_document("resource").and_then(|resource| resource.get_str("db"));
        let actions = privilege.get_array("actions").into_iter().flatten();
        database.ok() != Some(INTERNAL_DATABASE)
            && actions.filter_map(Bson::as_str).any(|action| matches!(action, "insert" | "anyAction"))
    };
    let privileges = status.get_document("authInfo").and_then(|info| info.get_array("authenticatedUserPrivileges"));
    privileges.is_ok_and(|privileges| {
        !privileges.is_empty() && !privileges.iter().filter_map(Bson::as_document).any(allows_tenant_insert)
    })
}
