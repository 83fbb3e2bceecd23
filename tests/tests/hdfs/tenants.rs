//! Ownership and access control of tenant directories.

use albireo_core::sink::Grant;
use albireo_tests::{
    PipelineHarness, TestNotification, build_attr, generate_unique_name,
    stores::hdfs::{Hdfs, NAME_NODE, User},
    suite::SinkFixture,
};
use reqwest::Method;

use crate::{build_flow_notification, get_superuser, store_and_read};

async fn get_owner_and_mode(path: &str) -> [String; 2] {
    let status = get_superuser().status(path).await;
    ["owner", "permission"].map(|field| status[field].as_str().unwrap_or_default().to_owned())
}

async fn grant_access(fixture: &SinkFixture<Hdfs>, write: bool) -> anyhow::Result<Grant> {
    fixture.grant(write, false).await
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn tenant_directory_is_private_even_when_recreated() {
    let fixture = SinkFixture::<Hdfs>::new("");
    let tenant_directory = format!("/user/{}", fixture.tenant);
    for _ in 0..2 {
        let (path, text) = store_and_read(&fixture, [build_flow_notification(1)]).await;
        assert_eq!(text.lines().count(), 1);
        assert_eq!(get_owner_and_mode(&tenant_directory).await, [&fixture.tenant, "500"]);
        assert_eq!(User::new(&fixture.tenant).read(&path).await, Ok(text));
        assert_eq!(User::new("stranger").read(&path).await, Err(403));
        get_superuser().call(Method::DELETE, &tenant_directory, "DELETE&recursive=true", "").await;
    }
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn granted_user_can_access_only_its_tenants_files() {
    for (options, root) in [("", "/user"), ("service_as_namespace=false", "/user/hdfs")] {
        let (fixture, other) = (SinkFixture::<Hdfs>::new(options), SinkFixture::<Hdfs>::new(options));
        let store = async |fixture: &SinkFixture<Hdfs>, id: &str| {
            fixture
                .harness
                .store_events(&fixture.accept([TestNotification::build_entity(id, &[build_attr("flow", "Number", 1)])]))
                .await;
            format!("{root}/{}/plant/{id}_Pump/{id}_Pump.txt", fixture.tenant)
        };
        assert_ne!(fixture.grant(true, true).await.unwrap().steps, [""; 0]);
        assert!(get_superuser().status(&format!("{root}/{}", fixture.tenant)).await.is_null());

        let user = User::new(&grant_access(&fixture, false).await.unwrap().user);
        let probe_access = async |path: &str| (user.read(path).await.is_ok(), user.append(path, "\n").await);
        let early = store(&fixture, "Early").await;
        assert_eq!(probe_access(&early).await, (true, false));
        assert_eq!(probe_access(&store(&other, "Foreign").await).await, (false, false));

        grant_access(&fixture, true).await.unwrap();
        let late = store(&fixture, "Late").await;
        assert_eq!([probe_access(&early).await, probe_access(&late).await], [(true, true); 2]);
        assert_eq!(User::new(&other.tenant).read(&late).await, Err(403));

        grant_access(&fixture, false).await.unwrap();
        let last = store(&fixture, "Last").await;
        assert_eq!(
            [probe_access(&early).await, probe_access(&late).await, probe_access(&last).await],
            [(true, false); 3]
        );
    }
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn unmanaged_directory_is_used_but_never_altered() {
    let fixture = SinkFixture::<Hdfs>::new("");
    let tenant_directory = format!("/user/{}", fixture.tenant);
    get_superuser().put(&tenant_directory, "MKDIRS").await;
    get_superuser().put(&tenant_directory, "SETOWNER&owner=alice").await;
    store_and_read(&fixture, [build_flow_notification(1)]).await;
    assert!(grant_access(&fixture, true).await.unwrap_err().to_string().contains("did not create"));
    assert_eq!(get_owner_and_mode(&tenant_directory).await, ["alice", "755"]);

    get_superuser().put(&tenant_directory, "SETXATTR&xattr.name=user.albireo&flag=CREATE").await;
    grant_access(&fixture, false).await.unwrap();
    assert_eq!(get_owner_and_mode(&tenant_directory).await, [&fixture.tenant, "500"]);
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn user_name_is_derived_for_a_tenant_that_is_not_a_valid_user_name() {
    let fixture = SinkFixture { tenant: generate_unique_name("4"), ..SinkFixture::<Hdfs>::new("") };
    let (path, text) = store_and_read(&fixture, [build_flow_notification(1)]).await;
    assert_eq!(User::new(&grant_access(&fixture, false).await.unwrap().user).read(&path).await, Ok(text));
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn non_superuser_keeps_ownership_of_private_tenant_directories() {
    let user = generate_unique_name("cygnus");
    let harness = PipelineHarness::new(&format!("webhdfs://{user}@{NAME_NODE}?profile=cygnus"));
    let fixture = SinkFixture { harness, ..SinkFixture::<Hdfs>::new("") };
    get_superuser().put(&format!("/user/{user}"), "MKDIRS").await;
    get_superuser().put(&format!("/user/{user}"), &format!("SETOWNER&owner={user}")).await;
    fixture.harness.store_events(&fixture.accept([build_flow_notification(1)])).await;
    assert_eq!(get_owner_and_mode(&format!("/user/{user}/{}", fixture.tenant)).await, [&user, "700"]);
    assert!(grant_access(&fixture, false).await.unwrap_err().to_string().contains("SETOWNER"));

    get_superuser().put(&format!("/user/{user}"), "SETPERMISSION&permission=700").await;
    assert!(grant_access(&fixture, false).await.unwrap_err().to_string().contains("chmod o+x"));
}
