//! Invariants of all names under the Cygnus and Draco profiles.

use std::collections::HashMap;

use albireo_core::{Destination, SinkSettings};
use albireo_tests::{TestNotification, parse_sink, suite::with_options};
use itertools::{Itertools, iproduct};
use jiff::Timestamp;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use crate::{get_base_url, resolve_destination};

const STORES: [&str; 9] = ["sqlite", "mysql", "postgresql", "mongodb", "sth", "hdfs", "ckan", "dynamodb", "kafka"];
const DATA_MODELS: [&str; 7] = [
    "by-entity",
    "by-service",
    "by-service-path",
    "by-entity-type",
    "by-fixed-entity-type",
    "by-entity-id",
    "by-attribute",
];

/// Parses a sink of `store` with data model `model` for each combination of profile, encoding and case folding.
/// Asserts that only PostgreSQL under the Draco profile rejects a data model, and only a `-database` one.
fn parse_variants(store: &str, model: &str) -> Vec<SinkSettings> {
    let sinks = iproduct!(["cygnus", "draco"], [false, true], [false, true]).map(|(profile, encoding, lowercase)| {
        let options =
            format!("profile={profile}&enable_encoding={encoding}&enable_lowercase={lowercase}&data_model={model}");
        let result = parse_sink(&with_options(get_base_url(store), &options));
        if store == "postgresql" && profile == "draco" && model.contains("-database") {
            let error = format!("{:#}", result.err().expect(&options));
            assert!(error.contains("naming=cygnus"), "{options}: {error}");
            return None;
        }
        Some(result.unwrap_or_else(|error| panic!("{store} rejected {options}: {error:#}")))
    });
    sinks.flatten().collect()
}

/// Asserts that `destination` satisfies the naming rules in the documentation of `store`.
#[track_caller]
pub fn assert_valid_destination(store: &str, destination: &Destination) {
    let Destination { namespace, container, name } = destination;
    let has_length = |name: &str, min, max| (min..=max).contains(&name.len()) && !name.contains('\0');
    let has_only =
        |name: &str, extra_chars: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || extra_chars.contains(c));
    let is_valid = match store {
        "mysql" | "sqlite" => [namespace, name].iter().all(|name| {
            has_length(name, 1, 64) && has_only(name, "_-.") && name.len() + 4 * name.matches(['-', '.']).count() <= 251
        }),
        "postgresql" => {
            [namespace, name].into_iter().chain(container).all(|name| has_length(name, 1, 63))
                && !namespace.starts_with("pg_")
        }
        "mongodb" | "sth" => {
            has_length(namespace, 1, 63)
                && !namespace.contains(['/', '\\', '.', '"', '$', ' '])
                && has_length(name, 1, 254 - namespace.len())
                && !name.contains('$')
                && !name.starts_with("system.")
        }
        "hdfs" => {
            let is_valid_component =
                |name| has_length(name, 1, 255) && !name.contains([':', '/']) && !matches!(name, "." | "..");
            is_valid_component(namespace) && name.split('/').all(is_valid_component)
        }
        "ckan" => {
            let is_valid_name =
                |name: &String| has_length(name, 2, 100) && has_only(name, "_-") && *name == name.to_lowercase();
            is_valid_name(namespace) && container.as_ref().is_some_and(is_valid_name) && has_length(name, 1, 100)
        }
        "dynamodb" => has_length(name, 3, 255) && has_only(name, "_-."),
        "kafka" => has_length(name, 1, 249) && has_only(name, "_-.") && !matches!(&**name, "." | ".."),
        other => panic!("no naming rules are listed for {other}"),
    };
    assert!(is_valid, "{store} would reject {destination:?}");
}

