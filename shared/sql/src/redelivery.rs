//! Determines which updates of a write an earlier delivery has stored.

use std::collections::HashSet;

use albireo_core::EventId;
use anyhow::anyhow;

use crate::{
    ErrorKind, Result, Session, SqlStore, batch::PreparedBatch, generation::Generations, ledger::Ledger,
    table_state::reset_generation_if_empty,
};

/// Returns the ids of the updates that have a ledger entry. Fails with [`ErrorKind::NotFound`] if the table of such an
/// update has been dropped or emptied since it was described. The session must be outside a transaction.
pub(crate) async fn find_redelivered_ids(
    store: &SqlStore,
    session: &mut dyn Session,
    batches: &[PreparedBatch<'_>],
) -> Result<HashSet<EventId>> {
    let stored_ids = Ledger::new(store).find_stored_ids(session, batches).await?;
    let mut can_read_tables = true;
    for batch in batches {
        let has_entry = batch.history_updates.iter().any(|update| stored_ids.contains(&update.id));
        let Some(table) = batch.history_table.as_ref().filter(|_| has_entry) else { continue };
        if can_read_tables {
            // A new generation fails the verification below.
            match reset_generation_if_empty(store, session, table).await {
                // Each further table could be locked too, and would cost another lock timeout.
                Err(error) if error.kind == ErrorKind::Blocked => can_read_tables = false,
                result => _ = result.map_err(|error| error.with_destination(batch.destination))?,
            }
        }
        if !can_read_tables && !store.describe_table(session, batch.destination).await?.exists() {
            let cause = anyhow!("table {} has been dropped", table.quoted_name);
            return Err(ErrorKind::NotFound.with_cause(cause).with_destination(batch.destination));
        }
    }
    Generations::new(store).verify(session, batches).await?;
    Ok(stored_ids)
}
