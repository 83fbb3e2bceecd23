//! Starting, stopping and changing the sinks.

use std::process::Command;

use albireo_tests::{
    build_attr,
    faults::{
        block_sqlite_sink,
        load_generator::build_notification,
        monitor::{find_metric, get_health, get_metric, wait_for_log, wait_for_sink_health},
    },
    process::{Server, capture_stdout},
    wait_until,
};
use itertools::Itertools;
use tokio::net::TcpListener;

use crate::{CliFixture, assert_contains_all, assert_error_response, build_flow_notification, post_expecting_ok};

#[tokio::test]
async fn second_server_cannot_use_the_same_data_directory_or_address() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    assert_contains_all(
        &fixture.run_expecting_failure("serve --listen 127.0.0.1:0"),
        &["another server is using albireo-data", "--data-dir"],
    );
    let address = server.url.trim_start_matches("http://");
    assert_contains_all(
        &fixture.run_expecting_failure(&format!("serve --data-dir other --listen {address}")),
        &["cannot listen on", address],
    );
    post_expecting_ok(&server, &build_flow_notification(1)).await;
}

#[tokio::test]
async fn sigterm_drains_healthy_sinks_and_keeps_other_events_queued() {
    let fixture = CliFixture::new();
    let (blocker, sinks) = (block_sqlite_sink(fixture.path(), "late"), "--sink sqlite: --sink sqlite:late?name=late");
    let server = fixture.start_server(sinks);
    // Create the tables first: on a slow disk that could exceed the shutdown timeout.
    post_expecting_ok(&server, &build_flow_notification(1)).await;
    wait_for_sink_health(&server, "sqlite", "events", 0).await;
    for value in 2..=3 {
        post_expecting_ok(&server, &build_flow_notification(value)).await;
    }
    assert!(server.stop().success());
    assert_eq!(fixture.read_values("--service acme"), ["1", "2", "3"]);

    drop(blocker);
    fixture.start_server(sinks).wait_until_drained().await;
    for sink in ["sqlite:", "sqlite:late"] {
        assert_eq!(fixture.read_values(&format!("--service acme --sink {sink}")), ["1", "2", "3"]);
    }
}

#[tokio::test]
async fn single_tenant_sink_receives_only_its_tenants_events() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("--sink sqlite:a?name=a&tenant=acme --sink sqlite:b?name=b&tenant=city");
    post_expecting_ok(&server, &build_flow_notification(1)).await;
    post_expecting_ok(&server, &build_flow_notification(2).with_tenant("city")).await;
    assert_error_response(
        server.post(&build_flow_notification(3).with_tenant("farm")).await,
        400,
        &["no sink serves", "farm"],
    );
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme --sink sqlite:a"), ["1"]);
    assert_eq!(fixture.read_values("--service city --sink sqlite:b"), ["2"]);
    assert_contains_all(
        &fixture.run_expecting_failure("history --service city --sink sqlite:a"),
        &["has no history for service city"],
    );
    assert_eq!(get_health(&server).await["refusedNotifications"], 1);
}

#[tokio::test]
async fn events_of_a_removed_sink_are_kept_and_reported() {
    let fixture = CliFixture::new();
    let _blocker = block_sqlite_sink(fixture.path(), "old");
    post_expecting_ok(&fixture.start_server("--sink sqlite:old?name=archive"), &build_flow_notification(1)).await;

    let server = fixture.start_server("");
    assert_contains_all(&server.log(), &["not in the settings", "archive"]);
    wait_for_sink_health(&server, "archive", "state", "unconfigured").await;
    assert_eq!(get_metric(&server, "albireo_backlog_events", &["archive"]).await, 1.0);
    drop(server);

    fixture.start_server("--sink sqlite:new?name=archive").wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme --sink sqlite:new"), ["1"]);
}

