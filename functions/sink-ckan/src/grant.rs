//! Creates or updates a tenant's CKAN user: a member or editor of its organization, with an API token.

use albireo_core::sink::{Grant, GrantRequest};
use anyhow::ensure;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{api::Api, organization::TenantOrganization};

#[derive(Deserialize)]
struct TokenResponse {
    token: String,
}

pub async fn grant_access(
    api: &Api,
    tenant_organization: &TenantOrganization,
    request: &GrantRequest,
) -> anyhow::Result<Grant> {
    api.check_health().await?;
    let (organization, existing_organization) = (&tenant_organization.name, tenant_organization.find(api).await?);
    if let Some(existing_organization) = &existing_organization {
        tenant_organization.check_adoptable(api, existing_organization).await?;
    }
    let user = request.build_user_name(100);
    // Only a sysadmin can set `plugin_extras`, so a self-registered user cannot impersonate a managed one.
    let marker = json!({ "organization": organization });
    let existing_user =
        api.call_optional::<Value>("user_show", json!({ "id": user, "include_plugin_extras": true })).await?;
    let mut has_token = false;
    if let Some(existing_user) = &existing_user {
        ensure!(
            existing_user["plugin_extras"]["albireo"] == marker,
            "Albireo did not create the user {user} for organization {organization}, and does not modify it"
        );
        ensure!(existing_user["state"] == "active", "the user {user} is deleted or blocked; reactivate it first");
        has_token =
            !api.call::<Vec<Value>>("api_token_list", json!({ "user_id": existing_user["id"] })).await?.is_empty();
    }
    let role = if request.write { "editor" } else { "member" };
    let steps = [
        existing_organization.is_none().then(|| format!("create organization {organization}")),
        existing_user.is_none().then(|| format!("create user {user}")),
        Some(format!("give {user} the role {role} in organization {organization}")),
        (!has_token).then(|| format!("create an API token for {user}")),
    ];
    let mut grant = Grant { user: user.clone(), steps: steps.into_iter().flatten().collect(), secret: None };
    if request.dry_run {
        return Ok(grant);
    }

    tenant_organization.ensure_adopted(api).await?;
    if existing_user.is_none() {
        let (email, password) = (format!("{user}@albireo.invalid"), request.password.expose_secret());
        let input =
            json!({ "name": user, "email": email, "password": password, "plugin_extras": { "albireo": marker } });
        api.execute("user_create", input).await?;
    }
    api.execute("organization_member_create", json!({ "id": organization, "username": user, "role": role })).await?;
    if !has_token {
        let created: TokenResponse = api.call("api_token_create", json!({ "user": user, "name": "albireo" })).await?;
        grant.secret = Some(created.token.into());
    }
    Ok(grant)
}
