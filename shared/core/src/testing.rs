//! A kind of sink for tests that construct a [`Sink`](crate::Sink) directly.

use crate::{
    descriptor::SinkDescriptor,
    naming::TableNamer,
    registry::Registry,
    sink_settings::{AddressSyntax, Capabilities},
};

/// Parses `test:` URLs into settings with table names. It cannot open a sink.
pub const TEST_REGISTRY: Registry = Registry(&[&SinkDescriptor {
    name: "test",
    schemes: &[("test", AddressSyntax::Authority)],
    profile_defaults: &[],
    capabilities: Capabilities { multi_tenant: true, latest_values: true, retention: true, state_per_entity: false },
    new_namer: |_| Ok(Box::new(TableNamer::UNRESTRICTED)),
    open_sink: |settings| anyhow::bail!("the test must construct sink {} itself", settings.name),
    open_reader: None,
    check_name_collision: None,
}]);
