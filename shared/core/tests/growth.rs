//! Parsing allocates in proportion to the body's size. The allocator's counters are global, so this binary has one test.

use std::alloc::System;

use albireo_core::{Settings, notification, time};
use http::HeaderMap;
use itertools::Itertools;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use uuid::Uuid;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The maximum of all bytes allocated, including those freed again, per byte of the body.
const MAX_ALLOCATION_RATIO: usize = 128;
const REPETITION_ERROR: Option<&str> = Some("repeat its names");

fn build_members(count: usize, value: &str) -> String {
    (0..count).map(|index| format!(r#""{index:x}":{value}"#)).join(",")
}

fn build_ld_body(members: &str) -> String {
    format!(r#"{{"type":"Notification","data":[{{"id":"urn:a",{members}}}]}}"#)
}

fn build_multi_attribute(name: &str) -> String {
    build_ld_body(&format!(r#""type":"T","{name}":[{}]"#, vec![r#"{"value":1}"#; 20_000].join(",")))
}

#[test]
fn allocation_is_proportional_to_body_size() {
    let (long_name, many_members) = ("n".repeat(2000), build_members(3000, "1"));
    let geometry = format!(r#"{{"type":"LineString","coordinates":[{}]}}"#, vec!["[1, 2]"; 2000].join(","));
    let feature = format!(r#""type":"Feature","geometry":{geometry},"properties":{{"type":"T",{many_members}}}"#);
    let nested = (0..3).fold("1".to_owned(), |value, _| format!(r#"{{"value":1,{}}}"#, build_members(8, &value)));
    let sub_attrs = vec![format!(r#""{long_name}":{nested}"#); 20].join(",");
    let build_property =
        |members: &str| build_ld_body(&format!(r#""type":"T","a":{{"type":"Property","value":1,{members}}}"#));
    let cases = [
        ("short name and instances", build_multi_attribute(r"a\/b"), None),
        ("long name and instances", build_multi_attribute(&format!(r"\/{long_name}")), REPETITION_ERROR),
        (
            "oversized name and instances",
            build_multi_attribute(&format!(r"\/{long_name}{long_name}")),
            Some("2048 bytes"),
        ),
        ("geometry and attributes", build_ld_body(&feature), None),
        ("long name and nested sub-attributes", build_property(&sub_attrs), REPETITION_ERROR),
        (
            "datasetId and metadata",
            build_property(&format!(r#""datasetId":"{long_name}",{many_members}"#)),
            REPETITION_ERROR,
        ),
        (
            "entity type and attributes",
            build_ld_body(&format!(r#""type":"{long_name}",{many_members}"#)),
            REPETITION_ERROR,
        ),
    ];
    let (rules, headers) = (Settings::default().build_header_rules(false), HeaderMap::new());
    let failures = cases.iter().filter_map(|(label, body, expected_error)| {
        let region = Region::new(ALLOCATOR);
        let error = notification::parse(&rules, &headers, body.as_bytes(), Uuid::nil(), time::now()).err();
        let ratio = region.change().bytes_allocated / body.len();
        println!("{label}: {ratio} bytes allocated per byte");
        let has_expected_result = match (&error, expected_error) {
            (Some(error), Some(fragment)) => error.description.contains(fragment),
            (error, expected_error) => error.is_none() && expected_error.is_none(),
        };
        (ratio > MAX_ALLOCATION_RATIO || !has_expected_result).then(|| format!("{label}: ratio {ratio}, {error:?}"))
    });
    assert_eq!(failures.collect_vec(), [""; 0]);
}
