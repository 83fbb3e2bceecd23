//! Tests of notification parsing.

use albireo_core::{
    Event, RawJson, Settings,
    json::parse_exact_f64,
    notification::{self, HeaderRules, parse_entity},
    time,
};
use http::{HeaderMap, HeaderName};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use uuid::Uuid;

const ENTITY: &str = r#"{"id":"Pump1","type":"Pump","flow":3}"#;

/// Returns each serialized event, or the error's description.
fn parse_with_rules(rules: &HeaderRules, headers: &[(&str, &str)], body: &[u8]) -> Result<Vec<String>, String> {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect();
    let events =
        notification::parse(rules, &headers, body, Uuid::now_v7(), time::now()).map_err(|error| error.description)?;
    Ok(events.iter().map(|event| event.to_json().get().to_owned()).collect())
}

fn parse_body(headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    parse_with_rules(&Settings::default().build_header_rules(false), headers, body.as_ref())
}

#[track_caller]
fn assert_rejected(result: Result<Vec<String>, String>, fragments: &[&str]) {
    let error = result.unwrap_err();
    assert!(fragments.iter().all(|word| error.contains(word)), "{error}");
}

#[test]
fn tenant_is_parsed_from_headers() {
    let cases: [(&[_], _); 6] = [
        (&[("ngsild-tenant", ")$%^&")], "default"),
        (&[("fiware-service", "acme, acme")], "acme"),
        (&[], "default"),
        (&[("fiware-service", "")], "default"),
        (&[("fiware-service", "AcMe")], "acme"),
        (&[("fiware-service", "acme"), ("ngsild-tenant", "urn:Acme")], "urn:Acme"),
    ];
    for (headers, tenant) in cases {
        assert_eq!(Event::parse(&parse_body(headers, ENTITY).unwrap()[0]).unwrap().tenant, tenant);
    }
}

#[test]
fn invalid_header_error_names_rule_and_value() {
    assert_rejected(parse_body(&[("fiware-service", "a-b")], ENTITY), &["Fiware-Service", "A-Za-z0-9_", "a-b"]);
    assert_rejected(parse_body(&[("fiware-service", &"s".repeat(51))], ENTITY), &["1 to 50"]);
    assert_rejected(parse_body(&[("fiware-service", "a"), ("fiware-service", "b")], ENTITY), &["once"]);
    assert_rejected(parse_body(&[("fiware-service", "a,b")], ENTITY), &["Fiware-Service", "a,b"]);
    assert_rejected(parse_body(&[("ngsild-tenant", &"t".repeat(129))], ENTITY), &["1 to 128"]);
    assert_rejected(parse_body(&[("ngsild-tenant", "a/b")], ENTITY), &["NGSILD-Tenant", "a/b"]);
    for path in ["/a//b", "/a/..", "//", "/a,"] {
        assert_rejected(parse_body(&[("fiware-servicepath", path)], ENTITY), &["Fiware-ServicePath"]);
    }
    assert_rejected(parse_body(&[("fiware-servicepath", &"/a".repeat(11))], ENTITY), &["10 levels"]);
    assert_rejected(parse_body(&[("fiware-servicepath", "/a,/b")], ENTITY), &["one for each"]);
    let single_level = HeaderRules { max_path_levels: 1, ..Settings::default().build_header_rules(false) };
    assert_rejected(
        parse_with_rules(&single_level, &[("fiware-servicepath", "/a/b")], ENTITY.as_bytes()),
        &["1 levels", "/a/b"],
    );
}

