//! Discards what the internal tables record about a tenant's table whose data no longer exists.

use albireo_core::Destination;

use crate::{
    ErrorKind, Result, Session, SqlStore, claims::ColumnClaims, destinations::DestinationRegistry,
    generation::Generations, table::Table,
};

/// Calls [`reset_state`] in a new transaction, unless the table at `destination` exists.
pub(crate) async fn reset_state_if_missing(
    store: &SqlStore,
    session: &mut dyn Session,
    destination: &Destination,
) -> Result<()> {
    let dialect = store.dialect();
    if dialect.hides_forbidden_tables() {
        match session.has_rows(&dialect.quote_table(destination)).await {
            Err(error) if error.kind == ErrorKind::NotFound => {}
            result => return result.map(drop),
        }
    }
    session.execute(dialect.get_begin_statement()).await?;
    let is_missing = async {
        reset_state(store, session, destination).await?;
        Ok(!store.describe_table(session, destination).await?.exists())
    }
    .await;
    session.end_transaction(is_missing).await.map(drop)
}

/// Replaces the generation of the missing table at `destination`, and deletes its claims and its registration, within
/// the session's transaction.
pub(crate) async fn reset_state(store: &SqlStore, session: &mut dyn Session, destination: &Destination) -> Result<()> {
    let generations = Generations::new(store);
    let key = generations.compute_key(session, destination).await?;
    generations.replace(session, &key).await?;
    let claims = ColumnClaims::new(store.dialect(), destination);
    if !claims.fetch_all(session).await?.is_empty() && !has_case_variant(store, session, destination).await? {
        claims.delete_all(session).await?;
    }
    DestinationRegistry::new(store).delete_entry(session, destination).await
}

/// Replaces the generation of `table` if it has no rows. Returns whether it did.
pub(crate) async fn reset_generation_if_empty(
    store: &SqlStore,
    session: &mut dyn Session,
    table: &Table,
) -> Result<bool> {
    if session.has_rows(&table.quoted_name).await? {
        return Ok(false);
    }
    session.execute(store.dialect().get_begin_statement()).await?;
    let is_empty = async {
        Generations::new(store).replace(session, &table.generation.key).await?;
        Ok(!session.has_rows(&table.quoted_name).await?)
    }
    .await;
    session.end_transaction(is_empty).await
}

/// Whether a table exists whose name differs from that of `destination` only in case. Such tables share their claims.
async fn has_case_variant(store: &SqlStore, session: &mut dyn Session, destination: &Destination) -> Result<bool> {
    if store.has_case_insensitive_names(session).await? {
        return Ok(false);
    }
    let lower_case_name = destination.name.to_lowercase();
    let names = store.list_tables(session, &destination.namespace).await?;
    Ok(names.iter().any(|name| name.to_lowercase() == lower_case_name))
}
