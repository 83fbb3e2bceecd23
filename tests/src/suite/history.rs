//! Row mode scenarios, which apply to every sink.

use std::net::Ipv4Addr;

use albireo_core::{Attr, Event, notification::parse_entity, pipeline::EventStatus, time};
use fancy_regex::Regex;
use itertools::Itertools;
use tokio::net::TcpSocket;

use super::{
    SinkFixture, TestStore,
    expected::{
        ExpectedAttr, ExpectedEntity, assert_records_match, derive_entities, format_metadata_item, parse_outline,
    },
    find_single_record,
};
use crate::{
    PipelineHarness, Record, TestNotification, build_attr, generate_unique_name, notification::build_timed_attr,
};

fn build_flow(value: usize) -> TestNotification {
    TestNotification::build_v2(&[build_attr("flow", "Number", value)])
}

/// Returns the sorted attribute values, without the duplicates that an at-least-once store may hold.
fn get_sorted_values<B: TestStore>(records: Vec<Record>) -> Vec<usize> {
    remove_duplicates::<B>(records)
        .iter()
        .map(|record| record.get_text("attrValue").parse().unwrap())
        .sorted()
        .collect()
}

/// Removes the duplicates that an at-least-once store may hold. Each event must have exactly one record.
pub(super) fn remove_duplicates<B: TestStore>(records: Vec<Record>) -> Vec<Record> {
    if B::AT_LEAST_ONCE {
        records.into_iter().unique_by(|record| record.get_text("eventId")).collect()
    } else {
        records
    }
}

/// Asserts that `records` has exactly one record for each attribute of `events`, and no other record.
///
/// The expected values come from Albireo's parser, so this verifies delivery only. The round-trip scenarios verify
/// parsing too.
pub fn assert_stored_as_sent(events: &[String], records: Vec<Record>) {
    let convert_attr = |attr: &Attr| ExpectedAttr {
        name: attr.name.to_string(),
        attr_type: attr.attr_type.to_string(),
        value: attr.value.as_raw_str().into(),
        metadata: attr
            .metadata
            .iter()
            .map(|item| format_metadata_item(&item.name, &item.value_type, item.value.as_raw_str()))
            .collect(),
    };
    let convert_event = |event: &String| {
        let entity = parse_entity(&Event::parse(event).unwrap()).unwrap();
        let attrs = entity.attrs.iter().map(convert_attr).collect();
        ExpectedEntity { id: entity.id.into(), entity_type: entity.entity_type.into(), attrs }
    };
    assert_records_match(&events.iter().map(convert_event).collect_vec(), records);
}

async fn assert_round_trip<B: TestStore>(notifications: impl IntoIterator<Item = TestNotification>) {
    let notifications = Vec::from_iter(notifications);
    let expected = notifications.iter().flat_map(derive_entities).collect_vec();
    assert_records_match(&expected, SinkFixture::<B>::new("").store(notifications).await);
}

pub async fn every_sample_is_stored_as_sent<B: TestStore>() {
    assert_round_trip::<B>(TestNotification::load_accepted_samples()).await;
}

