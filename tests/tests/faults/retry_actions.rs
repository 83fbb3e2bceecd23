//! The retry actions of SQL errors too rare to occur in a fault scenario. A trigger raises each on the real server.

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    faults::load_generator::build_notification,
    stores::{mysql::MySql, postgresql::PostgreSql, sql::Sql},
    suite::SinkFixture,
};

/// Installs the trigger from `build_trigger_sql` on the table, and returns the status of an event that has had 99
/// delivery attempts.
async fn deliver_with_trigger<S: Sql>(build_trigger_sql: impl Fn(&str) -> String) -> EventStatus {
    let fixture = SinkFixture::<S>::new("");
    let build_event = || build_notification("", [1], 2, None);
    fixture.store([build_event()]).await;
    fixture.execute_sql(&build_trigger_sql(&format!("{}.sabotage", fixture.tenant))).await;
    fixture.harness.deliver_once(&fixture.accept([build_event()]), 99).await.remove(0)
}

async fn deliver_with_mysql_error(error_number: u16) -> EventStatus {
    let signal = format!("SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {error_number}");
    deliver_with_trigger::<MySql>(|name| format!("CREATE TRIGGER {name} BEFORE INSERT ON {{}} FOR EACH ROW {signal}"))
        .await
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn read_only_innodb_is_an_outage() {
    for error_number in [1015, 1874, 1881] {
        let status = deliver_with_mysql_error(error_number).await;
        assert!(matches!(status, EventStatus::Outage(_)), "{error_number}: {status:?}");
    }
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn full_or_corrupt_mysql_table_is_retried_without_an_outage() {
    for error_number in [1016, 1030, 1114, 1206, 1712, 1812, 3098] {
        let status = deliver_with_mysql_error(error_number).await;
        assert!(matches!(status, EventStatus::Retry(_)), "{error_number}: {status:?}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgresql_policy_and_publication_errors_are_retried() {
    for code in ["0A000", "55000"] {
        let body = format!("BEGIN RAISE USING ERRCODE = '{code}'; END");
        let build_trigger_sql = |name: &str| {
            format!(
                "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $${body}$$;
                 CREATE TRIGGER sabotage BEFORE INSERT ON {{}} EXECUTE FUNCTION {name}()"
            )
        };
        let status = deliver_with_trigger::<PostgreSql>(build_trigger_sql).await;
        assert!(matches!(status, EventStatus::Retry(_)), "{code}: {status:?}");
    }
}