#[tokio::test]
async fn outage_and_recovery_are_each_logged_once() {
    let fixture = CliFixture::new();
    let blocker = block_sqlite_sink(fixture.path(), "store");
    let server = fixture.start_server("--sink sqlite:store");
    let mut sent_count = 0;
    while find_metric(&server, "albireo_write_seconds_count", &[]).await.unwrap_or(0.0) < 5.0 {
        post_expecting_ok(&server, &build_flow_notification(sent_count)).await;
        sent_count += 1;
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    drop(blocker);
    server.wait_until_drained().await;
    wait_for_log(&server, "the store is back").await;
    let log = server.log();
    assert_eq!([" ERROR ", " WARN ", " INFO "].map(|level| log.matches(level).count()), [1, 0, 1], "{log}");
    assert_eq!(fixture.read_values("--service acme --sink sqlite:store").len(), sent_count);
}

#[test]
fn invalid_settings_fail_startup() {
    let fixture = CliFixture::new();
    std::fs::write(fixture.path().join("typo.toml"), "spool_limt = '1 GB'").unwrap();
    for (flags, fragments) in [
        ("--config typo.toml", ["spool_limt", "spool_limit"]),
        ("--sink sqlite:?data_modle=by-entity", ["data_modle", "data_model"]),
        ("--sink sqlite:a --sink sqlite:b", ["two sinks", "sqlite"]),
        ("--token pasted", ["a token entry", "albireo token"]),
    ] {
        assert_contains_all(&fixture.run_expecting_failure(&format!("serve --listen 127.0.0.1:0 {flags}")), &fragments);
    }
}

#[tokio::test]
async fn backlog_survives_sigkill_during_repartitioning() {
    const EVENT_COUNT: usize = 6000;
    let (fixture, note) = (CliFixture::new(), build_attr("note", "Text", format!("{:?}", "x".repeat(2500))));
    let blocker = block_sqlite_sink(fixture.path(), "store");
    let server = fixture.start_server("--sink sqlite:store");
    for first in (0..EVENT_COUNT).step_by(1000) {
        post_expecting_ok(&server, &build_notification("acme", first..first + 1000, 150, Some(&note))).await;
    }
    drop((server, blocker));
    for _ in 0..3 {
        let server = fixture.start_server("--sink sqlite:store");
        let get_backlog = async || get_metric(&server, "albireo_backlog_events", &[]).await;
        let target_backlog = (get_backlog().await - 1500.0).max(0.0);
        wait_until("the backlog has shrunk to the target", async || {
            (get_backlog().await <= target_backlog).then_some(())
        })
        .await;
    }
    fixture.start_server("--sink sqlite:store").wait_until_drained().await;
    let expected = (0..EVENT_COUNT).map(|n| format!("n{n}")).sorted().collect_vec();
    assert_eq!(fixture.read_values("--service acme --sink sqlite:store --attr serial"), expected);
}

#[tokio::test]
async fn intake_stays_open_while_shutdown_waits_for_an_unresponsive_store() {
    let (fixture, store) = (CliFixture::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let server = fixture.start_server(&format!("--sink mysql://root@{}", store.local_addr().unwrap()));
    post_expecting_ok(&server, &build_flow_notification(0)).await;
    let _store_connection = store.accept().await.unwrap();

    // Like Orion, the sender opens a connection for each notification.
    let request = server.request("/notify", &build_flow_notification(1)).header("Connection", "close");
    let address = server.url.trim_start_matches("http://").to_owned();
    capture_stdout(Command::new("kill").arg(server.pid().to_string()));
    let mut accepted_count = 0;
    while let Ok(response) = request.try_clone().unwrap().send().await {
        assert_eq!(response.status(), 200);
        accepted_count += 1;
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert!(accepted_count >= 10, "only {accepted_count} notifications were accepted after SIGTERM");
    assert!(server.stop().success());

    // The next process gets the same address and data directory, and every acknowledged event.
    let server =
        Server::spawn(&mut fixture.build_command(&format!("serve --listen {address} --sink sqlite:?name=mysql")));
    server.wait_until_drained().await;
    assert!(fixture.read_values("--service acme").len() > accepted_count);
}
