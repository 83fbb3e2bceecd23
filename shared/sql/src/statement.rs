//! SQL text with bound parameters.

use crate::SqlValue;

#[derive(Clone, Debug, Default)]
pub struct Statement {
    pub sql: String,
    pub parameters: Vec<SqlValue<'static>>,
}

impl<S: Into<String>> From<S> for Statement {
    fn from(sql: S) -> Self {
        Self { sql: sql.into(), parameters: Vec::new() }
    }
}

impl Statement {
    /// `sql` must contain a placeholder for each of the text `parameters`.
    pub fn with_parameters<'a>(sql: impl Into<String>, parameters: impl IntoIterator<Item = &'a str>) -> Self {
        let parameters = parameters.into_iter().map(|text| SqlValue::Text(text.to_owned().into())).collect();
        Self { sql: sql.into(), parameters }
    }
}
