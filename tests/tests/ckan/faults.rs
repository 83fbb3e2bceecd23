//! Event statuses when CKAN or a proxy in front of it fails.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    PipelineHarness, TestNotification, build_attr, servers,
    stores::ckan::{Ckan, SITE, SYSADMIN_TOKEN},
    stub::{Stub, build_response, forward_request},
    suite::{SinkFixture, TestStore},
};
use bytes::Bytes;
use futures::future::join_all;
use http::{Request, Response};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::{build_flow, deliver_last_attempt, get_values};

const INTERNAL_ERROR: &str = r#"{"error":{"__type":"Internal Server Error"}}"#;

/// Starts a sink behind a stub. `fault` receives the action and the request body; if it returns `None`, the stub
/// forwards the request to CKAN.
async fn start_intercepted(
    fault: impl Fn(&str, &str) -> Option<Response<Bytes>> + Send + Sync + 'static,
) -> (SinkFixture<Ckan>, Stub) {
    let stub = Stub::start(move |request: Request<Bytes>| {
        let fault = fault(request.uri().path().rsplit('/').next().unwrap(), str::from_utf8(request.body()).unwrap());
        async move { if let Some(response) = fault { response } else { forward_request(request, SITE).await } }
    })
    .await;
    (build_stub_fixture(&stub), stub)
}

fn build_stub_fixture(stub: &Stub) -> SinkFixture<Ckan> {
    SinkFixture { harness: PipelineHarness::new(&build_stub_url(stub)), ..SinkFixture::new("") }
}

fn build_stub_url(stub: &Stub) -> String {
    format!("ckan+http://:{}@{}", *SYSADMIN_TOKEN, stub.address)
}

