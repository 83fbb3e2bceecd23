//! `albireo grant`

use albireo_core::{Tenant, sink::GrantRequest, token::generate_secret};
use anyhow::{Context, ensure};
use secrecy::ExposeSecret;

use super::{GlobalArgs, tenant_args::TenantArgs};
use crate::{REGISTRY, terminal::escape_controls};

#[derive(clap::Args)]
pub struct Grant {
    /// The tenant, if its name is in lower case or is a URN. Otherwise pass --service or --tenant.
    #[arg(required_unless_present_any = ["service", "tenant"], conflicts_with_all = ["service", "tenant"])]
    name: Option<String>,
    #[command(flatten)]
    tenant_args: TenantArgs,
    /// Grant write access too. Without this flag, existing write access is revoked.
    #[arg(long)]
    write: bool,
    /// Print the steps without executing them.
    #[arg(long)]
    dry_run: bool,
}

impl Grant {
    pub async fn run(self, global_args: &GlobalArgs) -> anyhow::Result<()> {
        let (tenant, Self { write, dry_run, .. }) = (self.resolve_tenant()?, self);
        let mut failed_sinks = Vec::new();
        for sink in global_args.load_active_sinks(&global_args.load_settings()?)? {
            if !sink.serves_tenant(&tenant.to_key()) {
                println!("{}: skipped, because it serves only another tenant", sink.name);
                continue;
            }
            let request = GrantRequest { tenant: tenant.clone(), write, dry_run, password: generate_secret().into() };
            match REGISTRY.open_pipeline(sink.clone())?.sink().grant_access(&request).await {
                Ok(None) => println!("{}: skipped, because {} has no per-tenant users", sink.name, sink.kind),
                Ok(Some(grant)) => {
                    println!("{}: user {}{}", sink.name, grant.user, if dry_run { " (dry run)" } else { "" });
                    grant.steps.iter().for_each(|step| println!("  {}", escape_controls(step)));
                    grant
                        .secret
                        .iter()
                        .for_each(|secret| println!("  secret, shown only now: {}", secret.expose_secret()));
                }
                Err(error) => {
                    println!("{}: FAILED: {}", sink.name, escape_controls(&sink.redact(&format!("{error:#}"))));
                    failed_sinks.push(sink.name);
                }
            }
        }
        ensure!(failed_sinks.is_empty(), "failed to grant access in {}", failed_sinks.join(", "));
        Ok(())
    }

    fn resolve_tenant(&self) -> anyhow::Result<Tenant<'static>> {
        let tenant =
            self.name.clone().map(Tenant::infer).or(self.tenant_args.to_tenant()).context("no tenant is named")?;
        Tenant::validate_name(&tenant.name).map_err(anyhow::Error::msg)?;
        ensure!(
            self.name.is_none() || tenant.to_key() == tenant.name,
            "{tenant} is ambiguous: pass --service {tenant} for the service, or --tenant {tenant} for the NGSI-LD tenant"
        );
        Ok(tenant)
    }
}
