//! TLS and SASL authentication.

use albireo_tests::{generate_unique_name, servers};

use crate::{assert_stores, expect_outage};

fn build_url(password: &str, port: u16, options: &str) -> String {
    format!("kafka://albireo:{password}@127.0.0.1:{port}?tenant={}&{options}", generate_unique_name("t"))
}

fn build_ca_option(file: &str) -> String {
    format!("ssl_ca={}", servers::get_file_path("tls").join(file).display())
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn every_mechanism_authenticates_with_and_without_tls() {
    for mechanism in ["plain", "scram-sha-256", "scram-sha-512"] {
        let tls = build_url("secret", 19095, &format!("sasl_mechanism={mechanism}&{}", build_ca_option("ca.pem")));
        let plain = build_url("secret", 19094, &format!("sasl_mechanism={mechanism}&tls=false"));
        tokio::join!(assert_stores(&tls), assert_stores(&plain));
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn wrong_password_is_reported_as_a_login_failure() {
    for mechanism in ["plain", "scram-sha-512"] {
        let reason = expect_outage(&build_url("wrong", 19094, &format!("sasl_mechanism={mechanism}&tls=false"))).await;
        assert!(reason.contains("the login failed") && !reason.contains("wrong"), "{reason}");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn untrusted_certificate_is_rejected() {
    for options in [build_ca_option("other-ca.pem"), String::new()] {
        let reason = expect_outage(&build_url("secret", 19095, &options)).await;
        assert!(reason.contains("certificate verify failed"), "{reason}");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn sasl_uses_tls_by_default() {
    let reason = expect_outage(&build_url("secret", 19094, "sasl_mechanism=plain")).await;
    assert!(reason.contains("SSL"), "{reason}");
}
