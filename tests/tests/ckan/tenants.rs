//! Package ownership and access control.

use std::time::Duration;

use albireo_core::{Destination, pipeline::EventStatus};
use albireo_tests::{
    PipelineHarness,
    stores::ckan::{Ckan, call_action, call_with_token, find_resource, read_records},
    suite::SinkFixture,
};
use secrecy::ExposeSecret;
use serde_json::json;

use crate::{build_flow, deliver_last_attempt, get_default_destination, get_values};

/// Returns whether `token` can read, and whether it can write, the resource of the tenant's `Pump1`.
async fn probe_permissions(token: &str, fixture: &SinkFixture<Ckan>) -> [bool; 2] {
    let input = json!({ "resource_id": find_resource(&get_default_destination(fixture)).await.unwrap() });
    let mut permissions = [false; 2];
    for (is_allowed, action) in permissions.iter_mut().zip(["datastore_search", "datastore_upsert"]) {
        let (status, text) = call_with_token(token, action, &input).await;
        assert!(matches!(status, 200 | 403), "{text}");
        *is_allowed = status == 200;
    }
    permissions
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn packages_are_private_by_default() {
    for (options, is_public) in [("", false), ("profile=cygnus", false), ("private=false", true)] {
        let fixture = SinkFixture::<Ckan>::new(options);
        fixture.store([build_flow(1)]).await;
        assert_eq!(probe_permissions("", &fixture).await, [is_public, false], "{options}");
    }
}

/// Service `a_plant` with the root path and service `a` with `/plant` both resolve to package `a_plant`.
#[tokio::test]
#[ignore = "needs CKAN"]
async fn another_organizations_package_is_never_written_to() {
    let mut fixture = SinkFixture::<Ckan>::new("");
    let conflicting = SinkFixture { tenant: format!("{}_plant", fixture.tenant), ..SinkFixture::<Ckan>::new("") };
    conflicting.store([build_flow(1).with_header("Fiware-ServicePath", "/")]).await;
    assert_eq!(get_values(&fixture.store([build_flow(2)]).await), ["1"]);

    // The fallback package stays in use after a restart, even when the conflicting package has been purged.
    call_action("dataset_purge", json!({ "id": conflicting.tenant })).await;
    fixture.harness = PipelineHarness::new(&fixture.url);
    assert_eq!(fixture.store([build_flow(3)]).await, []);
    let organization =
        call_action("organization_show", json!({ "id": fixture.tenant, "include_datasets": true })).await;
    let container = organization["packages"][0]["name"].as_str().map(String::from);
    assert_eq!(
        get_values(&fixture.read_destinations([Destination { container, ..get_default_destination(&fixture) }]).await),
        ["2", "3"]
    );
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_deleted_package_is_never_written_to() {
    let fixture = SinkFixture::<Ckan>::new("");
    fixture.store([build_flow(1)]).await;
    let old_resource = find_resource(&get_default_destination(&fixture)).await.unwrap();
    call_action("package_delete", json!({ "id": get_default_destination(&fixture).container })).await;
    // The sink caches a package for one second.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(get_values(&fixture.store([build_flow(2)]).await), ["2"]);
    assert_eq!(get_values(&read_records(&old_resource).await), ["1"]);
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn events_for_a_deleted_organization_are_retried() {
    let fixture = SinkFixture::<Ckan>::new("");
    call_action("organization_create", json!({ "name": fixture.tenant })).await;
    call_action("organization_delete", json!({ "id": fixture.tenant })).await;
    let status = deliver_last_attempt(&fixture, build_flow(1)).await;
    assert!(matches!(&status, EventStatus::Retry(reason) if reason.contains("restore or purge")), "{status:?}");
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn events_are_retried_until_a_group_with_the_tenant_name_is_purged() {
    let fixture = SinkFixture::<Ckan>::new("");
    call_action("group_create", json!({ "name": fixture.tenant })).await;
    let status = deliver_last_attempt(&fixture, build_flow(1)).await;
    assert!(matches!(&status, EventStatus::Retry(reason) if reason.contains("rename or purge")), "{status:?}");
    call_action("group_purge", json!({ "id": fixture.tenant })).await;
    assert_eq!(get_values(&fixture.store([build_flow(1)]).await), ["1"]);
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_granted_user_accesses_only_its_tenant() {
    let (fixture, other) = (SinkFixture::<Ckan>::new(""), SinkFixture::<Ckan>::new(""));
    let planned = fixture.grant(false, true).await.unwrap();
    assert!(call_action("user_show", json!({ "id": planned.user })).await.is_null());
    assert!(call_action("organization_show", json!({ "id": fixture.tenant })).await.is_null());

    let granted = fixture.grant(false, false).await.unwrap();
    assert_eq!((granted.user, granted.steps), (format!("albireo_{}", fixture.tenant), planned.steps));
    let token = granted.secret.unwrap();
    tokio::join!(fixture.store([build_flow(1)]), other.store([build_flow(2)]));
    assert_eq!(probe_permissions(token.expose_secret(), &fixture).await, [true, false]);
    for write in [true, false] {
        assert!(fixture.grant(write, false).await.unwrap().secret.is_none());
        assert_eq!(probe_permissions(token.expose_secret(), &fixture).await, [true, write]);
        assert_eq!(probe_permissions(token.expose_secret(), &other).await, [false, false]);
    }
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn an_unmanaged_user_is_not_altered() {
    let fixture = SinkFixture::<Ckan>::new("");
    let name = format!("albireo_{}", fixture.tenant);
    call_action(
        "user_create",
        json!({ "name": name, "email": format!("{name}@example.org"), "password": "their own" }),
    )
    .await;
    assert!(fixture.grant(true, false).await.unwrap_err().to_string().contains("did not create"));
    assert_eq!(call_action("organization_list_for_user", json!({ "id": name, "permission": "read" })).await, json!([]));
}
