use albireo_core::Event;
use albireo_tests::{
    PipelineHarness, TestNotification,
    aws::payload::{build_aged_batch, get_failed_ids, load_sample},
    build_attr,
    process::capture_stdout,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use uuid::{NoContext, Uuid};

use super::{PUMP_TABLE, StackFixture};

pub async fn rotated_password_is_reloaded(fixture: &StackFixture) {
    let notify = async |flow: u8| {
        fixture
            .stack
            .post_expecting_ok(
                &TestNotification::build_v2(&[build_attr("flow", "Number", flow)]).with_tenant("rotated"),
            )
            .await
    };
    notify(1).await;
    fixture.stack.wait_until_drained("mysql").await;

    fixture
        .execute_sql("CREATE USER clone IDENTIFIED BY 'second-password'; GRANT ALL ON *.* TO clone; DROP USER writer")
        .await;
    fixture.stack.put_secret("mysql", r#"{"engine":"mysql","username":"clone","password":"second-password"}"#).await;
    fixture.mysql.command("restart");
    notify(2).await;
    assert_eq!(fixture.read_values("rotated", PUMP_TABLE).await, ["1", "2"]);
}

/// Stores an event, and backdates it and its ledger entry by `days`.
async fn store_backdated_event(fixture: &StackFixture, days: i64) -> String {
    let received = Timestamp::now() - SignedDuration::from_hours(days * 24);
    let second = received.as_second();
    let id = Uuid::new_v7(uuid::Timestamp::from_unix(NoContext, second as u64, 0));
    let notification = TestNotification::build_v2(&[build_attr("flow", "Number", days)]).with_tenant("aged");
    let fresh = PipelineHarness::new("log:").accept_at(&notification, received).remove(0);
    let event = fresh.replace(&Event::parse(&fresh).unwrap().id.notification.to_string(), &id.to_string());
    fixture.stack.send_to_queue("mysqlQueue", &event).await;
    fixture.stack.wait_until_drained("mysql").await;
    fixture
        .execute_sql(&format!("UPDATE albireo.ledger_mysql SET written = {second} WHERE high >> 16 = {second}000"))
        .await;
    event
}

pub async fn ledger_entry_of_an_expired_uncertain_write_is_retained(fixture: &StackFixture) {
    store_backdated_event(fixture, 50).await;
    // Simulates a lost commit reply for this event, followed by a long outage.
    let event = store_backdated_event(fixture, 40).await;
    fixture.mysql.command("stop");
    let redelivery = build_aged_batch(&[event], 600, SignedDuration::from_hours(13 * 24));
    assert!(get_failed_ids(&fixture.stack.invoke("mysql", &redelivery)).is_empty());
    fixture.mysql.command("start");

    assert_eq!(fixture.stack.invoke("mysql", &load_sample("maintain")), json!({"finished": true}));
    let old_entries =
        fixture.execute_sql("SELECT high FROM albireo.ledger_mysql WHERE written < UNIX_TIMESTAMP() - 86400").await;
    assert_eq!(old_entries.len(), 1);
    assert!(fixture.stack.list_dead_letters("aged")[0].reason.starts_with("the message was queued for 12 days"));
    capture_stdout(&mut fixture.stack.build_dead_letters_command(&["replay", "--service", "aged"]));
    assert_eq!(fixture.read_values("aged", PUMP_TABLE).await, ["40", "50"]);
    let markers = fixture.stack.s3.list_objects_v2().bucket(fixture.stack.get_output("bucket")).prefix("in-doubt/");
    assert_eq!(markers.send().await.unwrap().contents(), []);
}
