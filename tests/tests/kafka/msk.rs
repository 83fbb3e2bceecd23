//! Amazon MSK. A stub of its API returns the brokers that each test specifies.

use albireo_tests::{
    generate_unique_name, servers,
    stores::{dynamodb::get_emulator_address, kafka::BROKER},
    stub::{Stub, build_response},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::{assert_stores, expect_outage};

const CLUSTER_ARN: &str = "arn:aws:kafka:eu-west-1:123456789012:cluster/history/1";

/// Starts an MSK API stub that returns `brokers`. Returns the sink URL and the stub.
async fn start_msk_stub(brokers: serde_json::Value) -> (String, Stub) {
    get_emulator_address();
    let stub = Stub::start(move |request| {
        let path = request.uri().path().replace("%3A", ":").replace("%2F", "/");
        assert_eq!(path, format!("/v1/clusters/{CLUSTER_ARN}/bootstrap-brokers"));
        std::future::ready(build_response(200, brokers.to_string()))
    });
    let stub = stub.await;
    (format!("msk:{CLUSTER_ARN}?tenant={}&endpoint=http://{}", generate_unique_name("t"), stub.address), stub)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn broker_list_matches_the_authentication_method() {
    let broker_lists =
        json!({ "bootstrapBrokerString": BROKER, "bootstrapBrokerStringPublicSaslScram": "127.0.0.1:19095" });
    let (url, _stub) = start_msk_stub(broker_lists).await;
    assert_stores(&format!("{url}&sasl_mechanism=none&tls=false")).await;

    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "secret").unwrap();
    let (file, ca) = (password.path().display(), servers::get_file_path("tls/ca.pem"));
    let scram = format!("{url}&user=albireo&password_file={file}&ssl_ca={}", ca.display());
    assert_stores(&scram).await;
    assert!(expect_outage(&url).await.contains("no brokers for IAM"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MiniStack"]
async fn an_unknown_cluster_is_an_outage() {
    let reason =
        expect_outage(&format!("msk:{CLUSTER_ARN}?tenant=acme&endpoint=http://{}", get_emulator_address())).await;
    assert!(reason.contains("cannot look up the MSK cluster's brokers"), "{reason}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the dummy AWS keys"]
async fn iam_authenticates_with_a_signed_token() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, _stub) = start_msk_stub(json!({ "bootstrapBrokerStringSaslIam": listener.local_addr().unwrap() })).await;
    let url = format!("{url}&tls=false");
    let (_, login) = tokio::join!(expect_outage(&url), read_sasl_request(listener));

    let token = login.split_once("auth=Bearer ").unwrap().1.split('\u{1}').next().unwrap();
    let signed = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.trim_end_matches('=')).unwrap()).unwrap();
    for part in
        ["Action=kafka-cluster%3AConnect", "X-Amz-Credential=test%2F", "eu-west-1%2Fkafka-cluster", "X-Amz-Signature="]
    {
        assert!(signed.contains(part), "{part} is not in {signed}");
    }
}

/// Implements enough of the Kafka protocol to receive a SASL authentication request, and returns that request.
async fn read_sasl_request(listener: TcpListener) -> String {
    const HANDSHAKE: u8 = 17;
    const VERSIONS: u8 = 18;
    const AUTHENTICATE: u8 = 36;
    let (mut stream, _) = listener.accept().await.unwrap();
    loop {
        let mut request = vec![0; stream.read_u32().await.unwrap() as usize];
        stream.read_exact(&mut request).await.unwrap();
        let body = match request[1] {
            // No error; two APIs, each in versions 0 to 1; no throttling.
            VERSIONS => vec![0, 0, 3, 0, HANDSHAKE, 0, 0, 0, 1, 0, 0, AUTHENTICATE, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0],
            // No error, and one mechanism.
            HANDSHAKE => b"\0\0\0\0\0\x01\0\x0bOAUTHBEARER".to_vec(),
            _ => return String::from_utf8_lossy(&request).into_owned(),
        };
        let correlation = &request[4..8];
        stream.write_all(&[&(body.len() as u32 + 4).to_be_bytes(), correlation, &body].concat()).await.unwrap();
    }
}
