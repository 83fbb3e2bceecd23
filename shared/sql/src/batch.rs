//! The updates for one destination, before and after their tables are prepared.

use std::sync::Arc;

use albireo_core::{Destination, EntityUpdate};

use crate::table::Table;

/// The updates that remain to be written to one destination.
pub(crate) struct PendingBatch<'a> {
    pub destination: &'a Destination,
    pub updates: Vec<&'a EntityUpdate<'a>>,
    /// Those of `updates` that are not known to be in the history table already.
    pub history_updates: Vec<&'a EntityUpdate<'a>>,
}

/// A [`PendingBatch`] with the tables that it is written to.
pub(crate) struct PreparedBatch<'a> {
    pub destination: &'a Destination,
    pub updates: &'a [&'a EntityUpdate<'a>],
    pub history_updates: &'a [&'a EntityUpdate<'a>],
    pub history_table: Option<Arc<Table>>,
    pub latest_table: Option<Arc<Table>>,
}

impl PreparedBatch<'_> {
    pub fn iter_tables(&self) -> impl Iterator<Item = &Table> {
        self.history_table.as_deref().into_iter().chain(self.latest_table.as_deref())
    }
}
