//! URIs, authentication and outages.

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    PipelineHarness, generate_unique_name, open_pipeline,
    servers::DedicatedServer,
    stores::mongodb::{STANDALONE, build_replica_set_url, connect, read_documents},
};
use mongodb::bson::{Document, doc};

use crate::build_flow;

fn get_open_error(url: &str) -> Option<String> {
    let result = open_pipeline(url);
    result.err().map(|error| format!("{error:#}"))
}

async fn get_outage_reason(url: &str) -> String {
    let harness = PipelineHarness::new(url);
    match &harness.deliver_once(&harness.accept(&build_flow(1).with_tenant(&generate_unique_name("t"))), 9).await[..] {
        [EventStatus::Outage(reason)] => reason.to_string(),
        other => panic!("expected an outage, got {other:?}"),
    }
}

/// Constructing the sink makes no DNS query and opens no connection.
#[tokio::test]
async fn standard_uris_are_accepted_unchanged() {
    for url in [
        "mongodb+srv://app:p%40ss%2Fword@cluster0.example.invalid/?retryWrites=true&w=majority&appName=Cluster0",
        "mongodb://127.0.0.1:24290,127.0.0.1:24291/admin?replicaSet=rs0&readPreference=secondaryPreferred",
        "mongodb://app:password@127.0.0.1:24290?authsource=admin&ssl=true&socketTimeoutMS=5000&compressors=zstd",
    ] {
        assert_eq!((get_open_error(url), get_open_error(&format!("sth+{url}"))), (None, None), "{url}");
    }
}

#[tokio::test]
async fn invalid_settings_fail_at_startup() {
    for (url_suffix, expected) in [
        ("+srv://app:hunter2x@cluster0.example.invalid:27017", "port"),
        ("://app:hunter2x@127.0.0.1:24290/?replicaSett=rs0", "replicaSet\""),
        ("://app:hunter2x@127.0.0.1:24290/?w=0", "w=0"),
        ("://127.0.0.1:24290/?collections_size=8192", "max_documents"),
        ("://127.0.0.1:24290/?row_fields=recvTime,attrValue", "entityId"),
    ] {
        let error = get_open_error(&format!("mongodb{url_suffix}")).unwrap();
        assert!(error.contains(expected) && !error.contains("hunter2x"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs MongoDB's replica set"]
async fn a_replica_set_is_written_over_verified_tls() {
    let url = build_replica_set_url("tls/ca.pem");
    let harness = PipelineHarness::new(&format!("{url}&last_data_mode=both"));
    let events = harness.store(&[build_flow(1).with_tenant(&generate_unique_name("t"))]).await;
    harness.store_events(&events).await;
    assert_eq!(read_documents(&connect(&url).await, &harness.resolve_destinations(&events)[0]).await.len(), 1);

    let reason = get_outage_reason(&build_replica_set_url("tls/other-ca.pem")).await;
    assert!(reason.contains("certificate"), "{reason}");
}

#[tokio::test]
#[ignore = "needs MongoDB's replica set"]
async fn a_redelivery_to_a_replica_set_is_verified_with_majority_read_concern() {
    let (url, tenant) = (build_replica_set_url("tls/ca.pem"), generate_unique_name("t"));
    let (harness, database) = (PipelineHarness::new(&url), connect(&url).await.database(&tenant));
    database.run_command(doc! { "profile": 2 }).await.unwrap();
    let events = harness.store(&[build_flow(1).with_tenant(&tenant)]).await;
    let profile = database.collection::<Document>("system.profile");
    let majority_read = doc! { "command.find": "/plant", "command.readConcern.level": "majority" };
    assert_eq!(profile.count_documents(majority_read.clone()).await.unwrap(), 0);
    harness.store_events(&events).await;
    assert_eq!(profile.count_documents(majority_read).await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn an_authentication_failure_is_an_outage() {
    for scheme_prefix in ["", "sth+"] {
        let reason = get_outage_reason(&format!("{scheme_prefix}{}", STANDALONE.replace("secret", "wr0ng"))).await;
        assert!(reason.contains("Authentication failed") && !reason.contains("wr0ng"), "{reason}");
        let anonymous_url = format!("{scheme_prefix}mongodb://127.0.0.1:17017");
        assert!(get_outage_reason(&anonymous_url).await.contains("give a user and password"));
        assert!(PipelineHarness::new(&anonymous_url).pipeline.sink().check_health().await.is_err());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB"]
async fn acknowledged_writes_survive_a_server_kill_and_writing_resumes() {
    let server = DedicatedServer::start("mongodb", 24200);
    let url = STANDALONE.replace("17017", &server.port.to_string());
    let harness = PipelineHarness::new(&format!("{url}&serverSelectionTimeoutMS=1000"));
    harness.store(&[build_flow(1), build_flow(2)]).await;
    server.command("kill");
    let events = harness.accept(&build_flow(3));
    assert!(matches!(harness.deliver_once(&events, 9).await[..], [EventStatus::Outage(_)]));
    server.command("start");
    harness.store_events(&events).await;
    assert_eq!(read_documents(&connect(&url).await, &harness.resolve_destinations(&events)[0]).await.len(), 3);
}
