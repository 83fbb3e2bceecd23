//! The naming rules that each kind of sink provides.

use std::fmt::Debug;

use super::{
    columns::ColumnRules,
    destination::{Destination, NamingInput},
    options::NamingOptions,
};

/// A store's naming rules. No method has a default, so a new sink cannot inherit another store's rule.
///
/// Two tenants must never get the same namespace, and every name must be valid in the store.
pub trait Namer: Debug + Send + Sync {
    /// Returns an error for `options` that the store cannot apply.
    fn validate_options(&self, options: &NamingOptions) -> anyhow::Result<()>;

    /// Resolves a name under `naming=standard`.
    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination;

    /// Resolves a name under `naming=cygnus` or `naming=draco`.
    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination;

    /// Returns the maximum length in bytes of a [`Destination::name`] in `namespace`, including any suffix.
    fn get_max_name_length(&self, options: &NamingOptions, namespace: &str) -> usize;

    /// Returns the rules for attribute columns in column mode.
    fn get_column_rules(&self) -> ColumnRules;
}
