//! Recovery from MySQL outages.

use std::time::Duration;

use albireo_tests::{
    faults::{
        build_serve_command,
        load_generator::LoadGenerator,
        monitor::{wait_for_log, wait_for_sink_health},
        select_by_length,
        stores::FaultStore,
        verifier::DeliveryVerifier,
    },
    process::Server,
    servers::DedicatedServer,
    stores::mysql::{self, MySql},
};
use tempfile::TempDir;
use tokio::time::sleep;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MySQL"]
async fn server_recovers_from_outages_without_intervention() {
    let (store, directory) = (DedicatedServer::start("mysql", 24690), TempDir::new().unwrap());
    let url = MySql.build_url_for_port(store.port, "");
    let start_server = || Server::spawn(&mut build_serve_command(directory.path(), 24699, &[&url]));
    let server = start_server();
    let generator = LoadGenerator::new(&server.url);
    let send_events = async |count| {
        for _ in 0..count {
            assert_eq!(generator.send_events("acme", 1, None).await, Some(200));
        }
    };

    // The store closes idle connections.
    send_events(1).await;
    server.wait_until_drained().await;
    let other_connections_sql =
        "SELECT id FROM information_schema.processlist WHERE user = 'root' AND id <> connection_id()";
    for connection in mysql::execute_sql(&url, other_connections_sql).await.unwrap() {
        let id = connection.0.keys().map(|column| connection.get_text(column)).next().unwrap();
        _ = mysql::execute_sql(&url, &format!("KILL {id}")).await;
    }
    sleep(Duration::from_secs(select_by_length(0, 100))).await;
    send_events(1).await;
    server.wait_until_drained().await;

    // The store is down temporarily.
    let log_offset = server.log().len();
    store.command("stop");
    let load = generator.start_load(&["acme".into(), "city".into()], Duration::from_millis(50));
    wait_for_sink_health(&server, "mysql", "state", "down").await;
    sleep(Duration::from_secs(select_by_length(1, 300))).await;
    store.command("start");
    wait_for_log(&server, "the store is back").await;
    load.stop().await;
    server.wait_until_drained().await;
    let log = server.log().split_off(log_offset);
    assert_eq!(["the store is down", "the store is back"].map(|line| log.matches(line).count()), [1, 1], "{log}");

    // The server is killed during a store outage.
    store.command("stop");
    send_events(100).await;
    drop(server);
    store.command("start");
    start_server().wait_until_drained().await;
    DeliveryVerifier::from_directory::<MySql>(&url, directory.path(), &generator).await.assert_no_violations();
}
