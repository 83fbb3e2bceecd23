//! The spool's quotas, and the reclaiming of its disk space.

use albireo_tests::{
    TestNotification,
    faults::{
        block_sqlite_sink,
        monitor::{get_metric, list_dead_letters, wait_for_log, wait_for_sink_health},
    },
    process::Server,
    wait_until,
};

use crate::{
    CliFixture, assert_contains_all, assert_error_response, build_flow_notification, build_large_notification,
    dead_letters::start_with_dead_letters, post_expecting_ok,
};

/// Posts `notification` until the status is 503. Returns that response and the number of earlier requests.
async fn post_until_full(server: &Server, notification: &TestNotification) -> ((u16, String), usize) {
    for accepted_count in 0..100 {
        if let response @ (503, _) = server.post(notification).await {
            return (response, accepted_count);
        }
    }
    panic!("no status 503 after 100 requests");
}

#[tokio::test]
async fn full_queue_rejects_only_its_sink_and_tenant() {
    let fixture = CliFixture::new();
    let (blocker, notification) = (block_sqlite_sink(fixture.path(), "late"), build_large_notification(10_000));
    let server =
        fixture.start_server_with_config("spool_limit = '200 kB'", "--sink sqlite: --sink sqlite:late?name=late");
    // Let the healthy sink drain after each notification, so that only `late` fills its quota.
    for _ in 0..9 {
        post_expecting_ok(&server, &notification).await;
        wait_for_sink_health(&server, "sqlite", "events", 0).await;
    }
    let (response, extra_count) = post_until_full(&server, &notification).await;
    assert_error_response(response, 503, &["could not be queued", "spool quota is exhausted", "for late"]);
    assert!(extra_count <= 1, "one tenant may use half of spool_limit, but {extra_count} more were accepted");
    wait_for_log(&server, "THE SPOOL IS FULL").await;
    assert_contains_all(&server.log(), &["spool_limit", "acme"]);
    assert_eq!(get_metric(&server, "albireo_spool_overflow_total", &["late", "acme"]).await, 1.0);
    assert_eq!(get_metric(&server, "albireo_requests_refused_total", &["acme", "503"]).await, 1.0);
    post_expecting_ok(&server, &notification.clone().with_tenant("city")).await;

    drop(blocker);
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme").len(), 9 + extra_count + 1);
    assert_eq!(fixture.read_values("--service acme --sink sqlite:late").len(), 9 + extra_count);
    post_expecting_ok(&server, &notification).await;
}

#[tokio::test]
async fn full_dead_letter_store_returns_503_instead_of_400() {
    let fixture = CliFixture::new();
    let (server, invalid_notification) = (
        fixture.start_server_with_config("dead_letter_limit = '100 kB'", ""),
        TestNotification::from_body("x".repeat(5000)).with_tenant("acme"),
    );
    let (response, dead_letter_count) = post_until_full(&server, &invalid_notification).await;
    assert_error_response(response, 503, &["JSON", "writing its dead letter failed"]);
    assert_eq!(list_dead_letters(fixture.path()).len(), dead_letter_count);
    wait_for_log(&server, "THE DEAD LETTERS ARE FULL").await;
    assert_eq!(get_metric(&server, "albireo_spool_overflow_total", &["gateway", "acme"]).await, 1.0);

    assert_eq!(server.post(&invalid_notification.clone().with_tenant("city")).await.0, 400);
    post_expecting_ok(&server, &build_large_notification(1)).await;
    fixture.run("dead-letters purge --service acme");
    assert_eq!(server.post(&invalid_notification).await.0, 400);
}

#[tokio::test]
async fn event_stays_queued_if_it_cannot_be_dead_lettered() {
    let fixture = CliFixture::new();
    drop(start_with_dead_letters(&fixture).await);
    fixture.run("dead-letters replay");
    let server = fixture.start_server_with_config("dead_letter_limit = '1 B'", "");
    wait_for_log(&server, "THE DEAD LETTERS ARE FULL").await;
    post_expecting_ok(&server, &build_flow_notification(777)).await;
    let check_stored = async || fixture.read_values("--service acme").contains(&"777".into()).then_some(());
    wait_until("the valid event is stored", check_stored).await;
    wait_for_sink_health(&server, "sqlite", "events", 2).await;
    assert!(list_dead_letters(fixture.path()).is_empty());
}

#[tokio::test]
async fn spool_shrinks_after_draining() {
    let fixture = CliFixture::new();
    let blocker = block_sqlite_sink(fixture.path(), "store");
    let server = fixture.start_server("--sink sqlite:store");
    let list_files = || fixture.path().join("albireo-data").read_dir().unwrap().flatten();
    let get_spool_bytes = || list_files().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
    for _ in 0..20 {
        post_expecting_ok(&server, &build_large_notification(500_000)).await;
    }
    assert!(get_spool_bytes() > 10_000_000);
    drop(blocker);
    wait_until("the spool has shrunk", async || (get_spool_bytes() < 500_000).then_some(())).await;
    assert_eq!(fixture.read_values("--service acme --sink sqlite:store").len(), 20);
}
