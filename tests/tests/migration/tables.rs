//! Compatibility with the MySQL and PostgreSQL tables that Cygnus and Draco created and populated.

use std::collections::BTreeMap;

use albireo_core::{Destination, Event, RawJson, notification::parse_entity};
use albireo_tests::{
    Cell, Record, TestNotification, build_attr,
    notification::REJECTED_SAMPLES,
    stores::{mysql::MySql, postgresql::PostgreSql, sql::Sql},
    suite::{SinkFixture, find_single_record},
};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

const ROW_COLUMNS: &str = "recvTimeTs text, recvTime text, fiwareServicePath text, entityId text, entityType text, \
                           attrName text, attrType text, attrValue text, attrMd text";
/// Pairs of stored and sent text. Cygnus interpolated values into SQL, so MySQL read their backslashes as escapes.
const LOST_BACKSLASHES: [(&str, &str); 3] =
    [(r"C:photos\new", r"C:\\photos\\new"), ("a=b N", r"a=b \\N"), ("backslash, comma", r"back\\slash, comma")];
const RECEIVED: &str = "2018-08-29T13:46:33.717Z";

/// Generates a MySQL test and a PostgreSQL test for each scenario.
macro_rules! test_on_both_servers {
    ($($scenario:ident)+) => {$(
        mod $scenario {
            #[tokio::test]
            #[ignore = "needs MySQL"]
            async fn mysql() {
                super::$scenario::<super::MySql>().await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgresql() {
                super::$scenario::<super::PostgreSql>().await;
            }
        }
    )+};
}

test_on_both_servers!(the_cygnus_profile_matches_cygnus_output_and_stores_the_samples_it_dropped existing_column_and_last_data_tables_are_reused the_ld_layout_has_flat_columns);

#[derive(Deserialize)]
struct CygnusTable {
    #[serde(rename = "space")]
    namespace: String,
    destination: String,
    records: Vec<BTreeMap<String, String>>,
}

/// A row's values, keyed by lower-case column name.
type Row = BTreeMap<String, String>;

fn convert_record(record: &Record) -> Row {
    let get_text = |name| if *record.get(name) == Cell::Null { "SQL NULL".into() } else { record.get_text(name) };
    record.0.keys().map(|name| (name.to_lowercase(), get_text(name))).collect()
}

/// Clears the reception time and sorts the metadata, which Cygnus stored in hash map order.
fn normalise_row(row: Row) -> Row {
    let normalise_field = |(name, text): (String, String)| match &*name.to_lowercase() {
        "recvtime" | "recvtimets" => (name.to_lowercase(), String::new()),
        "attrmd" => {
            let items = RawJson::parse(&text).unwrap().items().unwrap();
            ("attrmd".into(), items.map(RawJson::as_raw_str).sorted().join(","))
        }
        name => (name.into(), text),
    };
    row.into_iter().map(normalise_field).collect()
}

async fn store_at_fixed_time<S: Sql>(
    fixture: &SinkFixture<S>,
    notification: TestNotification,
) -> (Destination, Vec<Record>) {
    let events = fixture.harness.accept_at(&notification.with_tenant(&fixture.tenant), RECEIVED.parse().unwrap());
    fixture.harness.store_events(&events).await;
    (fixture.harness.resolve_destinations(&events).remove(0), fixture.read(&events).await)
}

async fn the_cygnus_profile_matches_cygnus_output_and_stores_the_samples_it_dropped<S: Sql>() {
    let fixture = SinkFixture::<S>::new("profile=cygnus");
    let (settings, prefix) = (fixture.harness.settings(), &fixture.tenant);
    let samples = ["orion-v2", "legacy-v1"].into_iter().flat_map(TestNotification::load_samples);
    let (mut compared_count, mut recovered_count, mut mismatches) = (0, 0, Vec::new());
    for (sample, line) in samples.zip_eq(include_str!("../../samples/cygnus-stored/default-settings.jsonl").lines()) {
        let line = LOST_BACKSLASHES.iter().fold(line.to_owned(), |line, (stored, sent)| line.replace(stored, sent));
        let cygnus: Value = serde_json::from_str(&line).unwrap();
        assert_eq!(cygnus["name"], sample.name);
        if REJECTED_SAMPLES.contains(&&*sample.name) {
            continue;
        }
        let mut expected = Vec::new();
        for CygnusTable { namespace, destination, records } in
            Vec::<CygnusTable>::deserialize(&cygnus[settings.kind.to_string()]).unwrap_or_default()
        {
            let namespace = format!("{prefix}{}", namespace.trim_end_matches("_service"));
            let destination = Destination { namespace, container: None, name: destination };
            let create = format!("CREATE TABLE IF NOT EXISTS {} ({ROW_COLUMNS})", S::table(&destination));
            fixture.backend.run(settings, &destination, &create).await.unwrap();
            expected.extend(records.into_iter().map(|record| (destination.clone(), normalise_row(record))));
        }

        let service = sample.headers.get("Fiware-Service").map_or("default", String::as_str);
        let events =
            fixture.harness.accept(&sample.clone().with_tenant(&format!("{:.50}", format!("{prefix}{service}"))));
        let existing = fixture.read(&events).await;
        fixture.harness.store_events(&events).await;
        let mut added = Vec::new();
        for destination in fixture.harness.resolve_destinations(&events) {
            let new_records = fixture
                .read_destinations([destination.clone()])
                .await
                .into_iter()
                .filter(|record| !existing.contains(record));
            added.extend(new_records.map(|record| (destination.clone(), normalise_row(convert_record(&record)))));
        }
        if expected.is_empty() {
            let parse_values = |event: &String| {
                let attrs = parse_entity(&Event::parse(event).unwrap()).unwrap().attrs;
                attrs.iter().map(|attr| attr.value.to_unquoted().into_owned()).collect_vec()
            };
            let stored = added.iter().map(|(_, row)| row["attrvalue"].clone()).sorted().collect_vec();
            assert_eq!(stored, events.iter().flat_map(parse_values).sorted().collect_vec(), "{}", sample.name);
            recovered_count += 1;
        } else {
            assert_eq!(added.len(), expected.len(), "{}", sample.name);
            let pairs = added.into_iter().sorted().zip(expected.into_iter().sorted());
            mismatches.extend(
                pairs.filter(|(actual, expected)| actual != expected).map(|pair| format!("{}: {pair:?}", sample.name)),
            );
            compared_count += 1;
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    assert!(compared_count > 1 && recovered_count > 5, "{compared_count} compared, {recovered_count} recovered");
}

async fn existing_column_and_last_data_tables_are_reused<S: Sql>() {
    let fixture = SinkFixture::<S>::new("profile=cygnus&attr_persistence=column&last_data_mode=both");
    let history = fixture.get_default_destination();
    let latest = Destination { name: format!("{}_last_data", history.name), ..history.clone() };
    let columns = format!(
        "entityId varchar(64), entityType text, fiwareServicePath text, recvTime {}, flow integer, flow_md text, \
         note text, note_md text",
        S::TIMESTAMP_TYPE
    );
    fixture.execute_sql(&format!("CREATE TABLE {{}} ({columns})")).await;
    fixture.execute_sql(&format!("CREATE TABLE {} ({columns}, UNIQUE (entityId))", S::table(&latest))).await;
    let existing_row = "('Pump1', 'Pump', '/plant', '2017-01-01 00:00:00.7', 1, '[]', 'old', '[]')";
    fixture.execute_sql(&format!("INSERT INTO {} VALUES {existing_row}", S::table(&latest))).await;

    let flow = r#""flow":{"type":"Number","value":2,"metadata":{"accuracy":{"type":"Number","value":0.8}}}"#;
    let build_change = |kind: &str| {
        TestNotification::build_v2(&[flow.into(), build_attr("alterationType", "Text", format!("{kind:?}"))])
    };
    let (_, records) = store_at_fixed_time(&fixture, build_change("entityChange")).await;
    let metadata = r#"[{"name":"accuracy","type":"Number","value":"0.8"}]"#;
    let get_rows = |records: &[Record]| {
        records.iter().map(|record| convert_record(record).into_values().collect_vec()).collect_vec()
    };
    assert_eq!(get_rows(&records), [["Pump1", "Pump", "/plant", "2", metadata, "SQL NULL", "SQL NULL", RECEIVED]]);
    let records = fixture.read_destinations([latest.clone()]).await;
    assert_eq!(get_rows(&records), [["Pump1", "Pump", "/plant", "2", metadata, "old", "[]", RECEIVED]]);

    assert_eq!(fixture.store([build_change("entityDelete")]).await.len(), 2);
    assert_eq!(fixture.read_destinations([latest]).await, []);
}

async fn the_ld_layout_has_flat_columns<S: Sql>() {
    let options = "profile=cygnus&ngsi_version=ld&attr_persistence=column&metadata_format=columns&time_format=iso";
    let fixture = SinkFixture::<S>::new(options);
    let body = r#"{"type":"Notification","data":[{"id":"urn:ngsi-ld:Pump:7","type":"Pump",
        "flow":{"type":"Property","value":21.50,"observedAt":"2018-01-01T00:00:00Z","unitCode":"MQH",
                "by":{"type":"Relationship","object":"urn:ngsi-ld:Meter:1"}},
        "location":{"type":"GeoProperty","value":{"type":"Point","coordinates":[1,2]}}}]}"#;
    let columns = "recvTime entityId entityType flow flow_observedAt flow_unitCode flow_by location";
    let destination =
        fixture.harness.resolve_destinations(&fixture.accept([TestNotification::from_body(body)])).remove(0);
    let create = format!("CREATE TABLE {} ({} text)", S::table(&destination), columns.replace(' ', " text, "));
    fixture.backend.run(fixture.harness.settings(), &destination, &create).await.unwrap();

    let (_, records) = store_at_fixed_time(&fixture, TestNotification::from_body(body)).await;
    let record = find_single_record(&records, "entityId", "urn:ngsi-ld:Pump:7");
    let values = columns.split(' ').map(|column| record.get_text(column)).join(" ");
    let attr_values = r#"21.50 2018-01-01T00:00:00Z MQH urn:ngsi-ld:Meter:1 {"type":"Point","coordinates":[1,2]}"#;
    assert_eq!((values, record.0.len()), (format!("{RECEIVED} urn:ngsi-ld:Pump:7 Pump {attr_values}"), 8));
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn the_reference_notification_produces_the_draco_table() {
    let fixture = SinkFixture::<MySql>::new("profile=draco");
    assert_eq!(
        fixture.harness.resolve_destinations(&fixture.harness.accept(&TestNotification::build_reference()))[0]
            .to_string(),
        "qsg / test"
    );
    // The row is stored under a generated tenant, so that runs do not share a database.
    let (destination, records) = store_at_fixed_time(&fixture, TestNotification::build_reference()).await;
    let columns = ROW_COLUMNS.split(", ").map(|column| column.trim_end_matches(" text")).collect_vec();
    let expected =
        ["1535550393717", "08/29/2018 13:46:33", "test", "Room1", "Room", "temperature", "Float", "30.73", "[]"];
    let cells = columns.iter().zip(expected).map(|(name, text)| (name.to_string(), Cell::Text(text.into())));
    assert_eq!(records, [cells.collect()]);
    let show = format!("SHOW TABLES FROM {}", destination.namespace);
    let tables = fixture.backend.run(fixture.harness.settings(), &destination, &show).await.unwrap();
    assert_eq!(tables.iter().flat_map(|table| convert_record(table).into_values()).collect_vec(), ["test"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_draco_column_table_has_only_text_columns() {
    let fixture = SinkFixture::<PostgreSql>::new("profile=draco&attr_persistence=column");
    let flow = r#""flow":{"type":"Number","value":21.50,"metadata":{"accuracy":{"type":"Number","value":0.8}}}"#;
    let (destination, records) = store_at_fixed_time(&fixture, TestNotification::build_v2(&[flow.into()])).await;
    assert_eq!(destination.name, "x002fplantxffffpump1xffffpump");
    let expected = [
        ("recvtimets", "1535550393717"),
        ("recvtime", "08/29/2018 13:46:33"),
        ("fiwareservicepath", "plant"),
        ("entityid", "Pump1"),
        ("entitytype", "Pump"),
        ("flow", "21.50"),
        ("flow_md", r#"{"accuracy":{"type":"Number","value":0.8}}"#),
    ];
    assert_eq!(
        records,
        [expected.map(|(name, text)| (name.to_owned(), Cell::Text(text.into()))).into_iter().collect()]
    );
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn the_cygnus_profile_uses_its_time_format_and_native_types() {
    let build_notification =
        || TestNotification::build_v2(&[build_attr("on", "Boolean", true), build_attr("gone", "None", "null")]);
    for (native, expected) in [(false, ["true", "null"]), (true, ["1", "SQL NULL"])] {
        let fixture = SinkFixture::<MySql>::new(&format!("profile=cygnus&attr_native_types={native}"));
        let (_, records) = store_at_fixed_time(&fixture, build_notification()).await;
        assert_eq!(
            ["on", "gone"]
                .map(|name| convert_record(find_single_record(&records, "attrName", name))["attrvalue"].clone()),
            expected
        );
        assert_eq!(records[0].get_text("recvTime"), "2018-08-29 13:46:33.717");
    }
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn a_name_of_many_hyphens_fits_the_mysql_file_name_limit() {
    let notification = TestNotification::build_entity(&"-".repeat(53), &[build_attr("flow", "Number", 1)]);
    assert_eq!(SinkFixture::<MySql>::new("profile=cygnus").store([notification]).await.len(), 1);
}