fn build_validation_error(text: &str) -> String {
    json!({ "success": false, "error": { "__type": "Validation Error", "records": [text] } }).to_string()
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_new_field_is_appended_to_the_existing_fields_as_older_ckan_requires() {
    let field_lists = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let recorded_lists = field_lists.clone();
    let (fixture, stub) = start_intercepted(move |action, body| {
        let fields =
            (action == "datastore_create").then(|| serde_json::from_str::<Value>(body).unwrap()["fields"].take())?;
        recorded_lists.lock().push(fields.as_array()?.iter().map(|field| field["id"].to_string()).collect_vec());
        None
    })
    .await;
    let harness = PipelineHarness::new(&format!("{}?attr_persistence=column", build_stub_url(&stub)));
    for name in ["flow", "level"] {
        harness
            .store(&[TestNotification::build_v2(&[build_attr(name, "Number", 1)]).with_tenant(&fixture.tenant)])
            .await;
    }
    let [created, extended] = &field_lists.lock()[..] else { panic!("{field_lists:?}") };
    assert_eq!(extended.strip_prefix(&created[..]).unwrap()[0], r#""level""#);
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn an_unclassified_error_is_retried_and_then_dead_lettered() {
    let attempt_count = Arc::new(AtomicUsize::new(0));
    let counter = attempt_count.clone();
    let (fixture, _stub) = start_intercepted(move |action, body| {
        let is_rejected = action == "datastore_upsert" && body.contains("Pump1");
        counter.fetch_add(is_rejected.into(), SeqCst);
        is_rejected.then(|| build_response(400, r#""Bad request - JSON Error""#))
    })
    .await;
    let events =
        fixture.accept([build_flow(1), TestNotification::build_entity("Pump2", &[build_attr("flow", "Number", 2)])]);
    let statuses = fixture.harness.deliver(&events).await;
    assert!(
        matches!(&statuses[..], [EventStatus::DeadLetter(reason), EventStatus::Stored] if reason.contains("JSON Error")),
        "{statuses:?}"
    );
    assert!((2..=6).contains(&attempt_count.load(SeqCst)), "{attempt_count:?}");
    assert_eq!(get_values(&fixture.read(&events).await), ["2"]);
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn only_data_errors_are_dead_lettered() {
    // A request fails if its action or body contains `pattern`.
    for (pattern, status, body, expected) in [
        ("", 503, "<h1>Down for maintenance</h1>".into(), "Outage"),
        ("", 200, "<h1>Sign in</h1>".into(), "Outage"),
        ("", 302, String::new(), "Outage"),
        ("", 500, INTERNAL_ERROR.into(), "Outage"),
        ("datastore_", 500, INTERNAL_ERROR.into(), "Outage"),
        ("datastore_", 400, r#""Bad request - Action name not known: datastore_search""#.into(), "Outage"),
        ("package_revise", 500, INTERNAL_ERROR.into(), "Retry"),
        ("datastore_upsert", 500, INTERNAL_ERROR.into(), "Retry"),
        ("\"flow\"", 500, INTERNAL_ERROR.into(), "DeadLetter"),
        ("datastore_upsert", 429, String::new(), "Outage"),
        ("datastore_upsert", 413, String::new(), "DeadLetter"),
        (
            "datastore_upsert",
            409,
            build_validation_error("could not extend file \"base/1\": No space left on device"),
            "Outage",
        ),
        (
            "datastore_upsert",
            409,
            build_validation_error("could not read block 7 in file: Input/output error"),
            "Outage",
        ),
        (
            "datastore_upsert",
            409,
            build_validation_error("database is not accepting commands to avoid wraparound"),
            "Outage",
        ),
        ("datastore_upsert", 409, build_validation_error("SSL connection has been closed unexpectedly"), "Outage"),
        ("datastore_upsert", 409, build_validation_error("malformed array literal: \"could not write\""), "DeadLetter"),
        ("datastore_upsert", 403, "<h1>Blocked by the firewall</h1>".into(), "Retry"),
        ("datastore_upsert", 409, build_validation_error("canceling statement due to statement timeout"), "Retry"),
        (
            "datastore_upsert",
            409,
            build_validation_error("invalid input syntax for type date: \"out of memory\""),
            "DeadLetter",
        ),
    ] {
        let fault = move |action: &str, input: &str| {
            (action.contains(pattern) || input.contains(pattern)).then(|| build_response(status, body.clone()))
        };
        let (fixture, _stub) = start_intercepted(fault).await;
        let actual = format!("{:?}", deliver_last_attempt(&fixture, build_flow(1)).await);
        assert!(actual.starts_with(expected), "{status} for {pattern:?}: {actual}");
    }
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_transient_internal_error_is_retried_within_the_delivery() {
    for (pattern, failure_count) in [("\"flow\"", 3), ("include_total", 1)] {
        let request_count = AtomicUsize::new(0);
        let (fixture, _stub) = start_intercepted(move |_, body| {
            (body.contains(pattern) && request_count.fetch_add(1, SeqCst) < failure_count)
                .then(|| build_response(500, INTERNAL_ERROR))
        })
        .await;
        assert_eq!(deliver_last_attempt(&fixture, build_flow(1)).await, EventStatus::Stored, "{pattern}");
    }
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_lost_response_to_any_action_causes_no_duplicate() {
    for action in ["organization_create", "package_create", "package_revise", "datastore_create", "datastore_upsert"] {
        let drop_next_response = Arc::new(AtomicBool::new(true));
        let stub = Stub::start(move |request| {
            let is_dropped = request.uri().path().ends_with(action) && drop_next_response.swap(false, SeqCst);
            async move {
                Some(forward_request(request, SITE).await).filter(|_| !is_dropped).unwrap_or(build_response(504, ""))
            }
        })
        .await;
        assert_eq!(get_values(&build_stub_fixture(&stub).store([build_flow(1)]).await), ["1"], "{action}");
    }
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn a_wrong_token_is_an_outage() {
    let fixture = SinkFixture {
        harness: PipelineHarness::new(&format!("ckan+http://:revoked-token@{SITE}")),
        ..SinkFixture::new("")
    };
    let status = deliver_last_attempt(&fixture, build_flow(1)).await;
    assert!(
        matches!(&status, EventStatus::Outage(reason) if reason.contains("does not know the API token")),
        "{status:?}"
    );
    assert!(fixture.harness.pipeline.sink().check_health().await.is_err());
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn coalesced_deliveries_fail_independently() {
    let insert_count = Arc::new(AtomicUsize::new(0));
    let counter = insert_count.clone();
    let (fixture, _stub) = start_intercepted(move |action, _| {
        counter.fetch_add((action == "datastore_upsert").into(), SeqCst);
        None
    })
    .await;
    let mut events = fixture.accept((0..41).map(build_flow));
    fixture.harness.store_events(&events[..1]).await;
    let deliver =
        async |events: &[String]| join_all(events.chunks(1).map(|event| fixture.harness.deliver(event))).await.concat();
    assert_eq!(deliver(&events[1..21]).await, vec![EventStatus::Stored; 20]);
    assert!(insert_count.load(SeqCst) < 10, "{insert_count:?}");

    events[40] =
        fixture.accept([TestNotification::build_v2(&[fixture.backend.build_poison_attr().unwrap()])]).remove(0);
    let statuses = deliver(&events[21..]).await;
    assert!(matches!(statuses[19], EventStatus::DeadLetter(_)), "{statuses:?}");
    let stored = get_values(&fixture.read(&events).await).into_iter().map(|value| value.parse::<usize>().unwrap());
    assert_eq!(stored.sorted().collect_vec(), (0..40).collect_vec());
}

#[tokio::test]
#[ignore = "needs CKAN"]
async fn tls_is_verified() {
    let certificate = CertificateDer::from_pem_file(servers::get_file_path("tls/server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(servers::get_file_path("tls/server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![certificate], key).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ckan+https://:{}@{}", *SYSADMIN_TOKEN, listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let handshake = acceptor.accept(stream);
            tokio::spawn(async {
                copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(SITE).await?).await
            });
        }
    });
    let build_url_with_ca = |file| format!("{url}?ssl_ca={}", servers::get_file_path(file).display());
    let build_fixture = |url: &str| SinkFixture { harness: PipelineHarness::new(url), ..SinkFixture::<Ckan>::new("") };
    assert_eq!(
        deliver_last_attempt(&build_fixture(&build_url_with_ca("tls/ca.pem")), build_flow(1)).await,
        EventStatus::Stored
    );
    for url in [&build_url_with_ca("tls/other-ca.pem"), &url] {
        let status = deliver_last_attempt(&build_fixture(url), build_flow(1)).await;
        assert!(matches!(&status, EventStatus::Outage(reason) if reason.contains("certificate")), "{status:?}");
    }
}
