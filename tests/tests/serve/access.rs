//! Tokens and TLS.

use std::process::Command;

use albireo_tests::{
    TestNotification,
    faults::{
        block_sqlite_sink,
        monitor::{list_dead_letters, wait_for_log},
    },
    process::{Server, capture_stdout, run_expecting_failure, send_request},
};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{CliFixture, assert_contains_all, assert_error_response, build_flow_notification};

/// Returns a new token and its configuration entry.
pub fn generate_token(fixture: &CliFixture, flags: &str) -> [String; 2] {
    let generated = fixture.run_json_lines(&format!("token --json {flags}")).remove(0);
    ["token", "entry"].map(|key| generated[key].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn token_authorises_only_its_tenants() {
    let fixture = CliFixture::new();
    let ([tenant_token, tenant_entry], [admin_token, admin_entry]) =
        (generate_token(&fixture, "--service Acme"), generate_token(&fixture, ""));
    let server = fixture.start_server(&format!("--token {tenant_entry} --token {admin_entry}"));
    let post = async |token: &str, notification: TestNotification| {
        send_request(server.request("/notify", &notification).bearer_auth(token)).await
    };

    assert_error_response(server.post(&build_flow_notification(0)).await, 401, &["a token is required", "Bearer"]);
    assert_error_response(post("guess", build_flow_notification(0)).await, 401, &["not one of those configured"]);
    assert_error_response(
        post(&tenant_entry[..64], build_flow_notification(0)).await,
        401,
        &["not one of those configured"],
    );
    assert_error_response(
        post(&tenant_token, build_flow_notification(0).with_tenant("city")).await,
        403,
        &["may not write", "city"],
    );
    assert_error_response(
        post(&tenant_token, build_flow_notification(0).with_header("NGSILD-Tenant", "city")).await,
        403,
        &["city"],
    );
    assert!(list_dead_letters(fixture.path()).is_empty());

    assert_eq!(post(&tenant_token, build_flow_notification(1)).await.0, 200);
    assert_eq!(
        send_request(
            server.request(&format!("/v2/notify/{tenant_token}"), &build_flow_notification(2).with_tenant("ACME"))
        )
        .await
        .0,
        200
    );
    assert_eq!(post(&admin_token, build_flow_notification(3).with_tenant("city")).await.0, 200);
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values("--service acme"), ["1", "2"]);
    assert_eq!(fixture.read_values("--service city"), ["3"]);
}

#[tokio::test]
async fn secrets_are_not_logged_queued_or_dead_lettered() {
    let fixture = CliFixture::new();
    let (_blocker, [token, entry]) = (block_sqlite_sink(fixture.path(), "store"), generate_token(&fixture, ""));
    let mut command = fixture.build_command(&format!("serve --listen 127.0.0.1:0 --sink sqlite:store --token {entry}"));
    let server = Server::spawn(command.env("RUST_LOG", "trace"));
    let mut observed_text = String::new();
    for (notification, status) in [(build_flow_notification(1), 200), (TestNotification::from_body("not JSON"), 400)] {
        let notification = notification.with_header("X-Auth-Token", "keystone-secret");
        for request in [
            server.request(&format!("/notify/{token}"), &notification).bearer_auth("forwarded-secret"),
            server.request("/notify", &notification).bearer_auth(&token),
        ] {
            let response = send_request(request).await;
            assert_eq!(response.0, status);
            observed_text += &response.1;
        }
    }
    observed_text += &send_request(server.request(&format!("/wrong/{token}"), &build_flow_notification(1))).await.1;
    observed_text += &send_request(server.request("/metrics", &build_flow_notification(1)).bearer_auth(&token)).await.1;
    observed_text += &(fixture.run("dead-letters show") + &server.log());
    drop(server);
    for file in fixture.path().join("albireo-data").read_dir().unwrap() {
        observed_text += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    assert_contains_all(&observed_text, &["Pump1", &BASE64_STANDARD.encode("not JSON")]);
    for secret in [&token, "keystone-secret", "forwarded-secret"] {
        assert!(!observed_text.contains(secret), "{secret}");
    }
}

/// The address is reserved for documentation, so it cannot be bound even if the guard is broken.
#[test]
fn non_loopback_listener_requires_a_token_or_allow_unauthenticated() {
    let fixture = CliFixture::new();
    assert_contains_all(
        &fixture.run_expecting_failure("serve --listen 192.0.2.1:24700"),
        &["192.0.2.1:24700", "albireo token", "--allow-unauth"],
    );
    assert!(!fixture.path().join("albireo-data").exists());

    // `check` applies the same rule without binding the address.
    for address in ["0.0.0.0:24700", "[::]:24700"] {
        let build_check_command = || {
            let mut command = fixture.build_command("check");
            command.env("ALBIREO_LISTEN", address);
            command
        };
        assert_contains_all(&run_expecting_failure(&mut build_check_command()), &[address, "albireo token"]);
        capture_stdout(build_check_command().env("ALBIREO_TOKEN", &generate_token(&fixture, "")[1]));
        capture_stdout(build_check_command().env("ALBIREO_ALLOW_UNAUTHENTICATED", "true"));
    }
}

#[tokio::test]
async fn ingest_listener_supports_tls() {
    let fixture = CliFixture::new();
    for name in ["own", "other"] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=albireo -keyout {name}.key \
             -out {name}.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        );
        capture_stdout(Command::new("openssl").args(arguments.split_whitespace()).current_dir(fixture.path()));
    }
    let start_expecting_failure = |flags| fixture.run_expecting_failure(&format!("serve --listen 127.0.0.1:0 {flags}"));
    assert_contains_all(
        &start_expecting_failure("--tls-cert own.pem --tls-key other.key"),
        &["tls_key other.key does not match tls_cert own.pem"],
    );
    assert_contains_all(
        &start_expecting_failure("--tls-cert absent.pem --tls-key own.key"),
        &["tls_cert", "absent.pem"],
    );

    let server = fixture.start_server("--tls-cert own.pem --tls-key own.key");
    let certificate = reqwest::Certificate::from_pem(&std::fs::read(fixture.path().join("own.pem")).unwrap()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([certificate]).build().unwrap();
    let post = |url: &str, TestNotification { body, .. }| client.post(format!("{url}/notify")).body(body).send();
    assert!(post(&server.url.replace("https:", "http:"), build_flow_notification(1)).await.is_err());
    assert_eq!(post(&server.url, build_flow_notification(2)).await.unwrap().status(), 200);
    assert!(server.stop().success());
    assert_eq!(fixture.read_values(""), ["2"]);
}

/// Orion-LD forwards its client's `Authorization` header before the subscription's.
#[tokio::test]
async fn any_valid_token_among_several_is_accepted() {
    let fixture = CliFixture::new();
    let ([acme_token, acme_entry], [city_token, city_entry]) =
        (generate_token(&fixture, "--service acme"), generate_token(&fixture, "--service city"));
    let server = fixture.start_server(&format!("--token {acme_entry} --token {city_entry}"));
    let (acme, city) = (&*format!("Bearer {acme_token}"), &*format!("Bearer {city_token}"));
    for (headers, expected_status) in [
        (["Bearer client", acme], 200),
        ([acme, "Bearer client"], 200),
        (["Digest username=\"client\", realm=\"broker\"", acme], 200),
        ([city, acme], 200),
        (["Bearer client", city], 403),
        (["Bearer client", "Bearer other"], 401),
    ] {
        let build_request = || server.request("/notify", &build_flow_notification(1));
        let repeated = build_request().header("Authorization", headers[0]).header("Authorization", headers[1]);
        for request in [repeated, build_request().header("Authorization", headers.join(","))] {
            assert_eq!(send_request(request).await.0, expected_status, "{headers:?}");
        }
    }
    let request = server.request(&format!("/notify/{city_token}"), &build_flow_notification(1));
    assert_eq!(send_request(request.bearer_auth(&acme_token)).await.0, 200);
}

#[tokio::test]
async fn unauthorised_requests_are_logged_once_per_sender_tenant_and_status() {
    let fixture = CliFixture::new();
    let [token, entry] = generate_token(&fixture, "--service acme");
    let server = fixture.start_server(&format!("--token {entry}"));
    for _ in 0..20 {
        assert_eq!(send_request(server.request("/notify/expired-secret", &build_flow_notification(1))).await.0, 401);
    }
    let notification = build_flow_notification(1).with_tenant("city");
    assert_eq!(send_request(server.request("/notify", &notification).bearer_auth(&token)).await.0, 403);
    wait_for_log(&server, "status=403").await;

    let log = server.log();
    let [first, second] = log.lines().filter(|line| line.contains(" WARN ")).collect::<Vec<_>>()[..] else {
        panic!("expected two warnings: {log}")
    };
    assert_contains_all(first, &["sender=127.0.0.1", r#"tenant="acme""#, "status=401"]);
    assert_contains_all(second, &["sender=127.0.0.1", r#"tenant="city""#, "suppressed=19"]);
    assert!(!log.contains("expired-secret") && !log.contains(&token), "{log}");
}
