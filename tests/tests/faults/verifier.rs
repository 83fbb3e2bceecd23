//! Checks that the verifier detects violations, by tampering with the spool and the store.

use std::path::Path;

use albireo_tests::{
    faults::{block_sqlite_sink, build_serve_command, load_generator::LoadGenerator, verifier::Violation},
    process::Server,
};
use itertools::Itertools;
use rusqlite::Connection;
use tempfile::TempDir;

use crate::verify_sqlite_store;

/// Returns the directory of a stopped server whose spool holds three acknowledged events.
async fn create_backlog() -> (TempDir, LoadGenerator) {
    let directory = TempDir::new().unwrap();
    let _blocker = block_sqlite_sink(directory.path(), "store");
    let server = Server::spawn(&mut build_serve_command(directory.path(), 0, &["sqlite:store"]));
    let generator = LoadGenerator::new(&server.url);
    assert_eq!(generator.send_events("acme", 3, None).await, Some(200));
    drop(server);
    (directory, generator)
}

async fn deliver_and_verify(directory: &Path, generator: &LoadGenerator) -> Vec<Violation> {
    std::fs::create_dir_all(directory.join("store")).unwrap();
    Server::spawn(&mut build_serve_command(directory, 0, &["sqlite:store"])).wait_until_drained().await;
    verify_sqlite_store(directory, generator).await.find_violations()
}

fn execute_sql(directory: &Path, file: &str, sql: &str) {
    Connection::open(directory.join(file)).unwrap().execute_batch(sql).unwrap();
}

#[tokio::test]
async fn deleted_spool_is_reported_as_lost_events() {
    let (directory, generator) = create_backlog().await;
    std::fs::remove_dir_all(directory.path().join("albireo-data")).unwrap();
    assert_eq!(deliver_and_verify(directory.path(), &generator).await, (0..3).map(Violation::Lost).collect_vec());
}

#[tokio::test]
async fn emptied_ledger_is_reported_as_duplicates() {
    let (directory, generator) = create_backlog().await;
    let directory = directory.path();
    execute_sql(directory, "albireo-data/spool.db", &format!("VACUUM INTO '{}/backup.db'", directory.display()));
    let redeliver = async || {
        std::fs::remove_dir_all(directory.join("albireo-data")).unwrap();
        std::fs::create_dir(directory.join("albireo-data")).unwrap();
        std::fs::copy(directory.join("backup.db"), directory.join("albireo-data/spool.db")).unwrap();
        deliver_and_verify(directory, &generator).await
    };
    assert_eq!(redeliver().await, []);
    assert_eq!(redeliver().await, []);
    execute_sql(directory, "store/acme.db", "DELETE FROM \"albireo:ledger_sqlite\"");
    assert_eq!(redeliver().await, (0..3).map(Violation::Duplicated).collect_vec());
}

#[tokio::test]
async fn changed_value_is_reported_as_unexpected_event() {
    let (directory, generator) = create_backlog().await;
    assert_eq!(deliver_and_verify(directory.path(), &generator).await, []);
    execute_sql(directory.path(), "store/acme.db", "UPDATE plant_Pump1_Pump SET attrValue = 'n9'");
    assert_eq!(deliver_and_verify(directory.path(), &generator).await, [Violation::Lost(1), Violation::Unexpected(9)]);
}
