//! `albireo dead-letters`, while a server is running.

use std::os::unix::fs::PermissionsExt;

use albireo_tests::{
    TestNotification, build_attr,
    faults::monitor::{get_health, get_metric, list_dead_letters, wait_for_sink_health},
    process::{Server, send_request},
};
use rusqlite::Connection;
use serde_json::json;

use crate::{CliFixture, access::generate_token, assert_contains_all, build_flow_notification, post_expecting_ok};

pub fn execute_sql(fixture: &CliFixture, tenant: &str, sql: &str) {
    Connection::open(fixture.path().join(format!("albireo-data/sqlite/{tenant}.db")))
        .unwrap()
        .execute_batch(sql)
        .unwrap();
}

/// Starts a server and dead-letters one event each of `acme` and `city`, whose tables reject the value `n/a`.
pub async fn start_with_dead_letters(fixture: &CliFixture) -> Server {
    let server = fixture.start_server("");
    for tenant in ["acme", "city"] {
        post_expecting_ok(&server, &build_flow_notification(1).with_tenant(tenant)).await;
        server.wait_until_drained().await;
        let trigger = "CREATE TRIGGER picky BEFORE INSERT ON plant_Pump1_Pump WHEN new.attrValue = 'n/a'
                       BEGIN SELECT raise(ABORT, 'flow must be a number'); END";
        execute_sql(fixture, tenant, trigger);
        let poison = TestNotification::build_v2(&[build_attr("flow", "Text", "\"n/a\"")])
            .with_header("Fiware-Correlator", &format!("of-{tenant}"));
        for notification in [build_flow_notification(2), poison, build_flow_notification(3)] {
            post_expecting_ok(&server, &notification.with_tenant(tenant)).await;
        }
    }
    server.wait_until_drained().await;
    server
}

#[tokio::test]
async fn dead_letters_of_a_tenant_are_listed_shown_and_replayed() {
    let fixture = CliFixture::new();
    let server = start_with_dead_letters(&fixture).await;
    assert_eq!(fixture.read_values("--service acme"), ["1", "2", "3"]);
    assert_eq!(get_metric(&server, "albireo_events_parked_total", &["sqlite", "acme"]).await, 1.0);

    let table = fixture.run("dead-letters list --service ACME");
    assert_contains_all(&table, &["flow must be a number", "of-acme"]);
    assert!(!table.contains("city"));
    let listed = fixture.run_json_lines("dead-letters list --service acme --json");
    let id = listed[0]["id"].as_str().unwrap();
    assert_contains_all(&fixture.run(&format!("dead-letters show {id}")), &["n/a", "Pump1"]);

    // While the trigger exists, a replayed event is dead-lettered again.
    assert_eq!(fixture.run(&format!("dead-letters replay {id}")), "replayed 1\n");
    server.wait_until_drained().await;
    assert_eq!(fixture.run_json_lines("dead-letters list --service acme --json")[0]["id"], id);

    execute_sql(&fixture, "acme", "DROP TRIGGER picky");
    assert_eq!(
        fixture.run_json_lines("dead-letters replay --service acme --json"),
        [json!({ "replayed": 1, "kept": 0 })]
    );
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme"), ["1", "2", "3", "n/a"]);
    wait_for_sink_health(&server, "sqlite", "deadLetters", 1).await;
}

#[tokio::test]
async fn purge_requires_a_filter() {
    let fixture = CliFixture::new();
    assert_contains_all(&fixture.run_expecting_failure("dead-letters list"), &["contains no spool", "--data-dir"]);
    let server = start_with_dead_letters(&fixture).await;
    server.post(&TestNotification::from_body("{}")).await;
    assert_contains_all(&fixture.run_expecting_failure("dead-letters purge"), &["cannot be undone", "--all"]);
    assert_contains_all(
        &fixture.run_expecting_failure("dead-letters purge nobody"),
        &["no dead letter has the id nobody"],
    );
    let get_gauge = async |labels: &[&str]| get_metric(&server, "albireo_dead_letters", labels).await;
    assert_eq!([get_gauge(&["sqlite"]).await, get_gauge(&["gateway"]).await], [2.0, 1.0]);
    for filter in ["--service city", "--sink gateway", "--all"] {
        assert_eq!(fixture.run(&format!("dead-letters purge {filter}")), "purged 1\n");
    }
    assert_eq!(fixture.run("dead-letters list"), "");
    assert_eq!([get_gauge(&["sqlite"]).await, get_gauge(&["gateway"]).await, get_gauge(&[]).await], [0.0; 3]);
}

