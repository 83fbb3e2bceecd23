//! The standard profile's names. The expected values must never change, because stored data is located by them.

use albireo_core::{Destination, Tenant, naming::NamingInput};
use albireo_tests::parse_sink;
use jiff::Timestamp;
use proptest::{prelude::*, test_runner::RngSeed};

const SINK_URLS: [&str; 9] = [
    "sqlite:",
    "mysql:",
    "postgres:",
    "mongodb:",
    "sth+mongodb:",
    "webhdfs:",
    "ckan+http:",
    "dynamodb:?tenant=t",
    "kafka:?tenant=t",
];

/// A `service` that starts with `ld/` denotes an NGSI-LD tenant.
fn resolve_destination(url: &str, [service, path, id, entity_type]: [&str; 4]) -> Destination {
    let tenant = service.strip_prefix("ld/").map_or(Tenant::from_service(service), Tenant::from_ld_tenant);
    let naming_input = NamingInput {
        tenant,
        path: path.into(),
        id: id.into(),
        entity_type: entity_type.into(),
        attr: "".into(),
        received: Timestamp::UNIX_EPOCH,
    };
    parse_sink(url).unwrap().layout.resolve_destination(&naming_input)
}

fn format_destination(url: &str, naming_input: [&str; 4]) -> String {
    let Destination { namespace, container, name } = resolve_destination(url, naming_input);
    [Some(namespace), container, Some(name)].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[test]
fn each_store_has_its_name_format() {
    let expected = [
        "city 4wheels_car_1_Car",
        "city 4wheels_car_1_Car",
        "city 4wheels_car_1_car",
        "city /4wheels",
        "city /4wheels.aggr",
        "city 4wheels/car_1_Car/car_1_Car.txt",
        "city city_4wheels car_1_Car",
        "city albireo_city",
        "city city_4wheels",
    ];
    assert_eq!(SINK_URLS.map(|url| format_destination(url, ["City", "/4wheels", "car-1", "Car"])), expected);
}

#[test]
fn the_data_model_selects_the_name_components() {
    let cases = [
        ("by-entity", "test", "test_Room1_Room"),
        ("by-entity", "/", "Room1_Room"),
        ("by-entity", "/a/b/", "a_b_Room1_Room"),
        ("by-entity-type", "/a", "a_Room"),
        ("by-service-path", "/a", "a"),
        ("by-service-path", "/", "root"),
        ("dm-by-fixed-entity-type", "/a", "Room"),
    ];
    for (model, path, table) in cases {
        assert_eq!(
            resolve_destination(&format!("mysql:?data_model={model}"), ["qsg", path, "Room1", "Room"]).name,
            table
        );
    }
}

/// Each hash is a prefix of the output of `printf %s NAME | sha256sum`.
#[test]
fn the_hash_suffix_is_stable() {
    let long = "a".repeat(70);
    let cases = [
        ("mysql:", ["city", "/", &long, "T"], format!("city {}_087257d17ec7", &long[..51])),
        ("postgres:", ["city", "/", &long, "T"], format!("city {}_e3e3e6a9bcf7", &long[..50])),
        ("mysql:", ["mysql", "/", "a", "T"], "mysql_430005175c4c a_T".into()),
        ("mysql:", ["ld/urn:Acme", "/", "a", "T"], "urn_acme_117398125e89 a_T".into()),
        ("mysql:", ["x_0123456789ab", "/", "a", "T"], "x_0123456789ab_fd06c865a82a a_T".into()),
        ("mysql:", ["city", "/", "a", "last_data"], "city a_last_data_0cbab8a2329c".into()),
        ("postgres:", ["pg_x", "/", "a", "T"], "_pg_x_4e7a5dc0c973 a_t".into()),
        ("mongodb:", ["admin", "/", "a", "T"], "admin_8c6976e5b541 /".into()),
        ("sqlite:", ["city", "/sqlite", "a", "T"], "city _sqlite_a_T_5c224f679d04".into()),
    ];
    for (url, naming_input, expected) in cases {
        assert_eq!(format_destination(url, naming_input), expected);
    }
}

#[test]
fn a_column_uses_the_attribute_name_if_it_is_valid() {
    let layout = parse_sink("mysql:").unwrap().layout;
    let plain = ["Temp", "pm2.5", "recvtime", "flow_md"].map(|key| layout.resolve_column_names(key).plain);
    assert_eq!(plain, [Some("Temp".into()), Some("pm2_5".into()), None, None]);
    assert_eq!(layout.resolve_column_names("pm2.5").fallback, "pm2_5_0d4b4cb70ee6");
}

#[test]
fn no_mysql_column_has_a_reserved_innodb_prefix() {
    let layout = parse_sink("mysql:").unwrap().layout;
    assert_eq!(layout.resolve_column_names("DB_TRX_IDs").plain.unwrap(), "db_trx_ids");
    for key in ["DB_ROW_ID", "_DB_ROW_ID", "DB.ROW.ID"] {
        assert!(layout.resolve_column_names(key).fallback.starts_with("db_row_id_"), "{key}");
    }
}

#[test]
fn a_ckan_field_is_never_parsed_as_a_bind_parameter() {
    let layout = parse_sink("ckan+http://127.0.0.1?profile=cygnus").unwrap().layout;
    let plain = ["a:b", "a::b", ":x", "a-:"].map(|key| layout.resolve_column_names(key).plain.is_some());
    assert_eq!(plain, [true, true, false, false]);
}

fn generate_tenant() -> impl Strategy<Value = String> {
    prop_oneof!["[ab_]{1,3}", "ld/[aAb_.:-]{1,3}", "ld/[a-zA-Z0-9_.:-]{50}", "pg_?a?|mysql|albireo|admin|public"]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn names_are_valid_and_within_length_limits(service in generate_tenant(), path in "(/[a-zA-Z0-9_]{1,50}){1,10}|/", id in "(?s).{1,256}", entity_type in "(?s).{0,40}") {
        let is_identifier = |name: &str, max_length: usize| (1..=max_length).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let resolve_for = |url| resolve_destination(url, [&service, &path, &id, &entity_type]);
        for (url, max_length) in [("sqlite:", 64), ("mysql:", 64), ("postgres:", 63), ("ckan+http:", 64), ("kafka:?tenant=t&data_model=by-entity", 249)] {
            let Destination { namespace, container, name } = resolve_for(url);
            prop_assert!([namespace, name].iter().chain(&container).all(|name| is_identifier(name, max_length)), "{url}");
        }
        let Destination { namespace, name, .. } = resolve_for("sth+mongodb:?data_model=by-entity");
        prop_assert!(namespace.len() < 64 && !namespace.contains(['/', '\\', '.', '"', '$']));
        prop_assert!(namespace.len() + 1 + name.len() <= 120 && !name.contains(['$', '\0']));
        let file = resolve_for("webhdfs:").name;
        prop_assert!(file.len() - file.rfind('/').unwrap() <= 65 && file.trim_end_matches(".txt").split('/').all(|part| is_identifier(part, 64)));
    }

    #[test]
    fn no_two_tenants_share_a_namespace(a in generate_tenant(), b in generate_tenant()) {
        for url in SINK_URLS {
            let [first, second] = [&a, &b].map(|tenant| resolve_destination(url, [tenant, "/", "a", "T"]).namespace.to_lowercase());
            prop_assert_eq!(first == second, a.trim_start_matches("ld/") == b.trim_start_matches("ld/"));
            // A tenant named after another tenant's namespace must not resolve to that namespace.
            let impersonated = resolve_destination(url, [&format!("ld/{first}"), "/", "a", "T"]).namespace;
            prop_assert!(first == a.trim_start_matches("ld/") || impersonated != first);
        }
    }
}
