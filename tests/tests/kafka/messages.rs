//! Message contents, topic names and partitioning.

use albireo_core::{Event, time};
use albireo_tests::{
    PipelineHarness, TestNotification, build_attr, generate_unique_name,
    stores::kafka::{BROKER, Kafka, Message},
};
use itertools::Itertools;

use crate::{SinkFixture, build_flow_notification};

/// Stores `notification` with a fixed reception time. Returns its topic and message, with the tenant replaced by `T`
/// and the event id by `ID`.
async fn store_and_consume(options: &str, notification: TestNotification) -> (String, Message) {
    let fixture = SinkFixture::new(options);
    let events = fixture
        .harness
        .accept_at(&notification.with_tenant(&fixture.tenant), time::parse("2024-03-05T07:08:09.123Z").unwrap());
    fixture.harness.store_events(&events).await;
    let topic = fixture.harness.resolve_destinations(&events).remove(0).name;
    let mut message = Kafka::read_messages(BROKER, &topic).await.into_iter().exactly_one().unwrap();
    let id = Event::parse(&events[0]).unwrap().id.to_string();
    for text in message.headers.values_mut().chain([&mut message.value]) {
        *text = text.replace(&fixture.tenant, "T").replace(&id, "ID");
    }
    (topic.replace(&fixture.tenant, "T"), message)
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_message_has_a_key_headers_and_the_whole_entity() {
    let (topic, message) =
        store_and_consume("", TestNotification::build_v2(&[build_attr("flow", "Number", "21.50")])).await;
    assert_eq!((&*topic, &*message.key), ("T_plant", "/plant;Pump;Pump1"));
    assert_eq!(format!("{:?}", message.headers), r#"{"eventId": "ID", "fiwareServicePath": "/plant", "tenant": "T"}"#);
    let expected = r#"{"eventId":"ID","tenant":"T","recvTimeTs":1709622489123,"recvTime":"2024-03-05T07:08:09.123Z",
        "fiwareServicePath":"/plant","entityId":"Pump1","entityType":"Pump","attributes":[{"attrName":"flow",
        "attrType":"Number","attrValue":21.50,"attrMd":[],"observedAt":"2024-03-05T07:08:09.123Z"}]}"#;
    assert_eq!(message.value, expected.split_whitespace().join(""));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_cygnus_profile_writes_cygnus_messages() {
    let flow = r#""flow":{"type":"Number","value":21.50,"metadata":{"acc":{"type":"Number","value":0.8}}}"#;
    let attrs = [
        flow.into(),
        build_attr("cfg", "Any", r#"{"a": [null, {"b": null}], "c": "<a&b='c'>"}"#),
        build_attr("no", "None", "null"),
    ];
    let (topic, message) = store_and_consume("profile=cygnus", TestNotification::build_v2(&attrs)).await;
    assert_eq!(topic, "Txffffx002fplantxffffPump1xffffPump");
    let expected = r#"{"headers":[{"fiware-service":"T"},{"fiware-servicePath":"/plant"},{"timestamp":1709622489123}],
        "body":{"attributes":[
        {"name":"flow","type":"Number","value":21.50,"metadatas":[{"name":"acc","type":"Number","value":0.8}]},
        {"name":"cfg","type":"Any","value":{"a":[null,{}],"c":"\u003ca\u0026b\u003d\u0027c\u0027\u003e"},"metadatas":[]},
        {"name":"no","type":"None","metadatas":[]}],"type":"Pump","id":"Pump1"}}"#;
    assert_eq!(message.value, expected.split_whitespace().join(""));

    let legacy =
        r#"{"contextResponses":[{"contextElement":{"id":"P","type":"Pump","isPattern":"false","attributes":[]}}]}"#;
    let (_, message) = store_and_consume("profile=cygnus", TestNotification::from_body(legacy)).await;
    assert!(message.value.ends_with(r#"{"attributes":[],"type":"Pump","isPattern":"false","id":"P"}}"#), "{message:?}");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topic_name_is_valid_and_follows_enable_lowercase() {
    let build_pump = |id: &str| TestNotification::build_entity(id, &[build_attr("flow", "Number", 1)]);
    assert_eq!(
        store_and_consume("data_model=by-entity", build_pump("North:Pump1")).await.0,
        "T_plant_North_Pump1_Pump"
    );
    assert_eq!(
        store_and_consume("data_model=by-entity&enable_lowercase=true", build_pump("North:Pump1")).await.0,
        "T_plant_north_pump1_pump"
    );
    for options in ["data_model=by-entity", "profile=cygnus"] {
        let (topic, message) = store_and_consume(options, build_pump(&"North:".repeat(42))).await;
        assert!(topic.contains("North") && message.key.ends_with(&"North:".repeat(42)), "{topic}");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn messages_of_an_entity_are_ordered_in_one_partition() {
    let fixture = SinkFixture::new("partitions=4&compression=zstd");
    // A new partition may reject its first batch, which is then stored after the second.
    for values in [0..20, 20..200] {
        fixture
            .store(
                values.map(|n| {
                    TestNotification::build_entity(&format!("P{}", n % 20), &[build_attr("flow", "Number", n)])
                }),
            )
            .await;
    }
    let messages = Kafka::read_messages(BROKER, &format!("{}_plant", fixture.tenant)).await;
    assert_eq!((messages.len(), messages.iter().map(|message| message.partition).unique().count()), (200, 4));
    for entity_messages in messages.iter().into_group_map_by(|message| &message.key).into_values() {
        assert!(entity_messages.iter().map(|message| message.partition).all_equal());
        assert!(
            entity_messages
                .iter()
                .map(|message| message.records()[0].get_text("attrValue").parse::<u32>().unwrap())
                .is_sorted()
        );
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_delivery_may_be_larger_than_the_producers_queue() {
    let blob = build_attr("blob", "Text", format!("{:?}", "x".repeat(3 << 20)));
    let records = SinkFixture::new("").store(vec![TestNotification::build_v2(&[blob]); 9]).await;
    assert_eq!(records.iter().map(|record| record.get_text("attrValue").len()).collect_vec(), [3 << 20; 9]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn cygnus_naming_separates_tenants_whose_standard_topics_collide() {
    let tenant_prefix = generate_unique_name("t");
    for (tenant, path) in [(tenant_prefix.clone(), "/b"), (format!("{tenant_prefix}_b"), "/")] {
        let harness = PipelineHarness::new(&format!("kafka://{BROKER}?tenant={tenant}&naming=cygnus"));
        let notification = build_flow_notification(1).with_tenant(&tenant).with_header("Fiware-ServicePath", path);
        let topic = harness.resolve_destinations(&harness.store(&[notification]).await).remove(0).name;
        let messages = Kafka::read_messages(BROKER, &topic).await;
        assert_eq!(messages.iter().map(|message| &message.headers["tenant"]).collect_vec(), [&tenant]);
    }
}