#[tokio::test]
async fn rejected_notification_is_replayed_under_the_servers_current_settings() {
    let fixture = CliFixture::new();
    let server = fixture.start_server_with_config("max_path_levels = 1", "");
    assert_eq!(server.post(&build_flow_notification(1).with_header("Fiware-ServicePath", "/plant/hall")).await.0, 400);
    for flags in ["--config albireo.toml", ""] {
        assert_contains_all(
            &fixture.run_expecting_failure(&format!("dead-letters replay {flags}")),
            &["remains a dead letter", "/plant/hall"],
        );
    }
    drop(server);
    let server = fixture.start_server("");
    assert_eq!(fixture.run("dead-letters replay"), "replayed 1\n");
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme --service-path /plant/hall"), ["1"]);
    assert_eq!(fixture.run("dead-letters list"), "");
}

/// Leaves a dead letter of `acme` under `gateway`, which any sink that serves `acme` can store.
async fn create_rejected_notification(fixture: &CliFixture, flags: &str) {
    let server = fixture.start_server(&format!("--sink log:?tenant=city {flags}"));
    assert_eq!(server.post(&build_flow_notification(1)).await.0, 400);
}

#[tokio::test]
async fn replay_reaches_the_servers_sinks_whatever_its_flags() {
    for replay_flags in ["", "--sink log:"] {
        let fixture = CliFixture::new();
        create_rejected_notification(&fixture, "--data-dir data").await;
        let flags = "--data-dir data --sink sqlite:a?name=a --sink sqlite:b?name=b --sink log:?tenant=city&name=c";
        let server = fixture.start_server(flags);
        // A server that fails to start must not replace the manifest.
        fixture.run_expecting_failure("serve --listen 127.0.0.1:0 --data-dir data");

        assert_eq!(fixture.run(&format!("dead-letters replay --data-dir data {replay_flags}")), "replayed 1\n");
        let health = get_health(&server).await;
        assert_eq!(health["sinks"].as_object().unwrap().keys().collect::<Vec<_>>(), ["a", "b", "c"]);
        server.wait_until_drained().await;
        for directory in ["a", "b"] {
            assert_eq!(fixture.read_values(&format!("--service acme --sink sqlite:{directory}")), ["1"]);
        }
    }
}

#[tokio::test]
async fn replay_keeps_a_notification_that_no_sink_of_the_server_serves() {
    let fixture = CliFixture::new();
    create_rejected_notification(&fixture, "").await;
    assert_contains_all(&fixture.run_expecting_failure("dead-letters replay"), &["no sink serves tenant"]);
    assert_eq!(list_dead_letters(fixture.path()).len(), 1);
}

#[tokio::test]
async fn replay_keeps_the_events_of_a_removed_sink() {
    let fixture = CliFixture::new();
    drop(start_with_dead_letters(&fixture).await);
    let _server = fixture.start_server("--sink log:");
    assert_contains_all(&fixture.run_expecting_failure("dead-letters replay"), &["no sink named sqlite, only log"]);
    assert_eq!(list_dead_letters(fixture.path()).len(), 2);
}

#[tokio::test]
async fn replay_without_a_manifest_requires_explicit_sinks() {
    let fixture = CliFixture::new();
    create_rejected_notification(&fixture, "").await;
    _ = std::fs::remove_file(fixture.path().join("albireo-data/server.json"));
    assert_contains_all(&fixture.run_expecting_failure("dead-letters replay"), &["nothing was replayed", "--config"]);
    assert_eq!(fixture.run("dead-letters replay --sink sqlite:a"), "replayed 1\n");
    fixture.start_server("--sink sqlite:a").wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme --sink sqlite:a"), ["1"]);
}

#[test]
fn manifest_is_private_and_has_no_password() {
    let fixture = CliFixture::new();
    let _server = fixture.start_server("--sink log://root:s3cr3t@");
    let file = fixture.path().join("albireo-data/server.json");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!std::fs::read_to_string(file).unwrap().contains("s3cr3t"));
}

#[tokio::test]
async fn replay_keeps_a_notification_whose_tenant_no_token_authorised() {
    let fixture = CliFixture::new();
    let [token, entry] = generate_token(&fixture, "--service acme,city");
    let server = fixture.start_server(&format!("--token {entry}"));
    let request = server.request("/notify", &build_flow_notification(1).with_tenant("other-tenant"));
    assert_eq!(send_request(request.bearer_auth(token)).await.0, 400);
    drop(server);

    // This profile permits `-` in a service.
    let _server = fixture.start_server(&format!("--token {entry} --profile cygnus"));
    let message = fixture.run_expecting_failure("dead-letters replay --profile cygnus");
    assert_contains_all(&message, &["no token has authorised its tenant"]);
    assert_eq!(fixture.run("dead-letters replay --service (unknown)"), "replayed 1\n");
}
