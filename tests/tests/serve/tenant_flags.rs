//! `--service`, `--tenant` and the sink option `tenant`, where a service and an NGSI-LD tenant differ only in case.

use albireo_tests::{TestNotification, generate_unique_name, process::send_request, stores::mysql};

use crate::{CliFixture, access::generate_token, assert_contains_all, build_flow_notification, post_expecting_ok};

fn build_ld_tenant_notification(tenant: &str, value: usize) -> TestNotification {
    build_flow_notification(value).without_header("Fiware-Service").with_header("NGSILD-Tenant", tenant)
}

#[tokio::test]
async fn history_reads_only_the_named_tenant() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    post_expecting_ok(&server, &build_flow_notification(1)).await;
    post_expecting_ok(&server, &build_ld_tenant_notification("Acme", 2)).await;
    post_expecting_ok(&server, &build_ld_tenant_notification("urn:Acme", 3)).await;
    server.wait_until_drained().await;
    for (flags, expected) in [
        ("--tenant Acme", "2"),
        ("--service Acme", "1"),
        ("--tenant acme", "1"),
        ("--tenant urn:Acme", "3"),
        ("--service urn:Acme", "3"),
    ] {
        assert_eq!(fixture.read_values(flags), [expected], "{flags}");
    }
    assert_contains_all(
        &fixture.run_expecting_failure("history --tenant ACME"),
        &["no history for NGSI-LD tenant ACME"],
    );
}

#[tokio::test]
async fn purge_deletes_only_the_named_tenants_dead_letters() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    for header in ["Fiware-Service", "NGSILD-Tenant"] {
        let notification = TestNotification::from_body("{}").without_header("Fiware-Service");
        assert_eq!(server.post(&notification.with_header(header, "Acme")).await.0, 400);
    }
    assert_eq!(fixture.run("dead-letters purge --tenant Acme"), "purged 1\n");
    assert_eq!(fixture.run_json_lines("dead-letters list --json")[0]["tenant"], "acme");
    assert_eq!(fixture.run("dead-letters purge --service Acme"), "purged 1\n");
}

#[tokio::test]
async fn token_authorises_only_the_named_kind_of_tenant() {
    let fixture = CliFixture::new();
    let [[service_token, service_entry], [ld_token, ld_entry]] =
        ["--service Acme", "--tenant Acme"].map(|flags| generate_token(&fixture, flags));
    let server = fixture.start_server(&format!("--token {service_entry} --token {ld_entry}"));
    for (token, expected_statuses) in [(service_token, [200, 403]), (ld_token, [403, 200])] {
        let notifications = [build_flow_notification(1).with_tenant("Acme"), build_ld_tenant_notification("Acme", 2)];
        for (notification, expected_status) in notifications.iter().zip(expected_statuses) {
            let (status, body) = send_request(server.request("/notify", notification).bearer_auth(&token)).await;
            assert_eq!(status, expected_status, "{body}");
        }
    }
}

#[test]
#[ignore = "needs MySQL"]
fn grant_covers_only_the_named_tenants_database() {
    let (fixture, name) = (CliFixture::new(), generate_unique_name("T"));
    let build_command_line = |arguments: &str| format!("grant --dry-run --sink {} {arguments}", mysql::URL);
    assert_contains_all(&fixture.run_expecting_failure(&build_command_line(&name)), &["ambiguous", "--tenant"]);

    let service_steps = fixture.run(&build_command_line(&format!("--service {name}")));
    let service_database = format!("`{}`", name.to_lowercase());
    assert_contains_all(&service_steps, &[&service_database]);
    assert_eq!(fixture.run(&build_command_line(&name.to_lowercase())), service_steps);

    let ld_steps = fixture.run(&build_command_line(&format!("--tenant {name}")));
    let destinations = fixture.run_json_lines(&format!("names --tenant {name} --entity Pump1 --format jsonl"));
    assert_contains_all(&ld_steps.replace('\\', ""), &[&format!("`{}`", destinations[0]["space"].as_str().unwrap())]);
    assert!(!ld_steps.contains(&service_database), "{ld_steps}");

    let other_tenants_sink = format!("grant --dry-run --sink {}?tenant=other --tenant {name}", mysql::URL);
    assert_eq!(fixture.run(&other_tenants_sink), "mysql: skipped, because it serves only another tenant\n");
}

#[tokio::test]
async fn single_tenant_sink_serves_only_the_named_kind_of_tenant() {
    let fixture = CliFixture::new();
    assert_contains_all(
        &fixture.run_expecting_failure("check --sink sqlite:?tenant=Acme"),
        &["ambiguous", "tenant=acme", "ld_tenant=true"],
    );
    let sinks = "--sink sqlite:a?tenant=acme --sink sqlite:b?tenant=Acme&ld_tenant=true&name=b";
    let server = fixture.start_server(sinks);
    post_expecting_ok(&server, &build_flow_notification(1).with_tenant("Acme")).await;
    post_expecting_ok(&server, &build_ld_tenant_notification("Acme", 2)).await;
    server.wait_until_drained().await;
    assert_eq!(fixture.read_values(&format!("{sinks} --service Acme")), ["1"]);
    assert_eq!(fixture.read_values(&format!("{sinks} --tenant Acme")), ["2"]);
    fixture.run_expecting_failure("history --sink sqlite:a --tenant Acme");
    fixture.run_expecting_failure("history --sink sqlite:b --service Acme");
}

#[test]
fn lambda_gateway_routes_an_ld_tenant() {
    let variables = [("ALBIREO_SINK".into(), "dynamodb:?tenant=Acme&ld_tenant=true".into())];
    let (_, routes) = albireo_aws::load_gateway_settings(variables).unwrap();
    assert_eq!(routes[0].tenant, Some(albireo_core::Tenant::from_ld_tenant("Acme")));
}

#[test]
fn from_cygnus_generates_a_sink_for_each_kind_of_tenant() {
    let fixture = CliFixture::new();
    std::fs::write(fixture.path().join("agent.conf"), include_str!("../../samples/agent.conf")).unwrap();
    let toml = fixture.run("from-cygnus agent.conf --service City --tenant Acme");
    assert_contains_all(&toml, &["tenant = \"city\"\n", "tenant = \"Acme\"\nld_tenant = true\n"]);
}
