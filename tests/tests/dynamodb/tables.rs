//! Existing tables, dropped tables and TTL.

use albireo_core::{pipeline::EventStatus, time};
use albireo_tests::{TestNotification, build_attr, generate_unique_name, stores::dynamodb::DynamoDb};
use aws_sdk_dynamodb::types::{
    AttributeDefinition, BillingMode, KeySchemaElement, KeyType, TimeToLiveSpecification, TimeToLiveStatus,
};

use crate::{SinkFixture, build_flow_notification, get_table_name};

/// Creates `table`. Each element of `keys` is an attribute name and its type.
async fn create_table(table: &str, keys: &[(&str, &str)]) {
    let mut request =
        DynamoDb::connect().await.create_table().table_name(table).billing_mode(BillingMode::PayPerRequest);
    for (&(name, attribute_type), key_type) in keys.iter().zip([KeyType::Hash, KeyType::Range]) {
        request = request
            .key_schema(KeySchemaElement::builder().attribute_name(name).key_type(key_type).build().unwrap())
            .attribute_definitions(
                AttributeDefinition::builder()
                    .attribute_name(name)
                    .attribute_type(attribute_type.into())
                    .build()
                    .unwrap(),
            );
    }
    request.send().await.unwrap();
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn existing_table_is_written_with_its_key_schema() {
    let key_schemas: [&[_]; 5] = [
        &[("pk", "S"), ("sk", "S")],
        &[("ID", "N")],
        &[("id", "S")],
        &[("p", "N"), ("s", "B")],
        &[("entityId", "S"), ("at", "N")],
    ];
    for keys in key_schemas {
        let table = generate_unique_name("history.");
        create_table(&table, keys).await;
        let fixture = SinkFixture::new(&format!("table={table}"));
        let events = fixture.accept([
            TestNotification::build_v2(&[build_attr("a", "Number", 1), build_attr("b", "Number", 2)]),
            build_flow_notification(3),
        ]);
        fixture.harness.store_events(&events).await;
        fixture.harness.store_events(&events).await;
        let items = DynamoDb::read_items(&table).await;
        assert_eq!(items.len(), 3, "{keys:?}");
        assert!(items.iter().all(|item| item["entityId"].as_s().unwrap() == "Pump1"));
    }
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn table_with_a_non_unique_key_is_not_written() {
    let fixture = SinkFixture::new("");
    create_table(&get_table_name(&fixture), &[("entityId", "S"), ("recvTime", "S")]).await;
    let statuses = fixture.harness.deliver_once(&fixture.accept([build_flow_notification(1)]), 0).await;
    assert!(matches!(&statuses[0], EventStatus::Retry(reason) if reason.contains("overwrite")), "{statuses:?}");
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn sink_recovers_from_a_dropped_or_replaced_table() {
    let fixture = SinkFixture::new("");
    fixture.store([build_flow_notification(0)]).await;
    for replacement in [None, Some([("ID", "N")])] {
        DynamoDb::connect().await.delete_table().table_name(get_table_name(&fixture)).send().await.unwrap();
        if let Some(keys) = replacement {
            create_table(&get_table_name(&fixture), &keys).await;
        }
        let events = fixture.accept([build_flow_notification(1)]);
        assert_eq!(fixture.harness.deliver_once(&events, 0).await, [EventStatus::Stored]);
        assert_eq!(fixture.read(&events).await.len(), 1);
    }
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn retention_sets_the_ttl_attribute() {
    let fixture = SinkFixture::new("retention=90d");
    let received = time::now() - jiff::SignedDuration::from_hours(24);
    let events = fixture.harness.accept_at(&build_flow_notification(1).with_tenant(&fixture.tenant), received);
    fixture.harness.store_events(&events).await;

    let described = DynamoDb::connect().await.describe_time_to_live().table_name(get_table_name(&fixture)).send().await;
    let ttl = described.unwrap().time_to_live_description.unwrap();
    assert_eq!(ttl.time_to_live_status, Some(TimeToLiveStatus::Enabled));
    let expiry = fixture.read(&events).await[0].get_text(&ttl.attribute_name.unwrap());
    assert_eq!(expiry, (received.as_second() + 90 * 86_400 + 1).to_string());
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn a_notified_attribute_cannot_expire_its_item() {
    for (options, expires) in [("attr_persistence=column", false), ("attr_persistence=column&retention=1d", true)] {
        let fixture = SinkFixture::new(options);
        create_table(&get_table_name(&fixture), &[("pk", "S"), ("sk", "S")]).await;
        let specification = TimeToLiveSpecification::builder().enabled(true).attribute_name("ttl").build().unwrap();
        let update = DynamoDb::connect().await.update_time_to_live().table_name(get_table_name(&fixture));
        update.time_to_live_specification(specification).send().await.unwrap();

        let records = fixture.store([TestNotification::build_v2(&[build_attr("ttl", "Number", 60)])]).await;
        assert_eq!(records[0].get_text("ttl_"), "60");
        assert_eq!(
            records[0].get_text("ttl").parse().is_ok_and(|expiry: i64| expiry > time::now().as_second()),
            expires
        );
    }
}
