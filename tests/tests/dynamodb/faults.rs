//! Faults that the emulator never produces, injected by a stub in front of it.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    TestNotification, build_attr,
    stores::dynamodb::get_emulator_address,
    stub::{Stub, build_response, forward_request},
    suite::history::assert_stored_as_sent,
};
use bytes::Bytes;
use http::{Request, Response, header};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{SinkFixture, build_flow_notification};

/// Starts a stub that routes requests for `operation` to `handler`, and all others to the emulator.
async fn intercept_operation<F>(
    operation: &'static str,
    handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
) -> (SinkFixture, Stub)
where
    F: Future<Output = Response<Bytes>> + Send + 'static,
{
    let stub =
        Stub::start(move |request| match request.headers()["x-amz-target"].to_str().unwrap().ends_with(operation) {
            true => futures::future::Either::Left(handler(request)),
            false => futures::future::Either::Right(forward_to_emulator(request)),
        });
    let stub = stub.await;
    (SinkFixture::new(&format!("endpoint=http://{}", stub.address)), stub)
}

async fn forward_to_emulator(request: Request<Bytes>) -> Response<Bytes> {
    forward_request(request, &get_emulator_address()).await
}

/// Stores the first `max_items` items of `request`, and reports the rest as unprocessed. Returns the request's item
/// count and the response.
fn process_partially(max_items: usize, mut request: Request<Bytes>) -> (usize, impl Future<Output = Response<Bytes>>) {
    let mut body: Value = serde_json::from_slice(request.body()).unwrap();
    let (table, items) = body["RequestItems"].as_object_mut().unwrap().iter_mut().next().unwrap();
    let items = items.as_array_mut().unwrap();
    let item_count = items.len();
    let unprocessed = json!({ "UnprocessedItems": { table: items.split_off(item_count.min(max_items)) } });
    request.headers_mut().remove(header::CONTENT_LENGTH);
    (item_count, async move {
        assert_eq!(forward_to_emulator(request.map(|_| body.to_string().into())).await.status(), 200);
        build_response(200, unprocessed.to_string())
    })
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn requests_are_split_and_unprocessed_items_are_resent() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let recorded_sizes = sizes.clone();
    let process_ten = move |request| {
        let (size, response) = process_partially(10, request);
        recorded_sizes.lock().push(size);
        response
    };
    let (fixture, _stub) = intercept_operation("BatchWriteItem", process_ten).await;
    let events = fixture.accept([TestNotification::build_v2(
        &(0..30).map(|n| build_attr(&format!("a{n}"), "Number", n)).collect_vec(),
    )]);
    assert_eq!(fixture.harness.deliver_once(&events, 0).await, [EventStatus::Stored]);
    assert_stored_as_sent(&events, fixture.read(&events).await);
    assert_eq!(sizes.lock().iter().copied().sorted().collect_vec(), [5, 5, 15, 25]);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn persistently_unprocessed_items_are_retried() {
    let process_none = async |request: Request<Bytes>| {
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        build_response(200, json!({ "UnprocessedItems": body["RequestItems"] }).to_string())
    };
    let (fixture, _stub) = intercept_operation("BatchWriteItem", process_none).await;
    let statuses = fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 99).await;
    assert!(matches!(&statuses[0], EventStatus::Retry(reason) if reason.contains("write capacity")), "{statuses:?}");
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn throttled_write_acknowledges_the_stored_events() {
    let (fixture, _stub) = intercept_operation("BatchWriteItem", |request| process_partially(1, request).1).await;
    let build_wide_notification = |value| {
        TestNotification::build_v2(&(0..7).map(|n| build_attr(&format!("a{n}"), "Number", value)).collect_vec())
    };
    let events = fixture.accept((0..200).map(build_wide_notification));
    let statuses = fixture.harness.deliver_once(&events, 0).await;
    assert!(matches!(statuses[..], [EventStatus::Stored, .., EventStatus::Retry(_)]), "{statuses:?}");
    let stored = statuses.iter().filter(|event_status| **event_status == EventStatus::Stored).count();
    let mut records = fixture.read(&events).await;
    records.retain(|record| record.get_text("attrValue").parse::<usize>().unwrap() < stored);
    assert_stored_as_sent(&events[..stored], records);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn only_events_from_the_throttled_request_onwards_are_retried() {
    let throttle = async |request: Request<Bytes>| match str::from_utf8(request.body()).unwrap().contains("late") {
        true => build_response(
            400,
            r#"{"__type":"com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}"#,
        ),
        false => forward_to_emulator(request).await,
    };
    let (fixture, _stub) = intercept_operation("BatchWriteItem", throttle).await;
    let events = fixture.accept(
        (0..30).map(build_flow_notification).chain([TestNotification::build_v2(&[build_attr("late", "Number", 1)])]),
    );
    let statuses = fixture.harness.deliver_once(&events, 0).await;
    assert_eq!(statuses[..25], vec![EventStatus::Stored; 25]);
    assert!(statuses[25..].iter().all(|event_status| matches!(event_status, EventStatus::Retry(_))), "{statuses:?}");
    assert_stored_as_sent(&events[..25], fixture.read(&events).await);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn new_table_is_polled_until_active() {
    let describe_count = Arc::new(AtomicUsize::new(0));
    let count = describe_count.clone();
    let delay_activation = move |request| {
        let is_creating = count.fetch_add(1, Ordering::Relaxed) < 3;
        async move {
            let response = forward_to_emulator(request).await;
            let body = String::from_utf8_lossy(response.body())
                .replace("ACTIVE", if is_creating { "CREATING" } else { "ACTIVE" });
            build_response(response.status().as_u16(), body)
        }
    };
    let (fixture, _stub) = intercept_operation("DescribeTable", delay_activation).await;
    assert_eq!(
        fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 0).await,
        [EventStatus::Stored]
    );
    assert_eq!(describe_count.load(Ordering::Relaxed), 4);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn error_code_determines_the_event_status() {
    type Expected = fn(Arc<str>) -> EventStatus;
    let cases: [(u16, &str, Expected); 6] = [
        (400, "ValidationException", EventStatus::DeadLetter),
        (400, "AccessDeniedException", EventStatus::Retry),
        (400, "ProvisionedThroughputExceededException", EventStatus::Retry),
        (400, "InvalidSignatureException", EventStatus::Outage),
        (400, "UnrecognizedClientException", EventStatus::Outage),
        (500, "InternalServerError", EventStatus::Outage),
    ];
    let run = async |(status, code, expected): (u16, &'static str, Expected)| {
        let error =
            json!({ "__type": format!("com.amazonaws.dynamodb.v20120810#{code}"), "message": "why\nthe token" });
        let (fixture, _stub) = intercept_operation("BatchWriteItem", move |_| {
            std::future::ready(build_response(status, error.to_string()))
        })
        .await;
        let event_status =
            fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 99).await.remove(0);
        let (EventStatus::DeadLetter(reason) | EventStatus::Retry(reason) | EventStatus::Outage(reason)) =
            &event_status
        else {
            panic!("unexpected status for {code}: {event_status:?}");
        };
        assert!(reason.ends_with(&format!("{code}: why")), "{reason}");
        assert_eq!(event_status, expected(reason.clone()));
    };
    futures::future::join_all(cases.map(run)).await;
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn disabled_kms_key_is_retried() {
    let error = json!({ "__type": "ValidationException", "message": "KMS key disabled error: the key is disabled" });
    let (fixture, _stub) =
        intercept_operation("BatchWriteItem", move |_| std::future::ready(build_response(400, error.to_string())))
            .await;
    let statuses = fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 99).await;
    assert!(matches!(&statuses[0], EventStatus::Retry(reason) if reason.contains("KMS")), "{statuses:?}");
}
