//! The documents of the standard profile, and the collections that hold them.

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    TestNotification, build_attr,
    stores::mongodb::{MongoDb, STANDALONE, cancel_after_wakes, connect, get_collection, read_documents},
    suite::SinkFixture,
};
use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, doc};

use crate::{build_flow, store_and_read};

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn values_have_native_types_and_every_document_names_its_entity() {
    let precise_number = "0.12345678901234567890123456789012345678";
    let attrs = [
        build_attr("flow", "Number", 7),
        build_attr("code", "Text", r#""007""#),
        build_attr("on", "Boolean", true),
        build_attr("seen", "DateTime", r#""2030-05-06T07:08:09.010Z""#),
        build_attr("fine", "DateTime", r#""2030-05-06T07:08:09.010203Z""#),
        build_attr("long", "Number", precise_number),
        build_attr("cfg", "StructuredValue", r#"{"$date":"2030-05-06T07:08:09Z","a.b":[1.5]}"#),
    ];
    let documents =
        store_and_read(&SinkFixture::new("data_model=by-entity"), [TestNotification::build_v2(&attrs)]).await;
    let expected: [Bson; 7] = [
        7.into(),
        "007".into(),
        true.into(),
        DateTime::parse_rfc3339_str("2030-05-06T07:08:09.010Z").unwrap().into(),
        "2030-05-06T07:08:09.010203Z".into(),
        precise_number.into(),
        doc! { "$date": "2030-05-06T07:08:09Z", "a.b": [1.5] }.into(),
    ];
    assert_eq!(documents.iter().map(|document| document.get("attrValue").unwrap().clone()).collect_vec(), expected);
    assert_eq!(
        documents[0].keys().join(" "),
        "_id recvTimeTs recvTime fiwareServicePath entityId entityType attrName attrType attrValue attrMd"
    );
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn keys_in_latest_values_are_not_interpreted_as_operators() {
    let attrs = [
        build_attr("$set", "Text", r#""$flow""#),
        build_attr("pm2.5", "StructuredValue", r#"{"$id":1,"$inc":{"a.b":2}}"#),
    ];
    for layout in ["row", "column"] {
        let fixture = SinkFixture::<MongoDb>::new(&format!("last_data_mode=upsert&attr_persistence={layout}"));
        let events = fixture.accept([TestNotification::build_v2(&attrs), TestNotification::build_v2(&attrs[1..])]);
        for event in events.chunks(1) {
            fixture.harness.store_events(event).await;
        }
        let destination = fixture
            .harness
            .settings()
            .layout
            .resolve_latest_destination(&fixture.harness.resolve_destinations(&events)[0]);
        let documents = read_documents(&connect(STANDALONE).await, &destination).await;
        let get_value = |name| match layout {
            "row" => documents.iter().find(|row| row.get_str("attrName").unwrap() == name).unwrap().get("attrValue"),
            _ => documents[0].get(name),
        };
        assert_eq!(get_value("$set"), Some(&"$flow".into()));
        assert_eq!(get_value("pm2.5"), Some(&doc! { "$id": 1, "$inc": { "a.b": 2 } }.into()));
    }
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn redelivery_completes_a_cancelled_deletion() {
    for layout in ["row", "column"] {
        let fixture = SinkFixture::<MongoDb>::new(&format!("last_data_mode=upsert&attr_persistence={layout}"));
        for wake_count in 1.. {
            let update = fixture.accept([build_flow(1)]);
            let deletion = fixture.accept([TestNotification::build_v2(&[build_attr(
                "alterationType",
                "Text",
                r#""entityDelete""#,
            )])]);
            let destination = fixture
                .harness
                .settings()
                .layout
                .resolve_latest_destination(&fixture.harness.resolve_destinations(&update)[0]);
            let mut is_complete = true;
            for (events, expected_count) in [(update, 1), (deletion, 0)] {
                is_complete &= cancel_after_wakes(fixture.harness.deliver_once(&events, 0), wake_count).await.is_some();
                fixture.harness.store_events(&events).await;
                assert_eq!(
                    fixture.read_destinations([destination.clone()]).await.len(),
                    expected_count,
                    "{layout} cancelled after {wake_count} polls"
                );
            }
            if is_complete {
                break;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn a_rejected_document_is_dead_lettered_with_the_reason() {
    let (fixture, client) = (SinkFixture::<MongoDb>::new(""), connect(STANDALONE).await);
    let events = fixture.accept([1, 2, 2, -1].map(build_flow));
    let database = client.database(&fixture.tenant);
    database.create_collection("/plant").validator(doc! { "attrValue": { "$gt": 0 } }).await.unwrap();
    let unique_index = doc! { "name": "once", "key": { "attrValue": 1 }, "unique": true };
    database.run_command(doc! { "createIndexes": "/plant", "indexes": [unique_index] }).await.unwrap();

    let statuses = fixture.harness.deliver(&events).await;
    let [
        EventStatus::Stored,
        EventStatus::Stored,
        EventStatus::DeadLetter(duplicate_reason),
        EventStatus::DeadLetter(validation_reason),
    ] = &statuses[..]
    else {
        panic!("{statuses:?}")
    };
    assert!(duplicate_reason.contains("index") && validation_reason.contains("validator"), "{statuses:?}");
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn an_oversized_document_is_dead_lettered() {
    let fixture = SinkFixture::<MongoDb>::new("");
    let oversized_attr = build_attr("list", "StructuredValue", format!("[{}]", vec![r#""""#; 1_400_000].join(",")));
    let statuses =
        fixture.harness.deliver(&fixture.accept([TestNotification::build_v2(&[oversized_attr]), build_flow(1)])).await;
    assert!(
        matches!(&statuses[..], [EventStatus::DeadLetter(reason), EventStatus::Stored] if reason.contains("16 MiB"))
    );
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn a_dropped_collection_is_recreated_with_its_cap_and_index() {
    let (fixture, client) = (SinkFixture::new("collections_size=65536&max_documents=3"), connect(STANDALONE).await);
    for _ in 0..2 {
        let documents = store_and_read(&fixture, (1..=5).map(build_flow)).await;
        assert_eq!(documents.iter().map(|document| document.get_i32("attrValue").unwrap()).collect_vec(), [3, 4, 5]);
        let capped_collection =
            get_collection(&client, &fixture.harness.resolve_destinations(&fixture.accept([build_flow(0)]))[0]);
        assert_eq!(capped_collection.list_index_names().await.unwrap(), ["_id_", "albireo_entity"]);
        client.database(&fixture.tenant).drop().await.unwrap();
    }
}

/// With `w=majority`, a standalone server acknowledges a write before its journal is flushed.
#[tokio::test]
#[ignore = "needs MongoDB"]
async fn writes_to_a_standalone_server_are_journaled() {
    let fixture = SinkFixture::<MongoDb>::new("");
    let database = connect(STANDALONE).await.database(&fixture.tenant);
    database.run_command(doc! { "profile": 2 }).await.unwrap();
    store_and_read(&fixture, [build_flow(1)]).await;
    let profile = database.collection::<mongodb::bson::Document>("system.profile");
    let journaled_insert =
        doc! { "command.insert": "/plant", "command.writeConcern.w": 1, "command.writeConcern.j": true };
    assert_eq!(profile.count_documents(journaled_insert).await.unwrap(), 1);
}
