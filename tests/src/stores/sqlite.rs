//! SQLite, through rusqlite.

use std::{
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use albireo_core::{Destination, SinkSettings, time};
use async_trait::async_trait;
use rusqlite::{Connection, params_from_iter, types::Value};
use tempfile::TempDir;

use super::sql::{self, Sql};
use crate::{Cell, Record, suite::TestStore};

pub struct Sqlite(TempDir);

impl Default for Sqlite {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

fn open(settings: &SinkSettings, destination: &Destination) -> Connection {
    Connection::open(Path::new(&settings.address).join(format!("{}.db", destination.namespace))).unwrap()
}

/// Executes the single statement `sql` and returns its rows.
pub fn select_records(connection: &Connection, sql: &str) -> anyhow::Result<Vec<Record>> {
    let mut statement = connection.prepare(sql)?;
    let names: Vec<String> = statement.column_names().map(String::from).collect();
    let get_declared_type = |name: &str| {
        let table = sql.strip_prefix("SELECT * FROM ")?.trim_matches('"');
        connection
            .query_row("SELECT type FROM pragma_table_info(?) WHERE name = ?", [table, name], |row| {
                row.get::<_, String>(0)
            })
            .ok()
    };
    let type_names: Vec<String> = names.iter().map(|name| get_declared_type(name).unwrap_or_default()).collect();
    let to_cell = |value, type_name: &str| match (value, type_name) {
        (Value::Integer(flag), "BOOLEAN") => Cell::RawJson((flag != 0).to_string()),
        (Value::Integer(integer), _) => Cell::RawJson(integer.to_string()),
        (Value::Real(real), _) => Cell::RawJson(format!("{real:?}")),
        (Value::Text(text), "TIMESTAMP") => Cell::Time(time::parse(&text).unwrap()),
        (Value::Text(text), _) => Cell::Text(text),
        _ => Cell::Null,
    };
    let build_record = |row: &rusqlite::Row| {
        names
            .iter()
            .zip(&type_names)
            .enumerate()
            .map(|(index, (name, type_name))| Ok((name.clone(), to_cell(row.get(index)?, type_name))))
            .collect()
    };
    Ok(statement.query_map([], build_record)?.collect::<Result<_, _>>()?)
}

#[async_trait]
impl TestStore for Sqlite {
    const HEALTH_PATTERN: &str = r"SQLite 3\.\d+";

    fn url(&self, _tenant: &str) -> String {
        format!("sqlite:{}", self.0.path().display())
    }

    fn build_unavailable_url(&self, _closed_address: SocketAddr) -> Option<String> {
        // A directory cannot be created under a regular file.
        let file = self.0.path().join("file");
        std::fs::write(&file, "").unwrap();
        Some(format!("sqlite:{}/databases", file.display()))
    }

    async fn read(&self, settings: &SinkSettings, destination: &Destination) -> Vec<Record> {
        sql::read_table(self, settings, destination).await
    }
}

#[async_trait]
impl Sql for Sqlite {
    const TIMESTAMP_TYPE: &str = "TIMESTAMP";

    fn table(destination: &Destination) -> String {
        format!("\"{}\"", destination.name)
    }

    async fn run(&self, settings: &SinkSettings, destination: &Destination, sql: &str) -> anyhow::Result<Vec<Record>> {
        select_records(&open(settings, destination), sql)
    }
}

sql::impl_measured!(Sqlite, 300_000);

/// Bulk-loads with a prepared `INSERT` on one connection, because SQLite allows one writer per file.
async fn load_rows(settings: &SinkSettings, destinations: &[Destination], rows: usize) -> Duration {
    let (batches, mut connection) =
        (sql::build_batches::<Sqlite>(destinations, rows), open(settings, &destinations[0]));
    let started = Instant::now();
    for batch in &batches {
        let transaction = connection.transaction().unwrap();
        for (table, rows) in batch {
            let mut insert =
                transaction.prepare(&format!("INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")).unwrap();
            rows.iter().for_each(|row| _ = insert.execute(params_from_iter(row)).unwrap());
        }
        transaction.commit().unwrap();
    }
    started.elapsed()
}
