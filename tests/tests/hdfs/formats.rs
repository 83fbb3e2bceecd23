//! The output of each file format and profile.

use albireo_core::{Event, pipeline::EventStatus, time};
use albireo_tests::{
    Record, TestNotification, build_attr,
    stores::hdfs::{Hdfs, get_file_path},
    suite::SinkFixture,
};

use crate::{get_superuser, parse_csv_rows, store_and_read};

const ATTR_WITH_METADATA: &str =
    r#""t":{"type":"Number","value":21.50,"metadata":{"acc":{"type":"Number","value":0.8}}}"#;

/// Stores one notification under the `cygnus` profile. Returns the tenant directory and the contents of the entity's
/// file.
async fn store_with_cygnus_profile(options: &str, attrs: &[String]) -> (String, String) {
    let fixture = SinkFixture::<Hdfs>::new(&format!("profile=cygnus&{options}"));
    let received = time::parse("2024-03-05T07:08:09.123Z").unwrap();
    fixture
        .harness
        .store_events(
            &fixture.harness.accept_at(&TestNotification::build_v2(attrs).with_tenant(&fixture.tenant), received),
        )
        .await;
    let tenant_directory = format!("/user/hdfs/{}", fixture.tenant);
    let text = get_superuser().read(&format!("{tenant_directory}/plant/Pump1_Pump/Pump1_Pump.txt")).await.unwrap();
    (tenant_directory, text)
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn csv_fields_round_trip() {
    let values = ["left,right", "two\r\nlines\n", r#"it's 5" wide \"#, "a;b", ""];
    let attrs: Vec<_> =
        (0..).zip(values).map(|(n, text)| build_attr(&format!("a{n}"), "Text", serde_json::json!(text))).collect();
    for separator in [b',', b';', b'\t'] {
        let options = format!("file_format=csv-row&csv_separator=%{separator:02x}");
        let mut fixture = SinkFixture::<Hdfs>::new(&options);
        store_and_read(&fixture, [TestNotification::build_v2(&attrs[..2])]).await;
        // A new process must not mistake the quoted line breaks at the end of the file for a partial record.
        fixture.harness = albireo_tests::PipelineHarness::new(&fixture.url);
        let rows =
            parse_csv_rows(&store_and_read(&fixture, [TestNotification::build_v2(&attrs[2..])]).await.1, separator);
        assert_eq!(rows.iter().map(|row| &row[7]).collect::<Vec<_>>(), values);
        assert!(rows.iter().all(|row| row.len() == 11), "{rows:?}");
    }
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn csv_columns_have_fixed_indices() {
    let fixture = SinkFixture::<Hdfs>::new("file_format=csv-column&csv_columns=a,b");
    let notifications = [
        vec![build_attr("b", "Number", 2), build_attr("a", "Number", 1)],
        vec![build_attr("c", "None", "null"), build_attr("b", "Number", 3)],
    ];
    let rows = parse_csv_rows(
        &store_and_read(&fixture, notifications.map(|attrs| TestNotification::build_v2(&attrs))).await.1,
        b',',
    );
    assert_eq!(rows[0][7..], ["1", "[]", "2", "[]"]);
    assert_eq!(rows[1][7..], ["NULL", "NULL", "3", "[]", "c", "null", "[]"]);
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn every_standard_record_contains_its_event_id() {
    for format in ["json-row", "json-column", "csv-row", "csv-column"] {
        let fixture = SinkFixture::<Hdfs>::new(&format!("file_format={format}"));
        let events = fixture.accept([TestNotification::build_v2(&[ATTR_WITH_METADATA.into()])]);
        fixture.harness.store_events(&events).await;
        let text =
            get_superuser().read(&format!("/user/{}/plant/Pump1_Pump/Pump1_Pump.txt", fixture.tenant)).await.unwrap();
        assert!(text.contains(&Event::parse(&events[0]).unwrap().id.to_string()) && text.contains("21.50"), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn json_output_matches_cygnus() {
    let row = concat!(
        r#"{"recvTimeTs":"1709622489123","recvTime":"2024-03-05 07:08:09.123","fiwareServicePath":"/plant","#,
        r#""entityId":"Pump1","entityType":"Pump","attrName":"t","attrType":"Number","attrValue":21.50,"#,
        r#""attrMd":[{"name":"acc","type":"Number","value":"0.8"}]}"#,
        "\n"
    );
    assert_eq!(store_with_cygnus_profile("", &[ATTR_WITH_METADATA.into()]).await.1, row);
    let column = concat!(
        r#"{"entityId":"Pump1","entityType":"Pump","fiwareServicePath":"/plant","#,
        r#""recvTime":"2024-03-05 07:08:09.123","pm2.5":3,"pm2.5_md":[]}"#,
        "\n"
    );
    assert_eq!(
        store_with_cygnus_profile("file_format=json-column", &[build_attr("pm2.5", "Number", 3)]).await.1,
        column
    );
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn csv_output_matches_cygnus() {
    let attrs = [build_attr("p", "Number", 7), ATTR_WITH_METADATA.into()];
    let (tenant_directory, text) = store_with_cygnus_profile("file_format=csv-row", &attrs).await;
    let file = format!("{tenant_directory}/plant/{0}/{0}.txt", "Pump1_PumpxfffftxffffNumber");
    let start = "1709622489123,2024-03-05 07:08:09.123,/plant,Pump1,Pump";
    assert_eq!(text, format!("{start},p,Number,7,NULL\n{start},t,Number,21.50,hdfs://{file}\n"));
    assert_eq!(get_superuser().read(&file).await.unwrap(), "1709622489123,acc,Number,0.8\n");

    let (_, text) =
        store_with_cygnus_profile("file_format=csv-column&csv_columns=t,p&attr_metadata_store=false", &attrs).await;
    assert_eq!(text, "2024-03-05 07:08:09.123,/plant,Pump1,Pump,21.50,7\n");
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn file_names_are_percent_encoded_in_urls() {
    let fixture = SinkFixture::<Hdfs>::new("profile=draco");
    let id = "a b+%41?op#é&[x]";
    store_and_read(&fixture, [TestNotification::build_entity(id, &[build_attr("flow", "Number", 1)])]).await;
    let (path, text) =
        store_and_read(&fixture, [TestNotification::build_entity(id, &[build_attr("flow", "Number", 2)])]).await;
    assert_eq!(path, format!("/user/{}/plant/{id}/{id}.txt", fixture.tenant));
    assert_eq!(text.lines().map(|line| Record::from_json(line).get_text("entityId")).collect::<Vec<_>>(), [id; 2]);
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn a_name_with_a_combining_accent_is_stored_composed() {
    let fixture = SinkFixture::<Hdfs>::new("profile=draco");
    let event =
        |value| fixture.accept([TestNotification::build_entity("cafe\u{301}", &[build_attr("flow", "Number", value)])]);
    for value in [1, 2] {
        assert_eq!(fixture.harness.deliver_once(&event(value), 0).await, [EventStatus::Stored]);
    }
    let path = get_file_path(&fixture.harness.resolve_destinations(&event(0))[0]).replace("e\u{301}", "é");
    assert_eq!(get_superuser().read(&path).await.unwrap().matches("cafe\u{301}").count(), 2);
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn csv_record_references_the_normalised_metadata_path() {
    let (_, text) =
        store_with_cygnus_profile("file_format=csv-row", &[ATTR_WITH_METADATA.replacen('t', "e\u{301}", 1)]).await;
    assert!(get_superuser().read(text.trim_end().split_once("hdfs://").unwrap().1).await.unwrap().contains("acc"));
    assert!(text.contains('é'), "{text}");
}
