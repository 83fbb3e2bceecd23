//! Scenarios for `retention`.

use albireo_core::time;
use jiff::SignedDuration;

use super::{SinkFixture, TestStore, with_options};
use crate::{PipelineHarness, TestNotification, build_attr, generate_unique_name, notification::build_timed_attr};

/// A restarted sink runs the maintenance, so it must find tables that it has not written to since it started.
pub async fn only_expired_records_of_this_sink_are_deleted<B: TestStore>() {
    let fixture = SinkFixture::<B>::new(&format!("name={}&retention=90d", generate_unique_name("keeper")));
    let other_sink = PipelineHarness::new(&with_options(
        &fixture.backend.url(&fixture.tenant),
        &format!("name={}", generate_unique_name("stranger")),
    ));
    let days_ago = |days: i64| time::now() - SignedDuration::from_hours(24 * days);
    let notification =
        |value| TestNotification::build_v2(&[build_attr("flow", "Number", value)]).with_tenant(&fixture.tenant);
    let late_notification =
        TestNotification::build_v2(&[build_timed_attr("flow", 3, "2020-01-01T00:00:00Z")]).with_tenant(&fixture.tenant);
    let managed_events = [(notification(1), 91), (notification(2), 89), (late_notification, 0)]
        .map(|(notification, age)| fixture.harness.accept_at(&notification, days_ago(age)))
        .concat();
    let other_events =
        other_sink.accept_at(&notification(4).with_header("Fiware-ServicePath", "/other"), days_ago(400));
    fixture.harness.store_events(&managed_events).await;
    other_sink.store_events(&other_events).await;

    other_sink.pipeline.run_maintenance(None).await.unwrap();
    PipelineHarness::new(&fixture.url).pipeline.run_maintenance(None).await.unwrap();
    let mut remaining_values: Vec<String> = fixture
        .read(&[managed_events, other_events].concat())
        .await
        .iter()
        .map(|record| record.get_text("attrValue"))
        .collect();
    remaining_values.sort();
    assert_eq!(remaining_values, ["2", "3", "4"]);
}
