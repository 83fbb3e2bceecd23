//! Detects two sinks that can resolve the same table for different tenants.

use albireo_core::{Profile, SinkSettings};
use anyhow::ensure;

use crate::options::Options;

pub fn check_name_collision(first: &SinkSettings, second: &SinkSettings) -> anyhow::Result<()> {
    // The table is `None` under Draco's naming, whose names do not depend on the tenant.
    let resolve_location = |settings: &SinkSettings| {
        let Options { table, region, endpoint, .. } = Options::from_settings(settings)?;
        let tenant = settings.tenant.as_ref().filter(|_| settings.layout.naming.profile != Profile::Draco);
        let table = table.or_else(|| tenant.map(|tenant| settings.layout.resolve_tenant_root(tenant).name));
        anyhow::Ok((table, region, endpoint))
    };
    ensure!(
        resolve_location(first)? != resolve_location(second)?,
        "they resolve the same DynamoDB tables; give each a different table or region"
    );
    Ok(())
}
