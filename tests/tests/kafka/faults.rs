//! Topic and broker failures.

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    PipelineHarness, TestNotification, build_attr,
    faults::proxy::Proxy,
    servers::DedicatedServer,
    stores::kafka::{BROKER, Kafka},
    wait_until,
};
use itertools::Itertools;
use rdkafka::{
    admin::{AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    mocking::MockCluster,
    types::{RDKafkaApiKey, RDKafkaRespErr},
};

use crate::{SinkFixture, build_flow_notification, deliver_one_event, expect_outage};

async fn create_topic(topic: NewTopic<'_>) {
    Kafka::create_admin_client().create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topic_name_collision_dead_letters_only_that_topics_events() {
    let fixture = SinkFixture::new("");
    create_topic(NewTopic::new(&format!("{}.plant", fixture.tenant), 1, TopicReplication::Fixed(1))).await;
    let events = fixture
        .accept([build_flow_notification(1), build_flow_notification(2).with_header("Fiware-ServicePath", "/yard")]);
    let statuses = fixture.harness.deliver(&events).await;
    assert!(
        matches!(&statuses[..], [EventStatus::DeadLetter(reason), EventStatus::Stored] if reason.contains(". and _")),
        "{statuses:?}"
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn failed_topic_creation_is_retried() {
    let event_status = deliver_one_event(&SinkFixture::new("replication_factor=3").url).await;
    assert!(
        matches!(&event_status, EventStatus::Retry(reason) if reason.contains("replication_factor")),
        "{event_status:?}"
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn deleted_topic_is_recreated() {
    let fixture = SinkFixture::new("");
    fixture.store([build_flow_notification(1)]).await;
    Kafka::delete_topic(BROKER, &format!("{}_plant", fixture.tenant)).await;
    let events = fixture.accept([build_flow_notification(2)]);
    assert_eq!(fixture.harness.deliver_once(&events, 0).await, [EventStatus::Stored]);
    assert_eq!(fixture.read(&events).await.iter().map(|record| record.get_text("attrValue")).collect_vec(), ["2"]);
}

/// The broker accepts a producer's second batch although it rejected the first, and librdkafka then reports both as
/// stored.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn rejected_first_batch_is_not_acknowledged_by_the_second() {
    let (fixture, proxy) = (SinkFixture::new("compression=none"), Proxy::start(19092).await);
    let large = TestNotification::build_v2(&[build_attr("blob", "Text", format!("{:?}", "fragile ".repeat(120_000)))]);
    let events = fixture.accept([large, build_flow_notification(1)]);
    proxy.corrupt_next_request("fragile");
    PipelineHarness::new(&proxy.rewrite_url(&fixture.url)).store_events(&events).await;
    assert!(proxy.has_corrupted_request());
    let stored =
        fixture.read(&events).await.iter().map(|record| record.get_text("attrName")).sorted().dedup().collect_vec();
    assert_eq!(stored, ["blob", "flow"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_new_topic_with_one_replica_is_flushed_at_each_write() {
    let fixture = SinkFixture::new("");
    fixture.store([build_flow_notification(1)]).await;
    let topic = format!("{}_plant", fixture.tenant);
    let get_flush_setting = async || {
        let described = Kafka::create_admin_client()
            .describe_configs([&ResourceSpecifier::Topic(&topic)], &AdminOptions::new())
            .await;
        described.unwrap().remove(0).unwrap().get("flush.messages")?.value.clone().filter(|interval| interval == "1")
    };
    wait_until("the topic has flush.messages=1", get_flush_setting).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn oversized_batch_dead_letters_only_oversized_messages() {
    let fixture = SinkFixture::new("compression=none");
    let topic = format!("{}_plant", fixture.tenant);
    create_topic(NewTopic::new(&topic, 1, TopicReplication::Fixed(1)).set("max.message.bytes", "4000")).await;
    let large = TestNotification::build_v2(&[build_attr("blob", "Text", format!("{:?}", "x".repeat(4000)))]);
    let statuses =
        fixture.harness.deliver(&fixture.accept([large].into_iter().chain((0..30).map(build_flow_notification)))).await;
    assert!(
        matches!(&statuses[0], EventStatus::DeadLetter(reason) if reason.contains("max.message.bytes")),
        "{statuses:?}"
    );
    assert_eq!(statuses[1..], vec![EventStatus::Stored; 30]);
    assert_eq!(Kafka::read_messages(BROKER, &topic).await.len(), 30);
}

/// The test broker has no ACLs, so librdkafka's mock cluster returns the authorisation error.
#[tokio::test]
async fn topic_authorisation_failure_is_retried() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("acme_plant", 1, 1).unwrap();
    cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED]);
    let harness = PipelineHarness::new(&format!("kafka://{}?tenant=acme", cluster.bootstrap_servers()));
    let events = harness.accept(&build_flow_notification(1).with_tenant("acme"));
    let statuses = harness.deliver_once(&events, 99).await;
    assert!(matches!(&statuses[0], EventStatus::Retry(reason) if reason.contains("Write")), "{statuses:?}");
    harness.store_events(&events).await;
}

#[tokio::test]
async fn bisect_timeout_retries_the_unresolved_events() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("acme_plant", 1, 1).unwrap();
    cluster.broker_round_trip_time(1, std::time::Duration::from_millis(100)).unwrap();
    cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE; 4000]);
    let harness = PipelineHarness::new(&format!("kafka://{}?tenant=acme", cluster.bootstrap_servers()));
    let events =
        (0..800).flat_map(|value| harness.accept(&build_flow_notification(value).with_tenant("acme"))).collect_vec();
    let statuses = harness.deliver_once(&events, 0).await;
    assert!(
        matches!(statuses[..], [EventStatus::DeadLetter(_), .., EventStatus::Retry(_)]),
        "{:?}",
        statuses.iter().max()
    );
}

#[tokio::test]
async fn leaderless_topic_does_not_block_other_topics() {
    let cluster = MockCluster::new(1).unwrap();
    ["acme_plant", "acme_yard"].into_iter().for_each(|topic| cluster.create_topic(topic, 1, 1).unwrap());
    cluster.partition_leader("acme_plant", 0, None).unwrap();
    let harness = PipelineHarness::new(&format!("kafka://{}?tenant=acme", cluster.bootstrap_servers()));
    let events = ["/plant", "/yard"]
        .map(|path| {
            harness.accept(&build_flow_notification(1).with_tenant("acme").with_header("Fiware-ServicePath", path))
        })
        .concat();
    let statuses = harness.deliver_once(&events, 99).await;
    assert!(
        matches!(&statuses[..], [EventStatus::Retry(reason), EventStatus::Stored] if reason.contains("no leader")),
        "{statuses:?}"
    );
}

#[tokio::test]
async fn unreachable_broker_is_an_outage() {
    let reason = expect_outage("kafka://127.0.0.1:24490?tenant=acme").await;
    assert!(reason.contains("Connection refused"), "{reason}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn no_event_is_acknowledged_while_the_broker_is_down() {
    let server = DedicatedServer::start("kafka", 24400);
    let harness = PipelineHarness::new("kafka://127.0.0.1:24400?tenant=acme");
    harness.store(&[build_flow_notification(1).with_tenant("acme")]).await;
    server.command("stop");
    let events = harness.accept(&build_flow_notification(2).with_tenant("acme"));
    let statuses = harness.deliver_once(&events, 99).await;
    assert!(matches!(&statuses[0], EventStatus::Outage(_)), "{statuses:?}");

    server.command("start");
    harness.store_events(&events).await;
    let messages = Kafka::read_messages("127.0.0.1:24400", "acme_plant").await;
    assert_eq!(messages.iter().map(|message| message.records()[0].get_text("attrValue")).collect_vec(), ["1", "2"]);
}
