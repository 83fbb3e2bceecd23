//! Scenarios for `last_data_mode`, in row mode and in column mode.

use itertools::Itertools;

use super::{SinkFixture, TestStore};
use crate::{
    PipelineHarness, Record, TestNotification, build_attr,
    notification::{LD_NULL, build_property, build_timed_attr},
};

const EARLY: &str = "2026-01-01T00:00:00Z";
const LATE: &str = "2026-02-01T00:00:00Z";

fn build_fixtures<B: TestStore>(mode: &str) -> [SinkFixture<B>; 2] {
    let format_options = |layout| format!("last_data_mode={mode}&attr_persistence={layout}&data_model=by-entity-type");
    ["row", "column"].map(|layout| SinkFixture::new(&format_options(layout)))
}

async fn read_latest_records<B: TestStore>(fixture: &SinkFixture<B>, events: &[String]) -> Vec<Record> {
    let layout = &fixture.harness.settings().layout;
    fixture
        .read_destinations(
            fixture
                .harness
                .resolve_destinations(events)
                .iter()
                .map(|destination| layout.resolve_latest_destination(destination)),
        )
        .await
}

/// Returns sorted pairs of entity id and latest integer value of the attribute `name`; -1 if it is not a number.
async fn read_latest_values<B: TestStore>(
    fixture: &SinkFixture<B>,
    events: &[String],
    name: &str,
) -> Vec<(String, i64)> {
    let layout = &fixture.harness.settings().layout;
    let records = read_latest_records(fixture, events).await;
    let attr_records =
        records.iter().filter(|record| layout.record.is_column_mode() || record.get_text("attrName") == name);
    let parse_value = |record: &Record| {
        record.get_text(if layout.record.is_column_mode() { name } else { "attrValue" }).parse::<f64>()
    };
    attr_records
        .map(|record| (record.get_text("entityId"), parse_value(record).map_or(-1, |value| value as i64)))
        .sorted()
        .collect()
}

pub async fn the_newest_value_wins_in_any_delivery_order<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let ids = (1..=50).map(|n| format!("Pump{n}")).sorted().collect_vec();
        let newer = fixture
            .accept(ids.iter().map(|id| TestNotification::build_entity(id, &[build_timed_attr("flow", 2, LATE)])));
        let older = fixture.accept(
            ids.iter().rev().map(|id| TestNotification::build_entity(id, &[build_timed_attr("flow", 1, EARLY)])),
        );
        let other_harness = PipelineHarness::new(&fixture.url);
        let store_in_batches = async |harness: &PipelineHarness, events: &[String]| {
            for batch in events.chunks(10) {
                harness.store_events(batch).await;
            }
        };
        tokio::join!(store_in_batches(&fixture.harness, &newer), store_in_batches(&other_harness, &older));
        assert_eq!(read_latest_values(&fixture, &newer, "flow").await, ids.into_iter().map(|id| (id, 2)).collect_vec());
        assert_eq!(fixture.read(&newer).await.len(), 100);
    }
}

pub async fn a_stale_update_does_not_restore_a_deleted_entity<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let build_update = |id| TestNotification::build_entity(id, &[build_attr("flow", "Number", 1)]);
        let build_deletion = |id| {
            TestNotification::build_entity(
                id,
                &[build_attr("flow", "Number", 1), build_attr("alterationType", "Text", r#""entityDelete""#)],
            )
        };
        let initial_events = fixture.accept(["Pump1", "Pump2", "Pump3"].map(build_update));
        let stale_events = fixture.accept([build_update("Pump1")]);
        fixture.harness.store_events(&initial_events).await;
        fixture.store(["Pump1", "Pump2"].map(build_deletion)).await;
        fixture.harness.store_events(&[&initial_events[..], &stale_events].concat()).await;
        assert_eq!(read_latest_values(&fixture, &initial_events, "flow").await, [("Pump3".into(), 1)]);
        assert_eq!(
            fixture.read(&initial_events).await.len(),
            if fixture.harness.settings().layout.record.is_column_mode() { 6 } else { 8 }
        );

        fixture.store([build_update("Pump2")]).await;
        assert_eq!(
            read_latest_values(&fixture, &initial_events, "flow").await,
            [("Pump2".into(), 1), ("Pump3".into(), 1)]
        );
    }
}

pub async fn a_deleted_attribute_is_removed<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let mut events = Vec::new();
        for (flow, stop, level) in [("5", "1", 1), (LD_NULL, LD_NULL, 2)] {
            let stops = format!(r#""stops":{{"type":"ListProperty","valueList":[{stop}]}}"#);
            events = fixture.accept([TestNotification::build_ld(&[
                build_property("flow", flow, &[]),
                stops,
                build_property("level", level, &[]),
            ])]);
            fixture.harness.store_events(&events).await;
        }
        assert_eq!(read_latest_values(&fixture, &events, "level").await, [("urn:Pump1".into(), 2)]);
        assert!(read_latest_values(&fixture, &events, "flow").await.iter().all(|(_, value)| *value == -1));
        let records = format!("{:?}", read_latest_records(&fixture, &events).await);
        assert!(!records.contains("ngsi-ld:null"), "{records}");
    }
}

