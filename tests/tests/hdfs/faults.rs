//! Failover, concurrent writers, interrupted uploads, and responses that WebHDFS does not define.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    PipelineHarness, TestNotification, build_attr,
    servers::DedicatedServer,
    stores::hdfs::{Hdfs, NAME_NODE, get_file_path},
    stub::{self, Stub, build_response, forward_request},
    suite::SinkFixture,
    wait_until,
};
use bytes::Bytes;
use http::{Request, Response, header::LOCATION};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{build_flow_notification, get_superuser, parse_csv_rows, store_and_read};

fn build_exception_response(name: &str, message: &str) -> Response<Bytes> {
    build_response(403, json!({ "RemoteException": { "exception": name, "message": message } }).to_string())
}

fn has_operation(request: &Request<Bytes>, operation: &str) -> bool {
    request.uri().query().unwrap().contains(&format!("op={operation}"))
}

fn build_redirect(status: u16, target: &str) -> Response<Bytes> {
    let mut response = build_response(status, "");
    response.headers_mut().insert(LOCATION, target.parse().unwrap());
    response
}

fn build_fixture(hosts: impl std::fmt::Display) -> SinkFixture<Hdfs> {
    SinkFixture {
        harness: PipelineHarness::new(&format!("webhdfs://hdfs:secret-token@{hosts}")),
        ..SinkFixture::new("")
    }
}

/// Returns the `attrValue` of each line of `text` that is a complete record.
fn parse_attr_values(text: &str) -> Vec<u64> {
    text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()?["attrValue"].as_u64()).collect()
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn sink_fails_over_to_the_active_name_node() {
    let (active, standby_responses) = (Arc::new(AtomicUsize::new(2)), Arc::new(AtomicUsize::new(0)));
    let start_name_node = |number| {
        let (active, standby_responses) = (active.clone(), standby_responses.clone());
        Stub::start(move |request| {
            let is_standby = active.load(SeqCst) != number;
            standby_responses.fetch_add(is_standby.into(), SeqCst);
            async move {
                if is_standby {
                    build_exception_response("StandbyException", "")
                } else {
                    forward_request(request, NAME_NODE).await
                }
            }
        })
    };
    let (first, second) = (start_name_node(1).await, start_name_node(2).await);
    // Nothing listens on the first port.
    let fixture = build_fixture(format!("127.0.0.1:24399,{},{}", first.address, second.address));
    store_and_read(&fixture, [build_flow_notification(1)]).await;
    assert_eq!(standby_responses.load(SeqCst), 1);

    active.store(0, SeqCst);
    let event_status = fixture.harness.deliver_once(&fixture.accept([build_flow_notification(9)]), 9).await.remove(0);
    assert!(
        matches!(&event_status, EventStatus::Outage(reason) if reason.contains("no NameNode is active")),
        "{event_status:?}"
    );
    active.store(1, SeqCst);
    assert_eq!(parse_attr_values(&store_and_read(&fixture, [build_flow_notification(2)]).await.1), [1, 2]);
}

