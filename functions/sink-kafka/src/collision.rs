//! Detects two sinks that can resolve the same topic for different tenants.

use albireo_core::{SinkSettings, naming::Granularity};
use anyhow::ensure;

use crate::naming::{COLLISION_FIX, has_ambiguous_separator, resolve_tenant_prefix};

pub fn check_name_collision(first: &SinkSettings, second: &SinkSettings) -> anyhow::Result<()> {
    let [first_brokers, second_brokers] = [first, second].map(|sink| sink.address.trim_end_matches('/').split(','));
    let second_brokers: Vec<_> = second_brokers.collect();
    if !first_brokers.into_iter().any(|broker| second_brokers.contains(&broker)) {
        return Ok(());
    }
    for (shorter, longer) in [(first, second), (second, first)] {
        let (naming, prefix) = (&shorter.layout.naming, resolve_tenant_prefix(shorter));
        let longer_prefix = resolve_tenant_prefix(longer);
        ensure!(
            !has_ambiguous_separator(naming)
                || naming.data_model.granularity == Granularity::Service
                || !longer_prefix.starts_with(&format!("{prefix}_")),
            "both can write to topics that start with {longer_prefix}; {COLLISION_FIX}"
        );
    }
    Ok(())
}
