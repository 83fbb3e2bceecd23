//! Health, metrics and the version.

use albireo_tests::{
    TestNotification,
    faults::{
        block_sqlite_sink,
        monitor::{find_metric, get_health, get_metric, wait_for_sink_health},
    },
    process::send_request,
    stub::build_client,
};

use crate::{CliFixture, access::generate_token, assert_contains_all, build_flow_notification, post_expecting_ok};

#[tokio::test]
async fn health_and_metrics_report_the_state_of_each_sink() {
    let fixture = CliFixture::new();
    let blocker = block_sqlite_sink(fixture.path(), "late");
    let server = fixture.start_server("--sink sqlite: --sink sqlite:late?name=late");
    assert_contains_all(&server.get("/v1/version").await.1, &[r#""success":"true""#, env!("CARGO_PKG_VERSION")]);
    for notification in
        [build_flow_notification(1), build_flow_notification(2), build_flow_notification(3).with_tenant("city")]
    {
        post_expecting_ok(&server, &notification).await;
    }
    server.post(&TestNotification::from_body("{}").with_tenant("city")).await;
    wait_for_sink_health(&server, "sqlite", "events", 0).await;
    wait_for_sink_health(&server, "late", "state", "down").await;

    for path in ["/health", "/health/live", "/health/ready"] {
        assert_eq!(server.get(path).await.0, 200);
    }
    let health = get_health(&server).await;
    assert!(health["status"] == "degraded" && health["sinks"]["late"]["events"] == 3, "{health}");
    assert_contains_all(health["sinks"]["late"]["reason"].as_str().unwrap(), &["cannot create late"]);
    for (name, labels, expected) in [
        ("events_received_total", &["acme"][..], 2.0),
        ("requests_refused_total", &["city", "400"], 1.0),
        ("events_stored_total", &["sqlite", "acme"], 2.0),
        ("events_parked_total", &["gateway", "city"], 1.0),
        ("dead_letters", &["gateway"], 1.0),
        ("backlog_events", &["late"], 3.0),
        ("sink_up", &["late"], 0.0),
        ("sink_up", &["sqlite"], 1.0),
    ] {
        assert_eq!(get_metric(&server, &format!("albireo_{name}"), labels).await, expected, "{name} {labels:?}");
    }
    // The counter has no series until the sink stores its first event.
    assert_eq!(find_metric(&server, "albireo_events_stored_total", &["late"]).await, None);
    for name in ["events_retried_total", "backlog_bytes", "backlog_age_seconds", "write_seconds_bucket"] {
        assert!(get_metric(&server, &format!("albireo_{name}"), &["late"]).await > 0.0, "{name}");
    }

    drop(blocker);
    server.wait_until_drained().await;
    assert_eq!(get_health(&server).await["status"], "ok");
    assert_eq!(get_metric(&server, "albireo_events_stored_total", &["late"]).await, 3.0);
    for labels in [&["sqlite"][..], &["late"], &[]] {
        assert_eq!(get_metric(&server, "albireo_backlog_age_seconds", labels).await, 0.0, "{labels:?}");
    }
}

#[tokio::test]
async fn tenant_labels_are_bounded() {
    let fixture = CliFixture::new();
    let _blocker = block_sqlite_sink(fixture.path(), "store");
    let server = fixture.start_server("--sink sqlite:store");
    for tenant in 0..130 {
        post_expecting_ok(&server, &build_flow_notification(1).with_tenant(&format!("t{tenant}"))).await;
    }
    assert_eq!(get_metric(&server, "albireo_events_received_total", &["other"]).await, 30.0);
}

#[tokio::test]
async fn metrics_and_outage_reasons_require_an_admin_token_or_the_admin_listener() {
    const ADMIN_ADDRESS: &str = "127.0.0.1:24701";
    let fixture = CliFixture::new();
    let (_blocker, [tenant_token, tenant_entry], [admin_token, admin_entry]) = (
        block_sqlite_sink(fixture.path(), "store"),
        generate_token(&fixture, "--service acme"),
        generate_token(&fixture, ""),
    );
    let server = fixture.start_server(&format!(
        "--sink sqlite:store --token {tenant_entry} --token {admin_entry} --admin-listen {ADMIN_ADDRESS}"
    ));
    send_request(server.request("/notify", &build_flow_notification(1)).bearer_auth(&tenant_token)).await;
    wait_for_sink_health(&server, "sqlite", "state", "down").await;

    let admin_url = format!("http://{ADMIN_ADDRESS}");
    for (url, token, is_authorised) in [
        (&server.url, "", false),
        (&server.url, &tenant_token, false),
        (&server.url, &admin_token, true),
        (&admin_url, "", true),
    ] {
        let get = |path| send_request(build_client().get(format!("{url}{path}")).bearer_auth(token));
        let (metrics, health) = (get("/metrics").await, get("/health").await);
        assert_eq!((metrics.0, health.0), (if is_authorised { 200 } else { 401 }, 200));
        assert_eq!([metrics.1.contains("acme"), health.1.contains("cannot create")], [is_authorised; 2]);
    }
    assert_eq!(
        send_request(
            build_client().post(format!("{admin_url}/notify/{admin_token}")).body(build_flow_notification(1).body)
        )
        .await
        .0,
        404
    );
}
