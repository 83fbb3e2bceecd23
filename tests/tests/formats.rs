//! Parsing of NGSI-LD and NGSIv1 notifications.

use albireo_core::{Event, notification::parse_entity};
use albireo_tests::{PipelineHarness, TestNotification};
use itertools::Itertools;

/// Formats a line per entity, followed by a line per attribute (key, type, value, observation time) and metadata item.
fn format_outline(notification: &TestNotification) -> String {
    let mut lines = Vec::new();
    for text in PipelineHarness::new("log:").accept(notification) {
        let event = Event::parse(&text).unwrap();
        let entity = parse_entity(&event).unwrap();
        let (path, deleted) = (event.path.as_deref().unwrap_or("-"), if entity.deleted { " deleted" } else { "" });
        lines.push(format!("{} {path} {} {}{deleted}", event.tenant, entity.id, entity.entity_type));
        for attr in &entity.attrs {
            let time = attr.observed.map(|time| format!(" at {time}")).unwrap_or_default();
            let deleted = if attr.is_deleted() { " deleted" } else { "" };
            lines.push(format!("  {} {} {}{time}{deleted}", attr.key(), attr.attr_type, attr.value.to_compact()));
            lines.extend(
                attr.metadata
                    .iter()
                    .map(|item| format!("    {} {} {}", item.name, item.value_type, item.value.to_compact())),
            );
        }
    }
    lines.join("\n")
}

#[test]
fn every_sample_parses_to_its_outline() {
    let outlines = include_str!("formats.txt").trim_end().split("\n\n");
    for (sample, expected) in
        ["ngsi-ld", "legacy-v1"].into_iter().flat_map(TestNotification::load_samples).zip_eq(outlines)
    {
        assert_eq!(format!("# {}\n{}", sample.name, format_outline(&sample)), expected);
    }
}

/// Formats the attributes of one NGSI-LD entity as a single-line outline.
fn format_attributes(members: &str, format: &str) -> String {
    let body = format!(r#"{{"type":"Notification","data":[{{"id":"urn:a:1","type":"A",{members}}}]}}"#);
    format_outline(&TestNotification::from_body(body).with_header("Ngsild-Attribute-Format", format))
        .lines()
        .skip(1)
        .map(str::trim)
        .join("; ")
}

#[test]
fn the_simplified_format_header_prevents_unwrapping_a_value() {
    let price = r#""price":{"value":3,"currency":"EUR"}"#;
    assert_eq!(format_attributes(price, "Simplified"), r#"price Property {"value":3,"currency":"EUR"}"#);
    assert_eq!(format_attributes(price, "Concise"), r#"price Property 3; currency Text "EUR""#);
}

#[test]
fn an_unrecognised_attribute_shape_is_stored_verbatim() {
    for value in ["[]", "null", r#"[{"value":1},2]"#, r#"{"type":"Invoice","value":3}"#, r#"{"dataset":{"rows":3}}"#] {
        assert_eq!(format_attributes(&format!(r#""a":{value}"#), ""), format!("a Property {value}"));
    }
}

#[test]
fn instances_without_a_dataset_id_get_distinct_keys() {
    assert_eq!(format_attributes(r#""a":[{"value":1},{"value":2}]"#, ""), "a Property 1; a(#2) Property 2");
}

#[test]
fn a_deleted_attribute_is_detected_in_every_form() {
    let null = r#""urn:ngsi-ld:null""#;
    for form in [null.into(), format!(r#"{{"object":{null}}}"#), format!(r#"{{"languageMap":{{"@none":{null}}}}}"#)] {
        assert!(format_attributes(&format!(r#""a":{form}"#), "").ends_with(" deleted"), "{form}");
    }
}

#[test]
fn nested_sub_attributes_and_joined_entities_are_preserved() {
    let deep = r#""a":{"value":0,"b":{"value":1,"c":{"value":2,"d":{"value":3,"e":{"value":4}}}}}"#;
    assert_eq!(
        format_attributes(deep, ""),
        r#"a Property 0; b Property 1; b.c Property 2; b.c.d Property 3; b.c.d.e StructuredValue {"value":4}"#
    );
    assert_eq!(
        format_attributes(r#""a":{"object":"urn:b:1","entity":{"id":"urn:b:1","value":1}}"#, ""),
        r#"a Relationship "urn:b:1"; entity StructuredValue {"id":"urn:b:1","value":1}"#
    );
}

#[test]
fn a_features_geometry_is_kept_if_no_attribute_has_it() {
    let feature = r#"{"id":"urn:a:1","type":"Feature","geometry":{"type":"Point","coordinates":[1,2]},"properties":{"type":"A"}}"#;
    let body = format!(r#"{{"type":"Notification","data":{{"type":"FeatureCollection","features":[{feature}]}}}}"#);
    let expected = "default /plant urn:a:1 A\n  geometry GeoProperty {\"type\":\"Point\",\"coordinates\":[1,2]}";
    assert_eq!(format_outline(&TestNotification::from_body(body)), expected);
}

#[test]
fn without_a_format_header_the_format_is_inferred_per_attribute() {
    let notification =
        TestNotification::from_body(r#"{"id":"P","type":"T","flow":{"type":"Float","value":3},"note":"new"}"#);
    assert_eq!(format_outline(&notification), "default /plant P T\n  flow Float 3\n  note Text \"new\"");
    let declared = format_outline(&notification.with_header("Ngsiv2-AttrsFormat", "keyValues"));
    assert!(declared.contains(r#"flow StructuredValue {"type":"Float","value":3}"#), "{declared}");
}
