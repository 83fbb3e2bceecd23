//! Name mappings either fail to parse, or can be applied without a panic.

#![no_main]

use std::sync::LazyLock;

use albireo_core::{SinkSettings, Tenant, naming::Mappings, testing::TEST_REGISTRY};

static SINK: LazyLock<SinkSettings> = LazyLock::new(|| TEST_REGISTRY.parse_sink("test:").unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(mappings) = Mappings::parse(text) {
        let mut input = SINK.layout.build_tenant_input(&Tenant::from_service("acme"));
        (input.path, input.id, input.entity_type) = ("/plant".into(), "Pump1é".into(), "Pump".into());
        mappings.apply(&mut input, &mut []);
        SINK.layout.resolve_destination(&input);
    }
});
