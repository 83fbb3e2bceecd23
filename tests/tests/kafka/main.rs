//! The Kafka sink, against a real broker.

mod access;
mod faults;
mod messages;
mod msk;
mod tenants;

use albireo_core::pipeline::EventStatus;
use albireo_tests::{PipelineHarness, TestNotification, build_attr, open_pipeline, stores::kafka::Kafka};

type SinkFixture = albireo_tests::suite::SinkFixture<Kafka>;

albireo_tests::suite!(#[ignore = "needs Kafka"] Kafka: history);

fn build_flow_notification(value: usize) -> TestNotification {
    TestNotification::build_v2(&[build_attr("flow", "Number", value)])
}

/// Delivers one event of the sink's tenant once, and returns its status.
async fn deliver_one_event(url: &str) -> EventStatus {
    let harness = PipelineHarness::new(url);
    harness
        .deliver_once(
            &harness.accept(
                &build_flow_notification(1).with_tenant(harness.settings().tenant.as_ref().unwrap().name.as_ref()),
            ),
            0,
        )
        .await
        .remove(0)
}

/// Asserts that an event of the sink's tenant is stored, allowing retries.
async fn assert_stores(url: &str) {
    let harness = PipelineHarness::new(url);
    harness
        .store(&[build_flow_notification(1).with_tenant(harness.settings().tenant.as_ref().unwrap().name.as_ref())])
        .await;
}

async fn expect_outage(url: &str) -> String {
    match deliver_one_event(url).await {
        EventStatus::Outage(reason) => reason.to_string(),
        other => panic!("expected an outage from {url}, got {other:?}"),
    }
}

#[tokio::test]
async fn invalid_settings_fail_at_startup() {
    for (url, expected_error) in [
        ("kafka://127.0.0.1:1", "serves only one"),
        ("kafka://?tenant=a", "name the brokers"),
        ("kafka://127.0.0.1:1/topic?tenant=a", "name the brokers"),
        ("kafka://me@127.0.0.1:1?tenant=a", "both a user and a password"),
        ("kafka://me:pw@127.0.0.1:1?tenant=a&sasl_mechanism=none", "plain or scram"),
        ("kafka://127.0.0.1:1?tenant=a&ssl_ca=/no/such.pem", "cannot read ssl_ca"),
        ("kafka://127.0.0.1:1?tenant=a&partitions=0", "partitions"),
        ("kafka://127.0.0.1:1?tenant=a&attr_persistence=column", "no column mode"),
        ("kafka://127.0.0.1:1?tenant=a&retention=1d", "no retention"),
        ("msk:my-cluster?tenant=a", "cluster's ARN"),
    ] {
        let error = open_pipeline(url).err().unwrap();
        assert!(format!("{error:#}").contains(expected_error), "{url}: {error:#}");
    }
}
