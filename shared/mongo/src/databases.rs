//! Resolves a tenant's database where names collide or differ only in case.

use albireo_core::{DestinationBatch, EntityUpdate, Profile, SinkError, naming};
use mongodb::{
    Namespace,
    bson::{Document, doc, rawdoc},
};

use crate::{ClassifyError, MongoClient, WriteCommand, get_internal_namespace};

/// Records the service that owns each database whose name two services could map to.
const CLAIMS_COLLECTION: &str = "databases";

impl MongoClient {
    /// Groups the updates of `batch` by collection. There are several only if two services map to one database name.
    pub async fn group_by_collection<'a>(
        &self,
        batch: &DestinationBatch<'a>,
    ) -> Result<Vec<(Namespace, Vec<&'a EntityUpdate<'a>>)>, SinkError> {
        let mut partitions: Vec<(Namespace, Vec<&EntityUpdate>)> = Vec::new();
        for service_updates in batch.updates.chunk_by(|a, b| a.service == b.service) {
            let database = self.claim_database(&batch.destination.namespace, &service_updates[0].service).await?;
            match partitions.iter_mut().find(|(name, _)| name.db == database) {
                Some((_, updates)) => updates.extend(service_updates),
                None => partitions
                    .push((Namespace::new(database, &batch.destination.name), service_updates.iter().collect())),
            }
        }
        Ok(partitions)
    }

    /// Returns the database name for `service`, after claiming `namespace` if it requires a claim and has none.
    pub(crate) async fn claim_database(&self, namespace: &str, service: &str) -> Result<String, SinkError> {
        let key = (namespace.to_owned(), self.get_claimant(service));
        let resolve = async {
            if let Some(claimant) = &key.1 {
                let claim = rawdoc! { "_id": namespace.to_lowercase(), "service": claimant.as_str() };
                self.bulk_write(&get_internal_namespace(CLAIMS_COLLECTION), WriteCommand::Insert, &[claim])
                    .await?
                    .into_duplicate_indexes()?;
            }
            self.look_up_database(namespace, service).await
        };
        self.database_cache.get_or_insert_async(&key, resolve).await
    }

    /// Returns the database name for `service` without writing a claim.
    pub(crate) async fn look_up_database(&self, namespace: &str, service: &str) -> Result<String, SinkError> {
        let mut name = namespace.to_owned();
        if let Some(claimant) = self.get_claimant(service) {
            let foreign_claim_filter = doc! { "_id": namespace.to_lowercase(), "service": { "$ne": &claimant } };
            if self
                .get_collection::<Document>(&get_internal_namespace(CLAIMS_COLLECTION))
                .await?
                .find_one(foreign_claim_filter)
                .await
                .classify()?
                .is_some()
            {
                name = naming::append_hash(namespace, &claimant, 63);
            }
        }
        // MongoDB rejects a database name that differs from an existing one only in case.
        let existing = self.get_driver().await?.list_database_names().await.classify()?;
        Ok(existing.into_iter().find(|other| other.eq_ignore_ascii_case(&name)).unwrap_or(name))
    }

    /// Returns `service` as a claim stores it, or `None` unless the lossy compatibility encoding could map another
    /// service to the same database.
    fn get_claimant(&self, service: &str) -> Option<String> {
        let is_lossy = self.layout.naming.profile != Profile::Standard && !self.layout.naming.enable_encoding;
        (is_lossy && !service.chars().all(|c| c.is_alphanumeric() || c == '-')).then(|| service.to_lowercase())
    }
}
