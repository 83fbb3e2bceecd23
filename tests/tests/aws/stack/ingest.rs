use albireo_core::Destination;
use albireo_tests::{
    PipelineHarness, TestNotification,
    aws::payload::{load_sample, read_event_file},
    build_attr,
    process::send_request,
    stores::mysql::MySql,
    suite::TestStore,
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{PUMP_TABLE, StackFixture};

pub async fn samples_are_stored_as_by_the_local_pipeline(fixture: &StackFixture) {
    let load_samples = |tenant| {
        TestNotification::load_accepted_samples().into_iter().map(|sample| sample.with_tenant(tenant)).collect_vec()
    };
    for sample in load_samples("remote") {
        fixture.stack.post_expecting_ok(&sample).await;
    }
    let harness = PipelineHarness::new(&fixture.build_root_url());
    let destinations = harness.resolve_destinations(&harness.store(&load_samples("here")).await);
    fixture.stack.wait_until_drained("mysql").await;

    let read_rows = async |destination: &Destination| {
        let fields = ["fiwareServicePath", "entityId", "entityType", "attrName", "attrType", "attrValue", "attrMd"];
        let records = MySql.read(harness.settings(), destination).await;
        records.iter().map(|record| fields.map(|field| record.get_text(field))).sorted().collect_vec()
    };
    let mut compared_row_count = 0;
    for local_destination in destinations {
        let expected = read_rows(&local_destination).await;
        assert_eq!(read_rows(&Destination { namespace: "remote".into(), ..local_destination }).await, expected);
        compared_row_count += expected.len();
    }
    assert!(compared_row_count > 100);
}

pub async fn oversized_and_sqs_invalid_bodies_are_stored_intact(fixture: &StackFixture) {
    let values = ["x".repeat(2 << 20), "\u{ffff}".into()];
    for value in &values {
        fixture
            .stack
            .post_expecting_ok(
                &TestNotification::build_v2(&[build_attr("note", "Text", json!(value))]).with_tenant("large"),
            )
            .await;
    }
    assert!(fixture.read_values("large", PUMP_TABLE).await == values);
}

pub async fn token_is_required_and_bound_to_its_tenant(fixture: &StackFixture) {
    let build_request = |path: &str, tenant, flow| {
        fixture
            .stack
            .build_request(path, &TestNotification::build_v2(&[build_attr("flow", "Number", flow)]).with_tenant(tenant))
    };
    let tenant_url = format!("/v2/notify/{}", fixture.acme_token);
    assert_eq!(send_request(build_request("/notify", "acme", 1)).await.0, 401);
    assert_eq!(send_request(build_request("/notify/guess", "acme", 2)).await.0, 401);
    assert_eq!(send_request(build_request(&tenant_url, "city", 3)).await.0, 403);
    assert_eq!(send_request(build_request(&tenant_url, "acme", 4)).await.0, 200);
    assert_eq!(send_request(build_request("/notify", "acme", 5).bearer_auth(&fixture.acme_token)).await.0, 200);

    assert_eq!(fixture.read_values("acme", PUMP_TABLE).await, ["4", "5"]);
    assert!(fixture.execute_sql("SHOW DATABASES LIKE 'city'").await.is_empty());
}

pub async fn duplicate_delivery_is_stored_once(fixture: &StackFixture) {
    let bodies = ["batch", "pointer"].map(|name| load_sample(name)["Records"][0]["body"].as_str().unwrap().to_owned());
    let pointer: Value = serde_json::from_str(&bodies[1]).unwrap();
    let put =
        fixture.stack.s3.put_object().bucket(fixture.stack.get_output("bucket")).key(pointer["s3"].as_str().unwrap());
    put.body(read_event_file("pointer-body.jsonl").into_bytes().into()).send().await.unwrap();
    for _ in 0..2 {
        for body in bodies.iter().chain(&bodies) {
            fixture.stack.send_to_queue("mysqlQueue", body).await;
        }
        for (room, value) in [(1, "30.73"), (2, "21.5"), (3, "18.25")] {
            assert_eq!(fixture.read_values("qsg", &format!("test_Room{room}_Room")).await, [value]);
        }
    }
}
