//! Compatibility with the document layouts of Cygnus and Draco.

use albireo_core::{Event, notification::parse_entity, time};
use albireo_tests::{
    PipelineHarness, TestNotification, generate_unique_name,
    notification::{REJECTED_SAMPLES, build_timed_attr},
    stores::mongodb::{
        MongoDb, STANDALONE, connect, get_collection, load_cygnus_sample, read_documents, restore_cygnus_collection,
    },
    suite::SinkFixture,
};
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use mongodb::bson::{Bson, DateTime, Document, doc};

use crate::{build_flow, store_and_read};

/// Shortly before Cygnus received the samples, and later than every timestamp in them.
const RECEIVED_MILLIS: i64 = 1_798_874_000_000;

/// Formats `document` with its field order and types, without its `_id` and with any reception time masked.
fn format_comparable(document: &Document) -> String {
    let mut document = document.clone();
    assert!(matches!(document.remove("_id"), Some(Bson::ObjectId(_))));
    if document.get_datetime("recvTime").is_ok_and(|time| time.timestamp_millis() >= RECEIVED_MILLIS) {
        document.insert("recvTime", "received");
    }
    format!("{document:?}")
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn the_cygnus_profile_matches_cygnus_output_and_stores_the_samples_it_dropped() {
    let (client, prefix) = (connect(STANDALONE).await, generate_unique_name("c"));
    let harness = PipelineHarness::new(&format!("{STANDALONE}&profile=cygnus&db_prefix={prefix}"));
    let samples = ["orion-v2", "legacy-v1"].into_iter().flat_map(TestNotification::load_samples);
    let (mut compared_count, mut recovered_count) = (0, 0);
    for (sample, line) in samples.zip_eq(load_cygnus_sample("default-settings.jsonl").lines()) {
        // Cygnus doubles the quotes of a `TextUnrestricted`.
        let cygnus: Document = serde_json::from_str(&line.replace("it''s", "it's")).unwrap();
        assert_eq!(cygnus.get_str("name").unwrap(), sample.name);
        let (mut expected, empty) = (Vec::new(), Vec::new());
        for cygnus_collection in cygnus.get_array("mongodb").unwrap_or(&empty).iter().filter_map(Bson::as_document) {
            let index = ("cyg_raw_opt", doc! { "recvTime": 1, "attrName": 1, "attrType": 1, "attrValue": 1 });
            let destination = restore_cygnus_collection(&client, &prefix, cygnus_collection, index).await;
            let records = cygnus_collection.get_array("records").unwrap().iter().filter_map(Bson::as_document);
            expected.extend(records.map(|record| (destination.clone(), format_comparable(record))));
        }
        if expected.is_empty() && REJECTED_SAMPLES.contains(&&*sample.name) {
            continue;
        }

        let events = harness.accept_at(&sample, Timestamp::from_millisecond(RECEIVED_MILLIS).unwrap());
        let mut added = Vec::new();
        let mut existing = Vec::new();
        for destination in harness.resolve_destinations(&events) {
            existing.extend(read_documents(&client, &destination).await);
        }
        harness.store_events(&events).await;
        for destination in harness.resolve_destinations(&events) {
            let new_documents =
                read_documents(&client, &destination).await.into_iter().filter(|document| !existing.contains(document));
            added.extend(new_documents.map(|document| (destination.clone(), format_comparable(&document))));
            if !added.is_empty() {
                assert_eq!(
                    get_collection(&client, &destination).list_index_names().await.unwrap(),
                    ["_id_", "cyg_raw_opt"]
                );
            }
        }
        if expected.is_empty() {
            let attrs = events.iter().map(|event| parse_entity(&Event::parse(event).unwrap()).unwrap().attrs.len());
            assert_eq!(added.len(), attrs.sum::<usize>(), "{}", sample.name);
            recovered_count += 1;
        } else {
            assert_eq!(added.iter().sorted().collect_vec(), expected.iter().sorted().collect_vec(), "{}", sample.name);
            compared_count += 1;
        }
    }
    assert!(compared_count > 25 && recovered_count > 5, "{compared_count} compared, {recovered_count} recovered");
}

async fn store_single_document(options: &str) -> (String, String) {
    let fixture = SinkFixture::<MongoDb>::new(options);
    let notification = TestNotification::build_v2(&[build_timed_attr("flow", "21.50", "2026-01-01T00:00:00Z")])
        .with_tenant(&fixture.tenant);
    let events = fixture.harness.accept_at(&notification, Timestamp::from_millisecond(RECEIVED_MILLIS).unwrap());
    fixture.harness.store_events(&events).await;
    let destination = fixture.harness.resolve_destinations(&events).remove(0);
    assert_eq!(destination.namespace, format!("sth_{}", fixture.tenant));
    let documents = read_documents(&connect(STANDALONE).await, &destination).await;
    (destination.name, format_comparable(documents.iter().exactly_one().unwrap()))
}

fn build_expected(collection: &str, document: Document) -> (String, String) {
    (collection.into(), format!("{document:?}"))
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn the_cygnus_profile_supports_attribute_and_column_layouts() {
    let observed = DateTime::parse_rfc3339_str("2026-01-01T00:00:00Z").unwrap();
    assert_eq!(
        store_single_document("profile=cygnus&data_model=dm-by-attribute").await,
        build_expected(
            "sth_/plant_Pump1_Pump_flow",
            doc! { "attrType": "Number", "attrValue": 21.5, "recvTime": observed }
        )
    );
    let metadata = doc! { "name": "TimeInstant", "type": "DateTime", "value": "2026-01-01T00:00:00Z" };
    let columns =
        doc! { "entityId": "Pump1", "entityType": "Pump", "flow": 21.5, "flow_md": [metadata], "recvTime": "received" };
    let options = "profile=cygnus&data_model=dm-by-service-path&attr_persistence=column&attr_metadata_store=true";
    assert_eq!(store_single_document(options).await, build_expected("sth_/plant", columns));
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn the_draco_profile_supports_row_and_column_layouts() {
    let row = doc! {
        "recvTime": "received", "entityId": "Pump1", "entityType": "Pump",
        "attrName": "flow", "attrType": "Number", "attrValue": "21.50",
        "attrMetadata": { "TimeInstant": { "type": "DateTime", "value": "2026-01-01T00:00:00Z" } },
    };
    assert_eq!(store_single_document("profile=draco").await, build_expected("sth_x002fplant", row));
    assert_eq!(
        store_single_document("profile=draco&attr_persistence=column&data_model=db-by-entity").await,
        build_expected(
            "sth_x002fplantxffffpump1xffffpump",
            doc! { "recvTime": "received", "recvTimeTs": RECEIVED_MILLIS, "flow": "21.50" }
        )
    );
    assert_eq!(
        store_and_read(&SinkFixture::new("profile=draco"), [build_flow(1)]).await[0].get("attrMetadata"),
        Some(&doc! {}.into())
    );
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn retention_falls_back_to_recv_time() {
    let fixture =
        SinkFixture::<MongoDb>::new(&format!("profile=cygnus&retention=3600s&name={}", generate_unique_name("keeper")));
    let expired_events = fixture
        .harness
        .accept_at(&build_flow(1).with_tenant(&fixture.tenant), time::now() - SignedDuration::from_hours(2));
    fixture.harness.store_events(&expired_events).await;
    fixture.harness.pipeline.run_maintenance(None).await.unwrap();
    let remaining = store_and_read(&fixture, [build_flow(2)]).await;
    assert_eq!(remaining.iter().map(|document| document.get_i32("attrValue").unwrap()).collect_vec(), [2]);
}
