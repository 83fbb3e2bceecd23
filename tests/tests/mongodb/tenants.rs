//! Tenants' databases and users.

use albireo_core::{
    Tenant,
    naming::append_hash,
    pipeline::EventStatus,
    sink::{Grant, GrantRequest},
};
use albireo_tests::{
    PipelineHarness, generate_unique_name,
    stores::mongodb::{STANDALONE, connect},
};
use mongodb::{
    Client,
    bson::{Document, doc},
};

use crate::build_flow;

async fn grant_access(url: &str, service: &str, write: bool, dry_run: bool) -> anyhow::Result<Grant> {
    let request =
        GrantRequest { tenant: Tenant::from_service(service.to_owned()), write, dry_run, password: "granted".into() };
    Ok(PipelineHarness::new(url).pipeline.sink().grant_access(&request).await?.unwrap())
}

/// Returns the document count, or `None` if the server rejects the query.
async fn count_documents(client: &Client, database: &str, collection: &str) -> Option<u64> {
    client.database(database).collection::<Document>(collection).count_documents(doc! {}).await.ok()
}

fn build_user_url(user: &str) -> String {
    STANDALONE.replace("root:secret", &format!("{user}:granted"))
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn a_granted_user_accesses_only_its_tenant() {
    let (tenant, other_tenant, sth_url) =
        (generate_unique_name("t"), generate_unique_name("t"), format!("sth+{STANDALONE}&db_prefix=agg_"));
    assert!(grant_access(STANDALONE, &tenant, false, true).await.unwrap().secret.is_none());
    let created = grant_access(STANDALONE, &tenant, false, false).await.unwrap();
    assert!(created.secret.is_some() && created.user == format!("albireo_{tenant}"));
    assert!(grant_access(&sth_url, &tenant, false, false).await.unwrap().secret.is_none());
    for url in [STANDALONE, &sth_url] {
        PipelineHarness::new(url)
            .store(&[build_flow(1).with_tenant(&tenant), build_flow(2).with_tenant(&other_tenant)])
            .await;
    }

    let user = connect(&build_user_url(&created.user)).await;
    assert_eq!(count_documents(&user, &tenant, "/plant").await, Some(1));
    assert_eq!(count_documents(&user, &format!("agg_{tenant}"), "/plant.aggr").await, Some(3));
    assert_eq!(count_documents(&user, &other_tenant, "/plant").await, None);
    assert_eq!(count_documents(&user, "albireo", "collections").await, None);
    for write in [false, true, false] {
        grant_access(STANDALONE, &tenant, write, false).await.unwrap();
        assert_eq!(user.database(&tenant).collection("notes").insert_one(doc! {}).await.is_ok(), write);
    }
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn an_unmanaged_user_is_not_altered() {
    let (tenant, admin) = (generate_unique_name("t"), connect(STANDALONE).await.database("admin"));
    let user = format!("albireo_{tenant}");
    admin.run_command(doc! { "createUser": &user, "pwd": "theirs", "roles": [] }).await.unwrap();
    let before = admin.run_command(doc! { "usersInfo": &user }).await.unwrap();
    assert!(grant_access(STANDALONE, &tenant, true, false).await.unwrap_err().to_string().contains("did not create"));
    assert_eq!(admin.run_command(doc! { "usersInfo": &user }).await.unwrap(), before);
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn a_forbidden_database_blocks_no_other_tenant() {
    let (allowed, forbidden, user) =
        (generate_unique_name("t"), generate_unique_name("t"), generate_unique_name("writer"));
    let roles = ["albireo", &allowed].map(|database| doc! { "role": "readWrite", "db": database }).to_vec();
    let admin = connect(STANDALONE).await.database("admin");
    admin.run_command(doc! { "createUser": &user, "pwd": "granted", "roles": roles }).await.unwrap();
    for scheme_prefix in ["", "sth+"] {
        let harness = PipelineHarness::new(&format!("{scheme_prefix}{}", build_user_url(&user)));
        let events = [&allowed, &forbidden].map(|tenant| harness.accept(&build_flow(1).with_tenant(tenant))).concat();
        let statuses = harness.deliver_once(&events, 9).await;
        assert!(
            matches!(&statuses[..], [EventStatus::Stored, EventStatus::Retry(reason)] if reason.contains("readWrite")),
            "{statuses:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn services_with_the_same_encoded_name_are_isolated() {
    let (prefix, url) = (generate_unique_name("t"), format!("{STANDALONE}&profile=cygnus"));
    let [first, second] = ["_a", ".a"].map(|suffix| format!("{prefix}{suffix}"));
    let shared_database = format!("sth_{first}");
    grant_access(&url, &second, false, true).await.unwrap();
    PipelineHarness::new(&url)
        .store(&[
            build_flow(1).with_tenant(&first),
            build_flow(2).with_tenant(&second),
            build_flow(3).with_tenant(&first),
        ])
        .await;
    PipelineHarness::new(&url)
        .store(&[build_flow(4).with_tenant(&second), build_flow(5).with_tenant(&first.to_uppercase())])
        .await;

    let (client, name) = (connect(STANDALONE).await, "sth_/plant_Pump1_Pump");
    assert_eq!(count_documents(&client, &shared_database, name).await, Some(3));
    let user = connect(&build_user_url(&grant_access(&url, &second, false, false).await.unwrap().user)).await;
    assert_eq!(count_documents(&user, &append_hash(&shared_database, &second, 63), name).await, Some(2));
    assert_eq!(count_documents(&user, &shared_database, name).await, None);
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn an_existing_database_that_differs_in_case_is_reused() {
    let (tenant, client) = (generate_unique_name("t"), connect(STANDALONE).await);
    client.database(&tenant.to_uppercase()).create_collection("older").await.unwrap();
    PipelineHarness::new(STANDALONE).store(&[build_flow(1).with_tenant(&tenant)]).await;
    assert_eq!(count_documents(&client, &tenant.to_uppercase(), "/plant").await, Some(1));
}