fn build_notification(id: &str, entity_type: &str, attr: &str) -> TestNotification {
    TestNotification::from_body(
        json!({ "type": "Notification", "data": [{ "id": id, "type": entity_type, attr: 1 }] }).to_string(),
    )
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_name_is_always_valid(
        tenant in "[a-zA-Z0-9_.:-]{1,50}|[.:-]{1,3}|pg_[a-z]|new|a",
        path in "/|/?[a-zA-Z0-9_.-]{1,50}(/[a-zA-Z0-9_.-]{1,50}){0,9}|/\\.\\.?/a",
        id in "(?s).{1,200}|[ -~]{1,3}|\\.\\.?|[.-]{50,64}",
        entity_type in "(?s).{0,80}|",
        attr in "a.{0,20}",
        model in proptest::sample::select(&DATA_MODELS[..]),
    ) {
        let notification = build_notification(&id, &entity_type, &attr).with_header("NGSILD-Tenant", &tenant).with_header("Fiware-ServicePath", &path);
        for sink in STORES.into_iter().flat_map(|store| parse_variants(store, model)) {
            assert_valid_destination(sink.kind, &resolve_destination(&sink, &notification, Timestamp::UNIX_EPOCH).unwrap().1);
        }
    }
}

/// Builds a notification for every tenant name of up to three fragments that could collide through encoding, case
/// folding or a suffix.
fn build_collision_candidates() -> Vec<TestNotification> {
    let fragments = ["", "a", "A", "x", "X", "_", "-", ".", ":", "beef", "002d", "0041"];
    let generated =
        iproduct!(fragments, fragments, fragments).map(|(a, b, c)| [a, b, c].concat()).filter(|name| !name.is_empty());
    let reserved =
        ["default", "default_service", "Default", "albireo", "mysql", "public", "pg_a", "_pg_a", "template1"];
    let names =
        generated.chain(reserved.map(String::from)).chain(["A", "B"].map(|suffix| "A".repeat(49) + suffix)).unique();
    let tenant_headers = names.cartesian_product(["Fiware-Service", "NGSILD-Tenant"]);
    let tenant_headers = tenant_headers.filter(|(name, header)| *header == "NGSILD-Tenant" || !name.contains(':'));
    tenant_headers
        .map(|(name, header)| build_notification("Pump1", "Pump", "flow").with_header(header, &name))
        .collect()
}

#[test]
fn two_tenants_never_share_a_namespace() {
    let notifications = build_collision_candidates();
    let stores = ["mysql", "postgresql", "mongodb", "hdfs", "ckan"].map(|store| (store, "by-entity"));
    let cases = stores.into_iter().chain([("postgresql", "by-entity-database-schema")]);
    for sink in cases.flat_map(|(store, model)| parse_variants(store, model)) {
        // The MongoDB sinks resolve the collision of `a.b` and `a_b` at run time: the first writer keeps the name.
        let resolves_collisions = sink.kind == "mongodb" && !sink.layout.naming.enable_encoding;
        let mut owners = HashMap::new();
        for notification in &notifications {
            let (tenant, destination) = resolve_destination(&sink, notification, Timestamp::UNIX_EPOCH).unwrap();
            let namespace =
                destination.container.filter(|_| sink.kind == "postgresql").unwrap_or(destination.namespace);
            assert!(
                !matches!(&*namespace, "albireo" | "template1") || !sink.layout.naming.data_model.database_per_tenant()
            );
            // Some servers and file systems are case-insensitive.
            let owner = owners.entry(namespace.to_lowercase()).or_insert(tenant.clone());
            let is_same_tenant =
                *owner == tenant || (resolves_collisions && owner.replace('.', "_") == tenant.replace('.', "_"));
            assert!(is_same_tenant, "{owner} and {tenant} share {namespace} under {:?}", sink.layout);
        }
    }
}

#[test]
fn a_tenant_cannot_claim_the_suffixed_name_of_another() {
    for sink in STORES.into_iter().flat_map(|store| parse_variants(store, "by-entity")) {
        let resolve_namespace = |header, tenant: &str| {
            resolve_destination(
                &sink,
                &build_notification("P", "T", "a").with_header(header, tenant),
                Timestamp::UNIX_EPOCH,
            )
            .unwrap()
            .1
            .namespace
        };
        let suffixed_name = resolve_namespace("NGSILD-Tenant", "Acme");
        assert_ne!(resolve_namespace("Fiware-Service", suffixed_name.trim_start_matches("sth_")), suffixed_name);
    }
}
