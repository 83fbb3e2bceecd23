//! SQLite's names. They equal MySQL's, apart from SQLite's internal tables and columns.

use albireo_core::naming::{ColumnRules, Encoder, NamespaceRules, TableNamer};

pub const NAMER: TableNamer = TableNamer {
    namespace_rules: NamespaceRules {
        is_reserved: |name| matches!(name, "mysql" | "sys") || name.ends_with("_schema"),
        ..NamespaceRules::UNRESTRICTED
    },
    reserved_table_prefixes: &["sqlite_"],
    column_rules: ColumnRules { is_reserved: |name| name.eq_ignore_ascii_case("_rowid_"), ..ColumnRules::UNRESTRICTED },
    new_encoder: Encoder::with_draco_lowercase_input,
};
