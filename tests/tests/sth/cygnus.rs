//! Compatibility with aggregates written by Cygnus.

use albireo_tests::{
    PipelineHarness, TestNotification, generate_unique_name,
    stores::mongodb::{
        STANDALONE, connect, get_collection, load_cygnus_sample, read_documents, restore_cygnus_collection,
    },
};
use itertools::Itertools;
use mongodb::bson::{Bson, Document, doc};

/// Posts twice the sample that Cygnus received, on top of its documents if `keep_cygnus_documents` is set.
/// Returns the documents of Cygnus and the resulting documents.
async fn post_twice(keep_cygnus_documents: bool) -> [Vec<Document>; 2] {
    let (client, prefix) = (connect(STANDALONE).await, generate_unique_name("c"));
    let stored: Vec<Document> = serde_json::from_str(&load_cygnus_sample("sth-month.json")).unwrap();
    let index = doc! { "_id.attrName": 1, "_id.resolution": 1, "_id.origin": 1 };
    let destination = restore_cygnus_collection(&client, &prefix, &stored[0], ("cyg_agg_opt", index.clone())).await;
    let cygnus_documents = read_documents(&client, &destination).await;
    if !keep_cygnus_documents {
        get_collection(&client, &destination).drop().await.unwrap();
    }
    let harness =
        PipelineHarness::new(&format!("sth+{STANDALONE}&profile=cygnus&db_prefix={prefix}&resolutions=month"));
    let sample = TestNotification::load_samples("orion-v2")
        .into_iter()
        .find(|sample| sample.name == "normalized-basic")
        .unwrap();
    for _ in 0..2 {
        harness.store_events(&harness.accept_at(&sample, "2027-01-02T07:00:00Z".parse().unwrap())).await;
    }
    let same_index = doc! { "createIndexes": &destination.name, "indexes": [{ "name": "cyg_agg_opt", "key": index }] };
    let response = client.database(&destination.namespace).run_command(same_index).await.unwrap();
    assert_eq!([response.get_i32("numIndexesBefore").unwrap(), response.get_i32("numIndexesAfter").unwrap()], [2, 2]);
    [cygnus_documents, read_documents(&client, &destination).await]
}

fn get_january_point(document: &Document) -> Document {
    document.get_array("points").unwrap().iter().find_map(Bson::as_document).unwrap().clone()
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn new_documents_match_cygnus_output() {
    let [mut cygnus_documents, mut actual] = post_twice(false).await;
    // Cygnus splits a string value at its dots into nested keys.
    cygnus_documents[1].get_array_mut("points").unwrap()[0] =
        doc! { "offset": 1, "samples": 2, "occur": { "2026-11-03T08:00:00．000Z": 2 } }.into();
    actual.iter_mut().for_each(|document| _ = document.remove("batch"));
    assert_eq!(format!("{actual:?}"), format!("{cygnus_documents:?}"));
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn aggregation_continues_in_cygnus_documents() {
    let [_, actual] = post_twice(true).await;
    let times = doc! { "2026-11-03T08:00:00": { "000Z": 2 }, "2026-11-03T08:00:00．000Z": 2 };
    let expected = [
        doc! { "offset": 1, "samples": 4, "occur": { "moderate": 4 } },
        doc! { "offset": 1, "samples": 4, "occur": times },
        doc! { "offset": 1, "samples": 4, "sum": 166.0, "sum2": 6889.0, "min": 41.5, "max": 41.5 },
        doc! { "offset": 1, "samples": 4, "sum": 92.0, "sum2": 2116.0, "min": 23.0, "max": 23.0 },
    ];
    assert_eq!(actual.iter().map(get_january_point).collect_vec(), expected);
}
