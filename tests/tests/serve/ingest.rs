//! A notification is either stored as sent, or rejected with a reason and dead-lettered.

use albireo_core::{Destination, dead_letter::DeadLetterPayload, notification::MAX_BODY_BYTES};
use albireo_tests::{
    PipelineHarness, Record, TestNotification, build_attr,
    faults::monitor::list_dead_letters,
    notification::REJECTED_SAMPLES,
    parse_sink,
    process::send_request,
    stores::{
        mysql::{self, MySql},
        sqlite::Sqlite,
    },
    suite::{TestStore, history::assert_stored_as_sent},
};
use itertools::Itertools;

use crate::{
    CliFixture, assert_contains_all, assert_error_response, build_flow_notification, build_large_notification,
    post_expecting_ok,
};

/// Filters out the rows that earlier runs left in a shared server.
fn filter_received_since(start: jiff::Timestamp, rows: Vec<Record>) -> Vec<Record> {
    rows.into_iter().filter(|row| row.get_time("recvTime").unwrap() >= start).collect()
}

async fn assert_reference_case_is_stored<S: TestStore>(fixture: &CliFixture, flags: &str, url: &str) {
    let (server, start_time) = (fixture.start_server(flags), albireo_core::time::now());
    post_expecting_ok(&server, &TestNotification::build_reference()).await;
    server.wait_until_drained().await;
    let destination = Destination { namespace: "qsg".into(), container: None, name: "test_Room1_Room".into() };
    let rows = filter_received_since(start_time, S::default().read(&parse_sink(url).unwrap(), &destination).await);
    let [row] = &rows[..] else { panic!("{rows:?}") };
    let columns = ["fiwareServicePath", "entityId", "entityType", "attrName", "attrType", "attrValue", "attrMd"];
    assert_eq!(
        columns.map(|name| row.get_text(name)),
        ["/test", "Room1", "Room", "temperature", "Float", "30.73", "[]"]
    );
    let received = jiff::Timestamp::from_millisecond(row.get_text("recvTimeTs").parse().unwrap()).unwrap();
    assert_eq!((row.get_text("recvTime"), row.get_time("observedAt")), (format!("{received:.3}"), Some(received)));
}