#[tokio::test]
async fn denied_encryption_key_is_retried_and_failed_login_is_an_outage() {
    for (message, is_outage) in [("User:hdfs not allowed to do 'DECRYPT_EEK' on 'acme'", false), ("Unauthorized", true)]
    {
        let stub =
            Stub::start(move |_| async move { build_exception_response("AuthorizationException", message) }).await;
        let fixture = build_fixture(stub.address);
        let event_status =
            fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 9).await.remove(0);
        assert!(
            matches!((&event_status, is_outage), (EventStatus::Outage(_), true) | (EventStatus::Retry(_), false)),
            "{event_status:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HDFS"]
async fn concurrent_writers_to_one_file_lose_no_records() {
    let fixture = SinkFixture::<Hdfs>::new("");
    let events = fixture.accept((0..24).map(build_flow_notification));
    let writer = async |writer_events: &[String]| {
        let harness = PipelineHarness::new(&fixture.url);
        for pair in writer_events.chunks(2) {
            harness.store_events(pair).await;
        }
    };
    futures::future::join_all(events.chunks(6).map(writer)).await;
    let (_, text) = store_and_read(&fixture, [build_flow_notification(24)]).await;
    assert_eq!(parse_attr_values(&text).into_iter().sorted().dedup().collect_vec(), (0..25).collect_vec());
    assert_eq!(text.lines().count(), parse_attr_values(&text).len());
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn interrupted_upload_does_not_corrupt_the_next_record() {
    let fixture = SinkFixture::<Hdfs>::new("");
    let (path, first) = store_and_read(&fixture, [build_flow_notification(1)]).await;
    let request = stub::build_client().post(format!("http://{NAME_NODE}/webhdfs/v1{path}?op=APPEND&user.name=hdfs"));
    let target: url::Url = request.send().await.unwrap().headers()[LOCATION].to_str().unwrap().parse().unwrap();
    let mut upload = TcpStream::connect(target.authority()).await.unwrap();
    let head = format!("POST {} HTTP/1.1\r\nHost: x\r\nContent-Length: 999999", &target[url::Position::BeforePath..]);
    upload.write_all(format!("{head}\r\n\r\n{{\"attrValue\":\"{}", "x".repeat(300_000)).as_bytes()).await.unwrap();
    upload.shutdown().await.unwrap();
    let has_grown = async || (get_superuser().status(&path).await["length"] != first.len()).then_some(());
    wait_until("the file contains the partial upload", has_grown).await;

    let (_, text) = store_and_read(&fixture, [build_flow_notification(2)]).await;
    assert_eq!((parse_attr_values(&text), text.lines().count()), (vec![1, 2], 3));
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn append_is_repeated_after_a_concurrent_partial_upload() {
    let should_truncate = Arc::new(AtomicBool::new(true));
    let stub = Stub::start(move |request| {
        let should_truncate = has_operation(&request, "APPEND") && should_truncate.swap(false, SeqCst);
        async move {
            let path = request.uri().path().strip_prefix("/webhdfs/v1").unwrap();
            assert!(!should_truncate || get_superuser().append(path, r#"{"recvTi"#).await);
            forward_request(request, NAME_NODE).await
        }
    })
    .await;
    let fixture = build_fixture(stub.address);
    store_and_read(&fixture, [build_flow_notification(1)]).await;
    assert_eq!(
        parse_attr_values(&store_and_read(&fixture, [build_flow_notification(2), build_flow_notification(3)]).await.1),
        [1, 3, 2, 3]
    );
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn csv_record_truncated_at_any_offset_does_not_corrupt_the_next() {
    let fixture = SinkFixture::<Hdfs>::new("file_format=csv-row");
    let build_note = || TestNotification::build_v2(&[build_attr("note", "Text", r#""a \"b\"\nc""#)]);
    let (path, record) = store_and_read(&fixture, [build_note()]).await;
    let value = record.find("\"a ").unwrap();
    let cut_offsets = (value - 1..value + 12).chain([5, record.len() - 1]).collect_vec();
    for cut_offset in &cut_offsets {
        assert!(get_superuser().append(&path, record[..*cut_offset].to_owned()).await);
        fixture.harness.store_events(&fixture.accept([build_note()])).await;
    }
    let rows = parse_csv_rows(&get_superuser().read(&path).await.unwrap(), b',');
    let (truncated, complete): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.last().unwrap().contains("<torn>"));
    assert_eq!(truncated.len(), cut_offsets.len());
    assert_eq!(complete.iter().map(|row| &row[7]).collect_vec(), vec!["a \"b\"\nc"; cut_offsets.len() + 1]);
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn only_the_redirect_that_webhdfs_defines_is_followed() {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let redirect_target =
        Stub::start(move |_| std::future::ready(build_response(201, counter.fetch_add(1, SeqCst).to_string()))).await;
    let address = redirect_target.address;
    // Each case is the redirected operation, the status, and the target, where `{}` is the request's path and query.
    for (operation, status, target) in [
        ("GETFILESTATUS", 307, "{}"),
        ("MKDIRS", 307, "{}"),
        ("CREATE", 302, "{}"),
        ("CREATE", 307, "/login?op=CREATE&delegation=secret-token"),
        ("CREATE", 307, "/other{}"),
    ] {
        let stub = Stub::start(move |request| async move {
            let target = format!("http://{address}{}", target.replace("{}", &request.uri().to_string()));
            if has_operation(&request, operation) {
                build_redirect(status, &target)
            } else {
                forward_request(request, NAME_NODE).await
            }
        })
        .await;
        let fixture = build_fixture(stub.address);
        let event_status =
            fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 9).await.remove(0);
        assert!(
            matches!(&event_status, EventStatus::Outage(reason) if reason.contains("a redirect")),
            "{operation} {target}: {event_status:?}"
        );
    }
    assert_eq!(request_count.load(SeqCst), 0);
}

/// HttpFS, and a proxy in front of it, redirect to themselves and require the token in both requests.
#[tokio::test]
#[ignore = "needs HDFS"]
async fn token_is_sent_in_both_requests_of_a_write() {
    let stub = Stub::start(|request| async move {
        if request.headers().get("X-Auth-Token").is_none_or(|token| token != "secret-token") {
            return build_response(401, "");
        }
        let second_step = request.uri().query().unwrap().contains("namenoderpcaddress");
        let mut response = forward_request(request, if second_step { "127.0.0.1:19871" } else { NAME_NODE }).await;
        if let Some(target) = response.headers_mut().get_mut(LOCATION).filter(|_| !second_step) {
            *target = target.to_str().unwrap().trim_start_matches("http://127.0.0.1:19871").parse().unwrap();
        }
        response
    })
    .await;
    let fixture = build_fixture(stub.address);
    store_and_read(&fixture, [build_flow_notification(1)]).await;
    assert_eq!(parse_attr_values(&store_and_read(&fixture, [build_flow_notification(2)]).await.1), [1, 2]);
}

#[tokio::test]
async fn exception_class_determines_the_event_status() {
    for (name, message, expected) in [
        ("SafeModeException", "Name node is in safe mode.", "Outage"),
        ("RetriableException", "Namenode is in startup mode", "Outage"),
        ("SecurityException", "Failed to obtain user group information", "Outage"),
        ("IOException", "could only be written to 0 of the 1 minReplication nodes", "Outage"),
        ("AccessControlException", "Permission denied", "Retry"),
        ("DSQuotaExceededException", "The DiskSpace quota is exceeded", "Retry"),
        ("IOException", "Failed to replace a bad datanode", "Retry"),
        ("PathComponentTooLongException", "The maximum path component name limit is exceeded", "DeadLetter"),
    ] {
        let stub = Stub::start(move |_| async move { build_exception_response(name, message) }).await;
        let fixture = build_fixture(stub.address);
        let event_status =
            format!("{:?}", fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 9).await[0]);
        assert!(event_status.starts_with(expected) && event_status.contains(message), "{event_status}");
    }
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn unwritable_file_does_not_block_other_files() {
    let fixture = SinkFixture::<Hdfs>::new("");
    get_superuser().put(&format!("/user/{}/plant/Pump1_Pump/Pump1_Pump.txt", fixture.tenant), "MKDIRS").await;
    let events = fixture.accept([
        build_flow_notification(1),
        TestNotification::build_entity("Pump2", &[build_attr("flow", "Number", 2)]),
    ]);
    let statuses = fixture.harness.deliver_once(&events, 9).await;
    assert!(
        matches!(&statuses[..], [EventStatus::Retry(reason), EventStatus::Stored] if reason.contains("is a directory")),
        "{statuses:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HDFS"]
async fn events_are_retried_until_a_killed_cluster_restarts() {
    let cluster = DedicatedServer::start("hdfs", 24300);
    let fixture = build_fixture("127.0.0.1:24300");
    let events = fixture.accept([build_flow_notification(1), build_flow_notification(2)]);
    fixture.harness.store_events(&events[..1]).await;
    cluster.command("kill");
    assert!(matches!(fixture.harness.deliver_once(&events[1..], 9).await[..], [EventStatus::Outage(_)]));
    cluster.command("start");
    fixture.harness.store_events(&events[1..]).await;

    let file = format!(
        "http://127.0.0.1:24300/webhdfs/v1{}",
        get_file_path(&fixture.harness.resolve_destinations(&events)[0])
    );
    let redirect_response = stub::build_client().get(format!("{file}?op=OPEN&user.name=hdfs")).send().await.unwrap();
    let read = stub::build_client().get(redirect_response.headers()[LOCATION].to_str().unwrap()).send().await.unwrap();
    assert_eq!(parse_attr_values(&read.text().await.unwrap()), [1, 2]);
}
