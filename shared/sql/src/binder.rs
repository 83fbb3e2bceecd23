//! Builds a statement's parameter list together with its placeholders.

use itertools::Itertools;

use crate::{Column, Dialect, SqlValue, Statement};

/// Collects parameters and returns their placeholders, which must appear in the SQL in the order of binding.
pub(crate) struct Binder<'d> {
    dialect: &'d dyn Dialect,
    parameters: Vec<SqlValue<'static>>,
}

impl<'d> Binder<'d> {
    pub fn new(dialect: &'d dyn Dialect) -> Self {
        Self { dialect, parameters: Vec::new() }
    }

    pub fn bind_text(&mut self, text: &str) -> String {
        self.bind_value(SqlValue::Text(text.into()), "text")
    }

    /// Returns `(?, ?, …)`.
    pub fn bind_tuple<'a>(&mut self, texts: impl IntoIterator<Item = &'a str>) -> String {
        format!("({})", texts.into_iter().map(|text| self.bind_text(text)).join(", "))
    }

    /// Returns `<column> <operator> ?`, as a comparison or an assignment.
    pub fn bind_operand(&mut self, column: &Column, operator: &str, value: SqlValue) -> String {
        format!("{} {operator} {}", column.quoted_name, self.bind_value(value, &column.sql_type))
    }

    pub fn into_statement(self, sql: String) -> Statement {
        Statement { sql, parameters: self.parameters }
    }

    fn bind_value(&mut self, value: SqlValue, sql_type: &str) -> String {
        self.parameters.push(value.into_owned());
        self.dialect.format_placeholder(self.parameters.len(), sql_type)
    }
}
