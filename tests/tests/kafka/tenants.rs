//! Sinks that serve one tenant each, in one server.

use albireo_tests::{
    PipelineHarness, generate_unique_name,
    process::Server,
    stores::{dynamodb::DynamoDb, kafka::Kafka},
    suite::TestStore,
};
use itertools::Itertools;

use crate::build_flow_notification;

async fn assert_each_tenant_uses_its_sink<B: TestStore>() {
    let (store, tenants) = (B::default(), [generate_unique_name("t"), generate_unique_name("t")]);
    let urls = tenants.each_ref().map(|tenant| format!("{}&name={tenant}", store.url(tenant)));
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(directory.path(), &["--sink", &urls[0], "--sink", &urls[1]]);
    for (value, tenant) in tenants.iter().enumerate() {
        assert_eq!(server.post(&build_flow_notification(value).with_tenant(tenant)).await.0, 200);
    }
    let (status, body) = server.post(&build_flow_notification(9).with_tenant("stranger")).await;
    assert!(status == 400 && body.contains("no sink serves"), "{status} {body}");
    server.wait_until_drained().await;

    for (value, (tenant, url)) in tenants.iter().zip(&urls).enumerate() {
        let harness = PipelineHarness::new(url);
        let records = store
            .read(
                harness.settings(),
                &harness.resolve_destinations(&harness.accept(&build_flow_notification(0).with_tenant(tenant)))[0],
            )
            .await;
        assert_eq!(records.iter().map(|record| record.get_text("attrValue")).collect_vec(), [value.to_string()]);
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn two_tenants_get_a_kafka_sink_each() {
    assert_each_tenant_uses_its_sink::<Kafka>().await;
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn two_tenants_get_a_dynamodb_sink_each() {
    assert_each_tenant_uses_its_sink::<DynamoDb>().await;
}
