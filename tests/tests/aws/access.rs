//! Tokens in the gateway function.

use albireo_tests::aws::{fake::FakeAws, function::Function, payload::load_sample};
use itertools::Itertools;
use serde_json::{Value, json};

#[tokio::test]
async fn valid_token_is_accepted_among_comma_joined_headers() {
    let aws = FakeAws::start().await;
    let mut gateway = Function::start_gateway(&aws, &["log"]).await;
    let mut request = load_sample("notification");
    request["rawPath"] = "/notify".into();
    for (authorization, expected_status) in
        [("Bearer client,Bearer local", 200), ("Bearer local, Basic Y2xpZW50", 200), ("Bearer client,Basic local", 401)]
    {
        request["headers"]["authorization"] = authorization.into();
        assert_eq!(gateway.invoke(&request).await["statusCode"], expected_status, "{authorization}");
    }
    assert_eq!(aws.take_messages("log").len(), 2);
}

#[tokio::test]
async fn wrong_token_is_logged_once_with_sender_and_tenant() {
    let aws = FakeAws::start().await;
    let mut gateway = Function::start_gateway(&aws, &["log"]).await;
    let mut request = load_sample("notification");
    request["rawPath"] = "/notify/wrong".into();
    request["requestContext"]["http"]["sourceIp"] = "192.0.2.7".into();
    for _ in 0..3 {
        assert_eq!(gateway.invoke(&request).await["statusCode"], 401);
    }
    let log = gateway.read_log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let warnings = lines.filter(|line| line["level"] == "WARN");
    let fields = warnings.map(|line| json!([line["sender"], line["tenant"], line["status"]])).collect_vec();
    assert_eq!(fields, [json!(["192.0.2.7", "qsg", 401])], "{log}");
}
