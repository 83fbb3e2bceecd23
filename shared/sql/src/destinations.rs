//! The internal table `destinations`, which lists the history tables that a sink's `retention` applies to.

use albireo_core::{Destination, naming::hash_parts};

use crate::{Result, Session, SqlStore, binder::Binder};

pub(crate) struct DestinationRegistry<'s> {
    store: &'s SqlStore,
    table: String,
}

impl<'s> DestinationRegistry<'s> {
    pub fn new(store: &'s SqlStore) -> Self {
        Self { store, table: store.dialect().quote_internal_table("destinations") }
    }

    pub async fn fetch_all(&self, session: &mut dyn Session) -> Result<Vec<Destination>> {
        let mut binder = Binder::new(self.store.dialect());
        let sink_name = binder.bind_text(&self.store.sink_name);
        let query = format!("SELECT space, name FROM {} WHERE sink = {sink_name}", self.table);
        let rows = session.fetch_all(binder.into_statement(query)).await?;
        Ok(rows.into_iter().map(|[namespace, name]| Destination { namespace, container: None, name }).collect())
    }

    pub async fn insert_entry(&self, session: &mut dyn Session, destination: &Destination) -> Result<()> {
        let (dialect, id) = (self.store.dialect(), self.compute_id(destination));
        let mut binder = Binder::new(dialect);
        let row = binder.bind_tuple([&*id, &self.store.sink_name, &destination.namespace, &destination.name]);
        let insert = format!("INSERT INTO {} VALUES {row}{}", self.table, dialect.build_upsert_clause("id", "id"));
        session.execute(binder.into_statement(insert)).await.map(drop)
    }

    pub async fn delete_entry(&self, session: &mut dyn Session, destination: &Destination) -> Result<()> {
        session.execute(format!("DELETE FROM {} WHERE id = '{}'", self.table, self.compute_id(destination))).await?;
        Ok(())
    }

    fn compute_id(&self, destination: &Destination) -> String {
        hex::encode(&hash_parts(&[&self.store.sink_name, &destination.namespace, &destination.name])[..16])
    }
}
