//! Item contents and keys.

use albireo_core::{pipeline::EventStatus, time};
use albireo_tests::{
    Cell, TestNotification, build_attr,
    notification::build_timed_attr,
    stores::dynamodb::{DynamoDb, convert_item},
    suite::{find_single_record, history::assert_stored_as_sent},
};
use aws_sdk_dynamodb::types::AttributeValue::S;
use itertools::Itertools;

use crate::{SinkFixture, get_table_name};

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn one_query_reads_an_entity_over_a_time_range() {
    let fixture = SinkFixture::new("");
    let sample = |id, day| {
        TestNotification::build_entity(id, &[build_timed_attr("flow", day, &format!("2026-03-{day:02}T10:00:00Z"))])
    };
    fixture
        .store([sample("Pump1", 12), sample("Pump1", 1), sample("Pump2", 11), sample("Pump1", 9), sample("Pump1", 20)])
        .await;
    let query = DynamoDb::connect().await.query().table_name(get_table_name(&fixture));
    let response = query
        .key_condition_expression("entityKey = :entity AND timeKey BETWEEN :from AND :to")
        .expression_attribute_values(":entity", S("/plant;Pump;Pump1".into()))
        .expression_attribute_values(":from", S("2026-03-02".into()))
        .expression_attribute_values(":to", S("2026-03-20".into()));
    let response = response.send().await.unwrap();
    assert_eq!(response.items().iter().map(|item| convert_item(item).get_text("attrValue")).collect_vec(), ["9", "12"]);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn unrepresentable_values_are_stored_as_json_text() {
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    let native =
        ["9".repeat(38), format!("1{}", "0".repeat(60)), "9.9e125".into(), "-0.01e-128".into(), "0".into(), nested(31)];
    let [empty_key, long_key] = [0, 64 << 10].map(|length| format!(r#"{{"{}":1}}"#, "k".repeat(length)));
    let as_text =
        ["9".repeat(39), "10e125".into(), "0.1e-130".into(), "[1e99999]".into(), empty_key, long_key, nested(32)];
    let attrs =
        native.iter().chain(&as_text).enumerate().map(|(index, value)| build_attr(&format!("a{index}"), "Any", value));
    let fixture = SinkFixture::new("");
    let events = fixture.accept([TestNotification::build_v2(&attrs.collect_vec())]);
    fixture.harness.store_events(&events).await;

    let records = fixture.read(&events).await;
    let marked = records.iter().filter(|record| record.get("jsonFields").matches_json(r#"["attrValue"]"#));
    assert_eq!(
        marked.map(|record| record.get_text("attrValue")).sorted().collect_vec(),
        as_text.into_iter().sorted().collect_vec()
    );
    assert_stored_as_sent(&events, records);

    let repeated =
        SinkFixture::new("").store([TestNotification::build_v2(&[build_attr("cfg", "Any", r#"{"k":1,"k":2}"#)])]).await;
    assert_eq!(repeated[0].get_text("attrValue"), r#"{"k":1,"k":2}"#);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn maximum_length_names_yield_distinct_valid_keys() {
    let long = |end| format!("urn:{}{end}", "x".repeat(2043));
    let entity = |end| format!(r#"{{"id":"{0}","type":"{0}","{0}":{{"type":"Property","value":1}}}}"#, long(end));
    let body = format!(r#"{{"id":"n","type":"Notification","data":[{},{}]}}"#, entity(1), entity(2));
    let records = SinkFixture::new("").store([TestNotification::from_body(body)]).await;
    let keys = [1, 2].map(|end| find_single_record(&records, "entityId", &long(end)).get_text("entityKey"));
    assert!(keys[0] != keys[1] && keys[0].len() <= 2048);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn columns_do_not_collide_with_reserved_fields() {
    let names = ["timeKey", "timeKey_", "jsonFields", "albireoExpiresAt", "a_md", "a", "pm2.5", "b_"];
    let attrs = names.iter().zip(1..).map(|(name, value)| build_attr(name, "Number", value)).collect_vec();
    let records = SinkFixture::new("attr_persistence=column").store([TestNotification::build_v2(&attrs)]).await;
    let stored = ["timeKey_", "timeKey__", "jsonFields_", "albireoExpiresAt_", "a_md_", "a", "pm2.5", "b_"];
    assert_eq!(stored.map(|name| records[0].get_text(name)), ["1", "2", "3", "4", "5", "6", "7", "8"]);
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn oversized_entity_is_dead_lettered_with_a_hint() {
    let half_limit_text = format!("{:?}", "x".repeat(210 << 10));
    let notification = TestNotification::build_v2(&[
        build_attr("a", "Text", &half_limit_text),
        build_attr("b", "Text", &half_limit_text),
    ]);
    let fixture = SinkFixture::new("attr_persistence=column");
    let statuses = fixture.harness.deliver(&fixture.accept([notification.clone()])).await;
    assert!(
        matches!(&statuses[0], EventStatus::DeadLetter(reason) if reason.contains("attr_persistence=row")),
        "{statuses:?}"
    );
    assert_eq!(SinkFixture::new("").store([notification]).await.len(), 2);
}

/// Delivers a notification twice, and returns the fields of its single item, except `ID`.
async fn store_compat_item(options: &str) -> Vec<String> {
    let fixture = SinkFixture::new(&format!("{options}&enable_lowercase=false"));
    let flow = r#""flow":{"type":"Number","value":21.50,"metadata":{"acc":{"type":"Number","value":0.8}}}"#;
    // Draco's table names do not contain the tenant.
    let notification = TestNotification::build_entity(&fixture.tenant, &[flow.into()]).with_tenant(&fixture.tenant);
    let events = fixture.harness.accept_at(&notification, time::parse("2024-03-05T07:08:09.123Z").unwrap());
    fixture.harness.store_events(&events).await;
    fixture.harness.store_events(&events).await;
    let mut item = fixture.read(&events).await.into_iter().exactly_one().unwrap().0;
    assert!(matches!(item.remove("ID"), Some(Cell::RawJson(id)) if id.parse::<u128>().is_ok()));
    let format_field = |(name, cell)| match cell {
        Cell::RawJson(json) => format!("{name}={}", json.replace(&fixture.tenant, "E").replace("\\\"", "'")),
        other => panic!("{other:?}"),
    };
    item.into_iter().map(format_field).collect()
}

#[tokio::test]
#[ignore = "needs MiniStack"]
async fn compat_profiles_write_cygnus_and_draco_items() {
    let entity = r#"entityId="E" entityType="Pump" fiwareServicePath="/plant""#;
    let row = |metadata| format!(r#"attrMd="{metadata}" attrName="flow" attrType="Number" attrValue="21.50" {entity}"#);
    let (list, object) = ("[{'name':'acc','type':'Number','value':'0.8'}]", "{'acc':{'type':'Number','value':0.8}}");
    let (iso, us_format) =
        (r#"recvTime="2024-03-05T07:08:09.123Z""#, r#"recvTime="03/05/2024 07:08:09" recvTimeTs=1709622489123"#);
    for (options, expected) in [
        ("profile=cygnus", format!("{} {iso} recvTimeTs=1709622489", row(list))),
        ("profile=cygnus&attr_persistence=column", format!(r#"{entity} flow="'21.50'" flow_md="{list}" {iso}"#)),
        ("profile=draco", format!("{} {us_format}", row(object))),
        ("profile=draco&attr_persistence=column", format!(r#"{entity} flow="21.50" flow_md="{object}" {us_format}"#)),
    ] {
        assert_eq!(store_compat_item(options).await.join(" "), expected, "{options}");
    }
}