#[test]
fn path_list_assigns_one_path_per_entity() {
    let events = parse_body(&[("fiware-servicepath", "/a, b/")], format!(r#"{{"data":[{ENTITY},{ENTITY}]}}"#)).unwrap();
    let paths = events
        .iter()
        .map(|text| Event::parse(text).unwrap())
        .map(|event| (event.id.entity_index, event.path.unwrap().into_owned()));
    assert_eq!(paths.collect::<Vec<_>>(), [(0, "/a".into()), (1, "b/".into())]);
}

#[test]
fn invalid_body_error_names_rule_and_value() {
    let build_nested = |depth| format!(r#"{{"id":"a","x":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    assert!(parse_body(&[], build_nested(127)).is_ok());
    assert_rejected(parse_body(&[], build_nested(128)), &["128 levels"]);
    assert_rejected(parse_body(&[], b"{\"id\":\"a\xf1o\"}"), &["UTF-8", "byte 8", "0xF1"]);
    assert_rejected(parse_body(&[], r#"{"id":"a","x":["\ude00"]}"#), &["\\ude00", "surrogate"]);
    assert_rejected(parse_body(&[], r#"{"id":"a(1)"}"#), &["entity id", "<>", "a(1)"]);
    assert_rejected(parse_body(&[], r#"{"id":"a","x=y":1}"#), &["attribute name", "x=y"]);
    assert_rejected(parse_body(&[], format!(r#"{{"id":"{}"}}"#, "é".repeat(257))), &["256 characters"]);
    assert_rejected(parse_body(&[], r#"{"id":7}"#), &["\"id\"", "string", "7"]);
    assert_rejected(parse_body(&[("ngsiv2-attrsformat", "normalized")], ENTITY), &["normalized", "flow"]);
    assert_rejected(parse_body(&[], r#"{"data":[[1,2]]}"#), &["names no entity", "keyValues"]);
    assert_rejected(parse_body(&[], r#"{"data":[]}"#), &["names no entity"]);
    assert_rejected(parse_body(&[], ""), &["JSON"]);
    assert!(parse_body(&[], r#"["a","b","c","d"]"#).is_err());
}

#[test]
fn key_limit_excludes_keys_inside_values() {
    let build_members = |count| (0..count).map(|n| format!(r#""a{n}":1"#)).collect::<Vec<_>>().join(",");
    let (at_limit, over_limit) = (build_members(399_999), build_members(400_000));
    assert!(parse_body(&[], format!(r#"{{"id":"a",{at_limit}}}"#)).is_ok());
    assert!(parse_body(&[], format!(r#"{{"id":"a","x":{{"value":{{{over_limit}}}}}}}"#)).is_ok());
    assert!(
        parse_body(&[("ngsiv2-attrsformat", "keyValues")], format!(r#"{{"id":"a","x":{{{over_limit}}}}}"#)).is_ok()
    );
    for entity in [over_limit.clone(), format!(r#""value":{{"value":1,"metadata":{{{over_limit}}}}}"#)] {
        assert_rejected(parse_body(&[], format!(r#"{{"id":"a",{entity}}}"#)), &["400000 keys", "fewer attributes"]);
    }
}

#[test]
fn sub_attribute_with_long_name_is_not_flattened() {
    let parse_metadata = |name: &str| {
        let sub_attr = format!(r#""{name}":{{"value":1,"a":2,"b":3}}"#);
        let body =
            format!(r#"{{"type":"Notification","data":[{{"id":"urn:a","type":"T","x":{{"value":0,{sub_attr}}}}}]}}"#);
        let events = parse_body(&[], body).unwrap();
        let entity = parse_entity(&Event::parse(&events[0]).unwrap()).unwrap();
        entity.attrs[0].metadata.iter().map(|item| item.value.as_raw_str().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(parse_metadata("short"), ["1", "2", "3"]);
    assert_eq!(parse_metadata(&"long".repeat(3000)), [r#"{"value":1,"a":2,"b":3}"#]);
}

#[test]
fn format_header_overrides_inferred_format() {
    let body = r#"{"id":"a","type":"T","data":{"type":"Number","value":1}}"#;
    for (format, value) in
        [("simplifiedKeyValues", r#"{"type":"Number","value":1}"#), ("simplifiedNormalized", "1"), ("", "1")]
    {
        let events = parse_body(&[("ngsiv2-attrsformat", format)], body).unwrap();
        assert_eq!(parse_entity(&Event::parse(&events[0]).unwrap()).unwrap().attrs[0].value.as_raw_str(), value);
    }
}

#[test]
fn queued_ld_event_keeps_its_concise_reading() {
    let entity = r#"{"id":"urn:a","type":"T","price":{"value":3,"currency":"EUR"}}"#;
    let event =
        format!(r#"{{"v":1,"id":"{}.0","received":1,"tenant":"a","format":"ld","entity":{entity}}}"#, Uuid::nil());
    assert_eq!(parse_entity(&Event::parse(&event).unwrap()).unwrap().attrs[0].value.as_raw_str(), "3");
}

#[test]
fn parses_iso_8601_and_epoch_milliseconds() {
    let parse_millis =
        |json: &str| time::parse_notified(RawJson::parse(json).unwrap()).map(|time| time.as_millisecond());
    for input in [
        r#""2024-03-05T07:08:09.123Z""#,
        r#""2024-03-05 07:08:09.123456""#,
        r#""2024-03-05T09:08:09.123+0200""#,
        r#""2024-03-04T23:38:09.123-07:30""#,
        r#""20240305t080809.123+01[Europe/Madrid]""#,
        "1709622489123",
    ] {
        assert_eq!(parse_millis(input), Some(1_709_622_489_123), "{input}");
    }
    for input in ["null", r#""yesterday""#, "1709622489", r#""1970-01-01T00:00:00.-499Z""#, r#""0001-01-01T00:00:00Z""#]
    {
        assert_eq!(parse_millis(input), None, "{input}");
    }
}

#[test]
fn parse_exact_f64_requires_round_trip() {
    for exact in ["0", "0.1", "-30.730", "9007199254740992", "6.0220000000000003e+23", "1.7976931348623157e+308"] {
        assert_eq!(parse_exact_f64(exact), exact.parse().ok());
    }
    for lossy in ["9007199254740993", "0.12345678901234567890", "1e400", "1e-400"] {
        assert_eq!(parse_exact_f64(lossy), None);
    }
}

fn generate_json() -> impl Strategy<Value = Value> {
    let text = r#"(?s)(.|[\\" \[\]{}]){0,8}"#;
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text.prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn value_round_trips_through_queued_event(value in generate_json()) {
        let body = serde_json::to_string_pretty(&json!({ "data": [{ "id": "a", "type": "T", "x": { "type": "Any", "value": value } }] })).unwrap();
        let events = parse_body(&[], format!("\u{feff}{}", body.replace('\n', "\r\n"))).unwrap();
        let entity = parse_entity(&Event::parse(&events[0]).unwrap()).unwrap();
        prop_assert_eq!(entity.attrs[0].value.to_unquoted(), value.as_str().map_or_else(|| value.to_string(), String::from));
    }

    #[test]
    fn raw_json_traversal_matches_serde_json(value in generate_json()) {
        fn rebuild_value(json: RawJson) -> Value {
            let members = json.entries().map(|members| members.map(|(key, member)| (key, rebuild_value(member))).collect());
            let items = json.items().map(|items| items.map(rebuild_value).collect());
            members.or(items).unwrap_or_else(|| serde_json::from_str(json.as_raw_str()).unwrap())
        }
        for text in [format!("{value}"), format!("{value:#}")] {
            prop_assert_eq!(&rebuild_value(RawJson::parse(&text).unwrap()), &value);
        }
    }

    #[test]
    fn accepted_events_can_be_parsed_again(offset in 0..100_usize, length in 0..4_usize, replacement in r#"[\[\]{}",:\\a-z0-9é]{0,3}"#) {
        let mut body = r#"{"data":[{"id":"a","type":"T","x":{"type":"N","value":["\ud83d\udeb0"],"metadata":{"m":{"value":1}}}}]}"#.to_owned();
        body.replace_range(offset..offset + length, &replacement);
        for event in parse_body(&[], &body).unwrap_or_default() {
            prop_assert!(serde_json::from_str::<Value>(&event).is_ok() && parse_entity(&Event::parse(&event).unwrap()).is_ok());
        }
    }
}