pub async fn metadata_columns_are_replaced_with_their_attribute<B: TestStore>() {
    let fixture = SinkFixture::<B>::new("last_data_mode=both&attr_persistence=column&metadata_format=columns");
    let build_flow = |value: &str, item: &str| build_property("flow", value, &[build_property(item, 9, &[])]);
    let flows = [build_flow("4", "early"), build_flow("5", "old"), build_flow("6", "new"), build_flow(LD_NULL, "last")];
    let events = fixture.accept(flows.map(|flow| TestNotification::build_ld(&[flow, build_property("level", 1, &[])])));
    for (index, expected) in [(1, "flow flow_old"), (2, "flow flow_new"), (0, "flow flow_new"), (3, "")] {
        fixture.harness.store_events(&events[index..=index]).await;
        let record = read_latest_records(&fixture, &events).await.remove(0);
        let mut non_null_columns =
            record.0.keys().filter(|name| name.starts_with("flow") && !record.get(name).matches_json("null")).sorted();
        assert_eq!(non_null_columns.join(" "), expected);
    }

    let colliding_attrs = [build_flow("7", "max"), build_property("flow_max", LD_NULL, &[])];
    fixture.store(colliding_attrs.map(|attr| TestNotification::build_ld(&[attr]))).await;
    assert!(read_latest_records(&fixture, &events).await[0].get("flow_max").matches_json("null"));
}

pub async fn attributes_are_versioned_independently<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let events = fixture.accept([
            TestNotification::build_v2(&[
                build_timed_attr("flow", 2, LATE),
                build_timed_attr("temp", 10, EARLY),
                build_timed_attr("level", 5, EARLY),
            ]),
            TestNotification::build_v2(&[build_timed_attr("flow", 1, EARLY), build_timed_attr("temp", 20, LATE)]),
            TestNotification::build_v2(&[build_timed_attr("level", 6, EARLY)]),
        ]);
        for index in [2, 0, 1] {
            fixture.harness.store_events(&events[index..=index]).await;
        }
        for (name, value) in [("flow", 2), ("temp", 20), ("level", 6)] {
            assert_eq!(read_latest_values(&fixture, &events, name).await, [("Pump1".into(), value)], "{name}");
        }
    }
}

pub async fn a_null_clears_a_value_from_another_writer<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let events = fixture.accept([
            TestNotification::build_v2(&[build_attr("flow", "Number", 1)]),
            TestNotification::build_v2(&[build_attr("alarm", "Number", 7)]),
            TestNotification::build_v2(&[
                build_attr("flow", "Number", 2),
                build_attr("alarm", "None", "null"),
                build_attr("never", "None", "null"),
            ]),
        ]);
        for (harness, event) in
            [&fixture.harness, &PipelineHarness::new(&fixture.url), &fixture.harness].into_iter().zip(events.chunks(1))
        {
            harness.store_events(event).await;
        }
        for (name, value) in [("flow", 2), ("alarm", -1)] {
            assert_eq!(read_latest_values(&fixture, &events, name).await, [("Pump1".into(), value)], "{name}");
        }
    }
}

pub async fn entity_ids_are_compared_exactly<B: TestStore>() {
    for fixture in build_fixtures::<B>("both") {
        let long_id = "p".repeat(255);
        let ids = ["Pump1", "pump1", "pump1 ", &format!("{long_id}a"), &format!("{long_id}b")].map(String::from);
        let mut events = Vec::new();
        for base in [0, 10] {
            events = fixture.accept(
                ids.iter()
                    .zip(base..)
                    .map(|(id, value)| TestNotification::build_entity(id, &[build_attr("flow", "Number", value)])),
            );
            fixture.harness.store_events(&events).await;
        }
        assert_eq!(
            read_latest_values(&fixture, &events, "flow").await,
            ids.into_iter().zip(10..).sorted().collect_vec()
        );
    }
}

pub async fn upsert_mode_stores_no_history<B: TestStore>() {
    for fixture in build_fixtures::<B>("upsert") {
        let events =
            fixture.accept([1, 2].map(|value| TestNotification::build_v2(&[build_attr("flow", "Number", value)])));
        fixture.harness.store_events(&events).await;
        assert_eq!(read_latest_values(&fixture, &events, "flow").await, [("Pump1".into(), 2)]);
        assert_eq!(fixture.read(&events).await, []);
    }
}