#[tokio::test]
async fn reference_case_is_stored_in_sqlite_by_default() {
    let fixture = CliFixture::new();
    assert_reference_case_is_stored::<Sqlite>(
        &fixture,
        "",
        &format!("sqlite:{}/albireo-data/sqlite", fixture.path().display()),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn reference_case_is_stored_in_mysql() {
    assert_reference_case_is_stored::<MySql>(&CliFixture::new(), &format!("--sink {}", mysql::URL), mysql::URL).await;
}

async fn assert_every_sample_is_stored<S: TestStore>() {
    let (fixture, store) = (CliFixture::new(), S::default());
    let (url, start_time) = (store.url(""), albireo_core::time::now());
    let (server, harness, samples) = (
        fixture.start_server(&format!("--sink {url}")),
        PipelineHarness::new(&url),
        TestNotification::load_accepted_samples(),
    );
    for sample in &samples {
        post_expecting_ok(&server, sample).await;
    }
    server.wait_until_drained().await;
    let (events, mut records) = (samples.iter().flat_map(|sample| harness.accept(sample)).collect_vec(), Vec::new());
    for destination in harness.resolve_destinations(&events) {
        records.extend(filter_received_since(start_time, store.read(harness.settings(), &destination).await));
    }
    assert_stored_as_sent(&events, records);
    assert!(list_dead_letters(fixture.path()).is_empty());
}

#[tokio::test]
async fn every_sample_is_stored_in_sqlite() {
    assert_every_sample_is_stored::<Sqlite>().await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn every_sample_is_stored_in_mysql() {
    assert_every_sample_is_stored::<MySql>().await;
}

#[tokio::test]
async fn invalid_notifications_are_dead_lettered_and_errors_name_rule_and_value() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    let samples = TestNotification::load_samples("orion-v2")
        .into_iter()
        .filter(|sample| REJECTED_SAMPLES.contains(&&*sample.name));
    let samples = samples.map(|sample| match &*sample.name {
        "custom-headers-rewrite-service" => (sample, ["A-Za-z0-9_", "Open-Data.Santander"]),
        _ => (sample, ["names no entity", "keyValues"]),
    });
    let deeply_nested = "[".repeat(200) + &"]".repeat(200);
    let generated_cases = [
        (build_flow_notification(1).with_tenant(&"s".repeat(51)), ["1 to 50", "sssss"]),
        (build_flow_notification(1).with_header("Fiware-ServicePath", "/a b"), ["Fiware-ServicePath", "/a b"]),
        (build_flow_notification(1).with_header("Fiware-ServicePath", &"/a".repeat(11)), ["10 levels", "/a/a"]),
        (build_flow_notification(1).with_header("NGSILD-Tenant", "a/b"), ["NGSILD-Tenant", "a/b"]),
        (TestNotification::build_entity("Pump(1)", &[]), ["must not hold", "Pump(1)"]),
        (TestNotification::build_entity(&"p".repeat(257), &[]), ["256 characters", "ppppp"]),
        (TestNotification::build_v2(&[build_attr("deep", "Array", deeply_nested)]), ["nests", "128"]),
        (TestNotification::from_body("{\"data\":["), ["JSON", "column 9"]),
        (
            TestNotification::from_body(format!(r#"{{"data":[{}]}}"#, vec!["{}"; 100_001].join(","))),
            ["100000 entities", "100001"],
        ),
        (TestNotification::from_body(""), ["JSON", "column 0"]),
    ];
    let mut cases = samples
        .chain(generated_cases)
        .map(|(notification, fragments)| (notification.body.clone().into_bytes(), notification, fragments))
        .collect_vec();
    cases.push((b"{\"id\":\"a\xF1o\"}".into(), build_flow_notification(1), ["UTF-8", "0xF1"]));
    for (body, notification, fragments) in &cases {
        assert_error_response(
            send_request(server.request("/notify", notification).body(body.clone())).await,
            400,
            fragments,
        );
    }
    for (dead_letter, (body, _, fragments)) in list_dead_letters(fixture.path()).iter().zip_eq(&cases) {
        let DeadLetterPayload::Request(request) = &dead_letter.content else { panic!("{dead_letter:?}") };
        assert_eq!(request.decode().unwrap().1, *body);
        assert_contains_all(&dead_letter.reason, fragments);
    }
    post_expecting_ok(&server, &build_flow_notification(7)).await;
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme"), ["7"]);
}

#[tokio::test]
async fn body_size_limit_is_16_mib() {
    let fixture = CliFixture::new();
    let (server, max_value_bytes) = (fixture.start_server(""), MAX_BODY_BYTES - build_large_notification(0).body.len());
    assert_error_response(
        server.post(&build_large_notification(max_value_bytes + 1)).await,
        413,
        &["16 MiB", "16777217"],
    );
    assert_contains_all(&list_dead_letters(fixture.path())[0].reason, &["16777217"]);
    post_expecting_ok(&server, &build_large_notification(max_value_bytes)).await;
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme").iter().map(String::len).collect_vec(), [max_value_bytes]);
}

#[tokio::test]
async fn notify_and_v2_notify_accept_notifications() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    for (value, path) in ["/notify?subscriptionId=1", "/v2/notify", "/notify/"].into_iter().enumerate() {
        assert_eq!(send_request(server.request(path, &build_flow_notification(value))).await.0, 200);
    }
    assert_error_response(
        send_request(server.request("/notifyx", &build_flow_notification(9))).await,
        404,
        &["/notify"],
    );
    assert_error_response(server.get("/notify").await, 405, &["POST", "GET"]);
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme"), ["0", "1", "2"]);
}
