//! `check`, `names`, `token` and `history`.

use albireo_tests::{
    TestNotification, build_attr, faults::monitor::wait_for_log, generate_unique_name, notification::build_timed_attr,
    stores::mysql,
};
use serde_json::json;

use crate::{CliFixture, assert_contains_all, build_flow_notification, post_expecting_ok};

#[test]
fn check_probes_every_sink_and_creates_no_files() {
    let fixture = CliFixture::new();
    assert_contains_all(
        &fixture.run("check --sink sqlite: --sink log:"),
        &["settings: ok", "sqlite: ok: SQLite 3", "log: ok"],
    );
    assert_eq!(fixture.path().read_dir().unwrap().count(), 0);
    std::fs::write(fixture.path().join("file"), "").unwrap();
    assert_contains_all(
        &fixture.run_expecting_failure("check --sink log: --sink sqlite:file"),
        &["health check failed for sqlite"],
    );
    assert_contains_all(&fixture.run_expecting_failure("check --sink mysql"), &["no sink is named mysql", "sqlite"]);
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn check_and_history_connect_to_mysql() {
    let (fixture, tenant, sink) = (CliFixture::new(), generate_unique_name("t"), format!("--sink {}", mysql::URL));
    assert_contains_all(&fixture.run(&format!("check {sink}")), &["mysql: ok", "8.4"]);
    let output = fixture.build_command(&format!("check {}", sink.replace("secret", "mistaken"))).output().unwrap();
    let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        !output.status.success() && output_text.contains("mysql: FAILED") && !output_text.contains("mistaken"),
        "{output_text}"
    );

    let server = fixture.start_server(&sink);
    post_expecting_ok(&server, &build_flow_notification(1).with_tenant(&tenant)).await;
    server.wait_until_drained().await;
    wait_for_log(&server, "albireo history --service demo --sink 'mysql://root:***@").await;
    assert!(!server.log().contains("secret"));
    assert_eq!(fixture.read_values(&format!("{sink} --service {tenant}")), ["1"]);
}

#[test]
fn names_prints_the_destination_of_an_entity() {
    let (fixture, command_line) =
        (CliFixture::new(), "names --service QSG --service-path test --entity Room1 --type Room");
    assert_contains_all(&fixture.run(command_line), &["sqlite", "qsg", "test_Room1_Room"]);
    assert_eq!(
        fixture.run_json_lines(&format!("{command_line} --profile draco --sink {} --format jsonl", mysql::URL)),
        [json!({ "sink": "mysql", "space": "qsg", "destination": "test" })]
    );
    assert_contains_all(
        &fixture.run_expecting_failure("names --service a-b --entity Room1"),
        &["Fiware-Service", "a-b"],
    );
}

#[test]
fn tokens_are_unique_and_absent_from_their_entries() {
    let fixture = CliFixture::new();
    let [[token, entry], [other_token, _]] =
        [(); 2].map(|()| crate::access::generate_token(&fixture, "--service acme,city"));
    assert!(token != other_token && !entry.contains(&token) && entry.ends_with(":acme,city"));
    assert_contains_all(&fixture.run("token"), &["/notify/<token>", ":*"]);
    assert_contains_all(&fixture.run_expecting_failure("token --service a/b"), &["A-Za-z0-9_"]);
}

#[tokio::test]
async fn history_supports_filters_and_three_formats() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    let daily_notifications = (1..=3)
        .map(|day| TestNotification::build_v2(&[build_timed_attr("flow", day, &format!("2026-01-0{day}T00:00:00Z"))]));
    let note = TestNotification::build_entity("Pump2", &[build_attr("note", "Text", json!("=1+1,\n\u{1b}[2J"))]);
    for notification in daily_notifications.chain([note]) {
        post_expecting_ok(&server, &notification.with_tenant("acme")).await;
    }
    server.wait_until_drained().await;

    let read_values = |flags| fixture.read_values(&format!("--service acme {flags}"));
    assert_eq!(read_values("--entity Pump1"), ["1", "2", "3"]);
    assert_eq!(read_values("--attr flow --last 2"), ["2", "3"]);
    assert_eq!(read_values("--from 2026-01-02 --to 2026-01-03"), ["2"]);
    assert_eq!(read_values("--since 1h"), ["=1+1,\n\u{1b}[2J"]);
    assert!(read_values("--type Valve").is_empty());

    assert_contains_all(
        &fixture.run("history --service acme"),
        &["attrValue", "2026-01-01T00:00:00.000Z", r"=1+1,\n\u{1b}[2J"],
    );
    let text = fixture.run("history --service acme --entity Pump2 --format csv");
    let mut rows = csv::Reader::from_reader(text.as_bytes());
    assert_eq!(&rows.headers().unwrap()[7], "attrValue");
    assert_eq!(&rows.records().next().unwrap().unwrap()[7], "'=1+1,\n\u{1b}[2J");
    assert_contains_all(&fixture.run_expecting_failure("history --service city"), &["has no history for service city"]);
    assert_contains_all(&fixture.run_expecting_failure("history --from yesterday"), &["yesterday", "2h"]);
}

#[tokio::test]
async fn commands_do_not_fall_back_to_a_default_sink_that_the_server_does_not_use() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    post_expecting_ok(&server, &build_flow_notification(1)).await;
    server.wait_until_drained().await;
    drop(server);

    let _server = fixture.start_server("--sink sqlite:other?name=archive");
    for command_line in ["history --service acme", "grant acme", "names --entity Pump1", "import -"] {
        assert_contains_all(&fixture.run_expecting_failure(command_line), &["default sink, but archive", "--config"]);
    }
    assert_eq!(fixture.read_values("--service acme --sink sqlite:"), ["1"]);
}

#[tokio::test]
async fn banner_suggests_a_history_command_that_reads_the_servers_sink() {
    for flags in ["", "--data-dir data", "--sink log: --sink sqlite:store"] {
        let fixture = CliFixture::new();
        let server = fixture.start_server(flags);
        post_expecting_ok(&server, &build_flow_notification(777).with_tenant("demo")).await;
        server.wait_until_drained().await;
        wait_for_log(&server, "albireo history").await;
        let log = server.log();
        let command_line = log.lines().find_map(|line| line.strip_prefix("  albireo ")).unwrap();
        assert_contains_all(&fixture.run(command_line), &["Pump1", "777"]);
    }
}
