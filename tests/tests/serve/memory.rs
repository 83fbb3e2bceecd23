//! Checks the memory bound in `docs/operations.md` against worst-case bodies.

use albireo_core::notification::MAX_BODY_BYTES;
use albireo_tests::{
    TestNotification,
    faults::{
        block_sqlite_sink,
        monitor::{get_metric, get_peak_memory_mib},
    },
    generate_incompressible_text,
};
use futures::future::join_all;
use itertools::Itertools;

use crate::{CliFixture, assert_error_response, build_large_notification};

const MAX_MEMORY_MIB: u64 = 300;

/// Sends `notification` in `request_count` concurrent requests while the sink is down, so that it rereads its events on
/// every retry.
async fn assert_memory_is_bounded(request_count: usize, notification: TestNotification, expected_status: u16) {
    assert!(
        (MAX_BODY_BYTES / 10 * 9..=MAX_BODY_BYTES).contains(&notification.body.len()),
        "{}",
        notification.body.len()
    );
    let fixture = CliFixture::new();
    let _blocker = block_sqlite_sink(fixture.path(), "store");
    let server = fixture.start_server("--sink sqlite:store");
    for (status, body) in join_all((0..request_count).map(|_| server.post(&notification))).await {
        assert_eq!(status, expected_status, "{body}");
    }
    let queued_count = if expected_status == 200 { request_count } else { 0 };
    assert_eq!(get_metric(&server, "albireo_backlog_events", &[]).await, queued_count as f64);
    println!("peak memory: {} MiB", get_peak_memory_mib(&server));
    assert!(get_peak_memory_mib(&server) <= MAX_MEMORY_MIB, "{} MiB", get_peak_memory_mib(&server));
}

fn build_attrs(count: usize) -> String {
    (0..count).map(|n| format!(r#""{n:x}":1"#)).join(",")
}

/// The total size of the bodies exceeds the bound.
#[tokio::test(flavor = "multi_thread")]
async fn memory_is_bounded_for_max_size_values() {
    assert_memory_is_bounded(20, build_large_notification(MAX_BODY_BYTES - 1000), 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_is_bounded_for_max_attribute_count() {
    let body =
        format!(r#"{{"id":"a",{},"rest":"{}"}}"#, build_attrs(399_000), generate_incompressible_text(12_000_000));
    assert_memory_is_bounded(5, TestNotification::from_body(body), 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_is_bounded_when_rejecting_too_many_attributes() {
    assert_memory_is_bounded(
        5,
        TestNotification::from_body(format!(r#"{{"id":"a",{}}}"#, build_attrs(1_600_000))),
        400,
    )
    .await;
}

#[tokio::test]
async fn memory_is_bounded_for_long_name_with_many_instances() {
    let instances = vec![r#"{"value":1}"#; 200_000].join(",");
    let notification = TestNotification::build_ld(&[format!(r#""\/{}":[{instances}]"#, "n".repeat(2000))]);
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    let response = server.post(&notification).await;
    println!("peak memory: {} MiB", get_peak_memory_mib(&server));
    assert!(get_peak_memory_mib(&server) <= MAX_MEMORY_MIB, "{} MiB", get_peak_memory_mib(&server));
    assert_error_response(response, 400, &["repeat its names"]);
}
