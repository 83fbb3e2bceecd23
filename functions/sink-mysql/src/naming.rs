//! MySQL's names: a database per tenant.

use albireo_core::naming::{ColumnRules, Encoder, NamespaceRules, TableNamer};

/// InnoDB treats an added column with one of these upper-case prefixes as internal, corrupts the table and crashes.
const INNODB_COLUMNS: [&str; 3] = ["DB_ROW_ID", "DB_TRX_ID", "DB_ROLL_PTR"];

pub const NAMER: TableNamer = TableNamer {
    namespace_rules: NamespaceRules {
        is_reserved: |name| matches!(name, "mysql" | "sys") || name.ends_with("_schema"),
        ..NamespaceRules::UNRESTRICTED
    },
    reserved_table_prefixes: &[],
    column_rules: ColumnRules {
        max_length: 64,
        apply_case: |name| match INNODB_COLUMNS.iter().any(|prefix| name.starts_with(prefix)) {
            true => name.to_ascii_lowercase(),
            false => name,
        },
        is_reserved: |name| {
            INNODB_COLUMNS.iter().chain(&["FTS_DOC_ID"]).any(|column| column.eq_ignore_ascii_case(name))
        },
    },
    new_encoder: Encoder::with_draco_lowercase_input,
};
