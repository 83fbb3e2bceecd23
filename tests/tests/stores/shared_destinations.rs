//! Single-tenant sinks in separate processes that resolve the same destination.

use albireo_tests::{
    PipelineHarness, TestNotification, build_attr, generate_unique_name,
    stores::{dynamodb::DynamoDb, kafka::Kafka},
    suite::{SinkFixture, TestStore},
};

use crate::{assert_error_contains, build_flow, get_retry_reason, run_albireo};

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topic_of_another_tenant_is_never_written_to() {
    let mut owner = SinkFixture::<Kafka>::new("partitions=3");
    assert_eq!(owner.store([build_flow()]).await.len(), 1);
    let tenant = format!("{}_plant", owner.tenant);
    let url = Kafka.url(&tenant);
    let other = SinkFixture { harness: PipelineHarness::new(&url), backend: Kafka, tenant, url };
    let reason = get_retry_reason(&other, build_flow().with_header("Fiware-ServicePath", "/")).await;
    assert!(reason.contains(&format!("messages of tenant {};", owner.tenant)), "{reason}");

    assert_eq!(other.store([build_flow()]).await.len(), 1);
    owner.harness = PipelineHarness::new(&owner.url);
    assert_eq!(owner.store([build_flow()]).await.len(), 2);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn a_table_of_another_tenant_is_never_written_to() {
    for options in ["profile=draco".to_owned(), format!("table={}", generate_unique_name("shared"))] {
        let (mut owner, other) = (SinkFixture::<DynamoDb>::new(&options), SinkFixture::<DynamoDb>::new(&options));
        let entity_id = generate_unique_name("Pump");
        let build_notification = || TestNotification::build_entity(&entity_id, &[build_attr("flow", "Number", 1)]);
        owner.store([build_notification()]).await;
        let expected = format!("belongs to tenant {}", owner.tenant);
        assert!(get_retry_reason(&other, build_notification()).await.contains(&expected));
        if options.starts_with("table") {
            assert_error_contains(run_albireo(&["check", "--sink", &other.url]).await, &expected);
        }
        owner.harness = PipelineHarness::new(&owner.url);
        owner.store([build_notification()]).await;
    }
}
