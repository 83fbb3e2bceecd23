//! The flags that name tenants.

use albireo_core::Tenant;

#[derive(clap::Args)]
pub struct TenantArgs {
    /// The tenant, as its Fiware-Service header, which is case-insensitive.
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The tenant, as its NGSILD-Tenant header, which is case-sensitive.
    #[arg(long, value_name = "NAME", conflicts_with = "service")]
    tenant: Option<String>,
}

impl TenantArgs {
    pub fn to_tenant(&self) -> Option<Tenant<'static>> {
        build_tenants(self.service.as_slice(), self.tenant.as_slice()).next()
    }
}

#[derive(clap::Args)]
pub struct TenantListArgs {
    /// A tenant, as its Fiware-Service header, which is case-insensitive; repeat for several.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    service: Vec<String>,
    /// A tenant, as its NGSILD-Tenant header, which is case-sensitive; repeat for several.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    tenant: Vec<String>,
}

impl TenantListArgs {
    pub fn to_tenants(&self) -> Vec<Tenant<'static>> {
        build_tenants(&self.service, &self.tenant).collect()
    }
}

/// A URN in `services` is an NGSI-LD tenant, because no service can contain a colon.
fn build_tenants(services: &[String], ld_tenants: &[String]) -> impl Iterator<Item = Tenant<'static>> {
    services.iter().cloned().map(Tenant::infer).chain(ld_tenants.iter().cloned().map(Tenant::from_ld_tenant))
}

/// Returns `service NAME` or `NGSI-LD tenant NAME`.
pub fn describe_tenant(tenant: &Tenant) -> String {
    format!("{} {tenant}", if tenant.is_ld() { "NGSI-LD tenant" } else { "service" })
}
