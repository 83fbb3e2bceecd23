//! The HDFS sink, against a real NameNode and DataNode.

mod faults;
mod formats;
mod tenants;

use albireo_tests::{
    TestNotification, build_attr, open_pipeline,
    stores::hdfs::{Hdfs, SUPERUSER, User, get_file_path},
    suite::SinkFixture,
};

albireo_tests::suite!(#[ignore = "needs HDFS"] Hdfs: history, columns);

fn build_flow_notification(value: usize) -> TestNotification {
    TestNotification::build_v2(&[build_attr("flow", "Number", value)])
}

fn get_superuser() -> User {
    User::new(SUPERUSER)
}

/// Stores `notifications`, and returns the path and contents of the first one's file.
async fn store_and_read(
    fixture: &SinkFixture<Hdfs>,
    notifications: impl IntoIterator<Item = TestNotification>,
) -> (String, String) {
    let events = fixture.accept(notifications);
    fixture.harness.store_events(&events).await;
    let path = get_file_path(&fixture.harness.resolve_destinations(&events)[0]);
    let text = get_superuser().read(&path).await.unwrap();
    (path, text)
}

fn parse_csv_rows(text: &str, separator: u8) -> Vec<Vec<String>> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    reader.into_deserialize().map(Result::unwrap).collect()
}

#[tokio::test]
async fn invalid_settings_fail_at_startup() {
    for (url, expected_error) in [
        ("webhdfs://localhost", "names no user"),
        ("webhdfs://9lives@localhost", "user name"),
        ("webhdfs://hdfs@", "names no host"),
        ("webhdfs://hdfs@localhost/data", "takes no path"),
        ("webhdfs://hdfs@localhost?data_model=by-entity-type", "by-entity"),
        ("webhdfs://hdfs@localhost?file_format=parquet", "json-row"),
        ("webhdfs://hdfs@localhost?file_format=csv-row&attr_persistence=column", "csv-column"),
        ("webhdfs://hdfs@localhost?file_format=csv-row&csv_separator=%22", "csv_separator"),
        ("webhdfs://hdfs@localhost?file_format=csv-column&profile=cygnus", "csv_columns"),
        ("webhdfs://hdfs@localhost?ssl_ca=ca.pem", "no TLS"),
        ("swebhdfs://hdfs@localhost?ssl_ca=/dev/null", "no PEM certificate"),
    ] {
        let error = open_pipeline(url).err().expect(url);
        assert!(format!("{error:#}").contains(expected_error), "{url}: {error:#}");
    }
}