pub async fn edge_case_values_round_trip<B: TestStore>() {
    let quoted = r#""it's 5\" wide \\""#;
    let attrs = [
        build_attr("note", "TextUnrestricted", quoted),
        format!(
            r#""marked":{{"type":"Text","value":{quoted},"metadata":{{"TextUnrestricted":{{"type":"Boolean","value":true}}}}}}"#
        ),
        build_attr("label", "Text", r#""año 水 🚰 \ud83d\udeb0""#),
        build_attr("injection", "Text", r#""'); DROP TABLE x; -- ST_SetSRID(1) \\N \\.""#),
        build_attr("csv", "Text", r#""left,right\r\nnext\tline""#),
        build_attr("blank", "Text", r#""""#),
        build_attr("object", "StructuredValue", "{}"),
        build_attr("array", "StructuredValue", "[]"),
        build_attr("nothing", "None", "null"),
        build_attr("word", "Text", r#""null""#),
        build_attr("flow", "Number", 7),
        build_attr("code", "Text", r#""007""#),
        build_attr("on", "Boolean", true),
        build_attr("digits", "Number", "9007199254740993"),
        build_attr("fraction", "Number", "0.1234567890123456789012345"),
        build_attr("cfg", "StructuredValue", r#"[1, "two", {"k": null, "a.b": {"$date": "x y"}, "$set": 1.50}]"#),
    ];
    let ld_body = r#"{"id":"n","type":"Notification","data":[
        {"id":"urn:ngsi-ld:Pump:7","type":"Pump","flow":{"type":"Property","value":1,"observedAt":"2026-11-03T08:00:00Z"}},
        {"id":"urn:ngsi-ld:Pump:8","type":"Pump","kind":{"type":"Property","value":{"@type":"Intangible","@value":null}}},
        {"id":"urn:ngsi-ld:Pump:9","type":"Pump","feeds":{"type":"Relationship","object":"urn:ngsi-ld:Tank:1"}}]}"#;
    let ld_outline = [
        "- - urn:ngsi-ld:Pump:7 Pump",
        "  flow Property 1",
        r#"    observedAt DateTime "2026-11-03T08:00:00Z""#,
        "- - urn:ngsi-ld:Pump:8 Pump",
        r#"  kind Property {"@type":"Intangible","@value":null}"#,
        "- - urn:ngsi-ld:Pump:9 Pump",
        r#"  feeds Relationship "urn:ngsi-ld:Tank:1""#,
    ];
    let v2_notification = TestNotification::build_v2(&attrs);
    let mut expected = derive_entities(&v2_notification);
    expected.extend(parse_outline(&ld_outline.join("\n")));
    let records = SinkFixture::<B>::new("").store([v2_notification, TestNotification::from_body(ld_body)]).await;
    assert_records_match(&expected, records);
}

pub async fn every_format_stores_identical_records<B: TestStore>() {
    let (normalized, key_values) = (
        r#"{"id":"Pump1","type":"Pump","flow":{"type":"Number","value":1}}"#,
        r#"{"id":"Pump1","type":"Pump","flow":1}"#,
    );
    let wrap_in_envelope = |entity| format!(r#"{{"subscriptionId":"s1","data":[{entity}]}}"#);
    let legacy = r#"{"contextResponses":[{"contextElement":
        {"id":"Pump1","type":"Pump","isPattern":"false","attributes":[{"name":"flow","type":"Number","value":1}]}}]}"#;
    let bodies = [
        ("normalized", wrap_in_envelope(normalized)),
        ("keyValues", wrap_in_envelope(key_values)),
        ("simplifiedNormalized", normalized.into()),
        ("simplifiedKeyValues", key_values.into()),
        ("legacy", legacy.into()),
    ];
    let notifications = bodies.iter().flat_map(|(format, body)| {
        [TestNotification::from_body(body), TestNotification::from_body(body).with_header("Ngsiv2-AttrsFormat", format)]
    });
    let records = SinkFixture::<B>::new("").store(notifications).await;
    let get_fields = |record: &Record| {
        ["entityId", "entityType", "attrName", "attrType", "attrValue"].map(|field| record.get_text(field))
    };
    assert_eq!(records.iter().map(get_fields).collect_vec(), vec![["Pump1", "Pump", "flow", "Number", "1"]; 10]);
}

pub async fn metadata_is_stored_per_attribute<B: TestStore>() {
    let flow = r#""flow":{"type":"Number","value":3,"metadata":{"unitCode":{"type":"Text","value":"MQH"}}}"#;
    let notification = TestNotification::build_v2(&[flow.into(), build_attr("temp", "Number", 2)]);
    let records = SinkFixture::<B>::new("").store([notification.clone()]).await;
    assert!(
        find_single_record(&records, "attrName", "flow")
            .get("attrMd")
            .matches_json(r#"[{"name":"unitCode","type":"Text","value":"MQH"}]"#)
    );
    assert!(find_single_record(&records, "attrName", "temp").get("attrMd").matches_json("[]"));

    let records = SinkFixture::<B>::new("attr_metadata_store=false").store([notification]).await;
    assert_eq!(find_single_record(&records, "attrName", "flow").get_text("attrValue"), "3");
    assert!(!format!("{records:?}").contains("MQH"));
}

pub async fn observation_time_is_stored_per_attribute<B: TestStore>() {
    let (attr_time, entity_time) = ("2026-01-01T10:00:00.250Z", "2026-06-01T00:00:00.000Z");
    let start_time = time::now();
    let timed_attrs = [
        build_timed_attr("flow", 1, attr_time),
        build_timed_attr("temp", 2, "yesterday"),
        build_timed_attr("fine", 4, "2026-01-01T10:00:00.250000001Z"),
        build_attr("TimeInstant", "DateTime", format!("{entity_time:?}")),
    ];
    let records = SinkFixture::<B>::new("")
        .store([
            TestNotification::build_v2(&timed_attrs),
            TestNotification::build_v2(&[build_attr("level", "Number", 3)]),
        ])
        .await;
    let get_observed_time = |name| find_single_record(&records, "attrName", name).get_time(B::OBSERVED_AT_FIELD);
    let get_received_millis =
        |name| find_single_record(&records, "attrName", name).get_text("recvTimeTs").parse::<i64>().unwrap();
    assert_eq!(
        (get_observed_time("flow"), get_observed_time("temp")),
        (time::parse(attr_time), time::parse(entity_time))
    );
    assert_eq!(
        get_observed_time("fine").map(|time| time.as_microsecond()),
        time::parse(attr_time).map(|time| time.as_microsecond())
    );
    assert_eq!(get_observed_time("level").unwrap().as_millisecond(), get_received_millis("level"));
    assert!(get_received_millis("flow") >= start_time.as_millisecond());
}

pub async fn a_large_value_round_trips<B: TestStore>() {
    let text = (0..B::LARGE_VALUE_BYTES / 10).map(|n| format!("{n:08}é")).join("");
    assert_round_trip::<B>([TestNotification::build_v2(&[build_attr("blob", "Text", format!("\"{text}\""))])]).await;
}

/// 1,100 attributes exceed what most sinks send in one request.
pub async fn an_entity_with_many_attributes_round_trips<B: TestStore>() {
    let attrs = (0..1100).map(|n| build_attr(&format!("a{n}"), "Text", format!("\"{n:0120}\""))).collect_vec();
    assert_round_trip::<B>([TestNotification::build_v2(&attrs)]).await;
}

pub async fn a_restarted_sink_appends_to_existing_data<B: TestStore>() {
    let mut fixture = SinkFixture::<B>::new("");
    fixture.store([build_flow(1), build_flow(2)]).await;
    fixture.harness = PipelineHarness::new(&fixture.url);
    assert_eq!(get_sorted_values::<B>(fixture.store([build_flow(3)]).await), [1, 2, 3]);
}

/// Two writers race to create the destination and store overlapping batches. Then every event is redelivered.
pub async fn redelivery_is_idempotent<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("");
    let events = fixture.accept((0..30).map(build_flow));
    let other_harness = PipelineHarness::new(&fixture.url);
    let reversed = events[10..].iter().rev().cloned().collect_vec();
    tokio::join!(fixture.harness.store_events(&events[..20]), other_harness.store_events(&reversed));
    fixture.harness.store_events(&[&events[..], &events[..1]].concat()).await;
    assert_eq!(get_sorted_values::<B>(fixture.read(&events).await), (0..30).collect_vec());
}

pub async fn two_posts_of_one_body_are_two_events<B: TestStore>() {
    assert_eq!(get_sorted_values::<B>(SinkFixture::<B>::new("").store([build_flow(5), build_flow(5)]).await), [5, 5]);
}

/// If the store rejects no value, the poison event is one that was corrupted in the queue.
pub async fn only_the_poison_event_is_dead_lettered<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("");
    let mut events = fixture.accept((0..100).map(build_flow));
    events[49] = match fixture.backend.build_poison_attr() {
        Some(poison) => {
            fixture.accept([TestNotification::build_v2(&[build_attr("flow", "Number", 49), poison])]).remove(0)
        }
        None => events[49].replace(r#""id":"Pump1""#, r#""id":1"#),
    };
    let statuses = fixture.harness.deliver(&events).await;
    assert!(matches!(&statuses[49], EventStatus::DeadLetter(reason) if !reason.is_empty()), "{:?}", statuses[49]);
    assert_eq!(statuses.iter().filter(|status| **status == EventStatus::Stored).count(), 99);
    let records = fixture.read(&events[..1]).await;
    assert_eq!(records.len(), 99);
    assert_eq!(get_sorted_values::<B>(records), (0..100).filter(|n| *n != 49).collect_vec());
}

/// A single-tenant sink dead-letters the other tenant's event. A multi-tenant sink stores it separately.
pub async fn tenants_are_isolated<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("");
    let (own_events, foreign_events) = (
        fixture.accept([build_flow(1)]),
        fixture.harness.accept(&build_flow(2).with_tenant(&generate_unique_name("t"))),
    );
    let statuses = fixture.harness.deliver(&[&own_events[..], &foreign_events].concat()).await;
    assert_eq!(get_sorted_values::<B>(fixture.read(&own_events).await), [1]);
    match fixture.harness.settings().tenant {
        Some(_) => assert!(matches!(&statuses[1], EventStatus::DeadLetter(reason) if reason.contains("serves only"))),
        None => assert_eq!(get_sorted_values::<B>(fixture.read(&foreign_events).await), [2]),
    }
}

pub async fn the_event_id_can_be_stored<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("extra_columns=eventId");
    let events = fixture.accept([build_flow(1)]);
    fixture.harness.store_events(&events).await;
    find_single_record(&fixture.read(&events).await, "eventId", &Event::parse(&events[0]).unwrap().id.to_string());
}

pub async fn the_health_check_contacts_the_store<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("");
    let description = fixture.harness.pipeline.sink().check_health().await.unwrap();
    let pattern = Regex::new(&format!("^{}", B::HEALTH_PATTERN)).unwrap();
    assert!(pattern.is_match(&description).unwrap(), "{description:?} does not match {pattern}");

    // A socket that is bound but not listening reserves its port and refuses connections.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    if let Some(url) = fixture.backend.build_unavailable_url(socket.local_addr().unwrap()) {
        let result = PipelineHarness::new(&url).pipeline.sink().check_health().await;
        assert!(result.is_err(), "the health check of {url} returned {result:?}");
    }
}
