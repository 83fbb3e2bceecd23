//! Creates or updates a tenant's MongoDB user.

use albireo_core::sink::{Grant, GrantRequest};
use anyhow::ensure;
use mongodb::bson::{Document, deserialize_from_document, doc};
use secrecy::ExposeSecret;
use serde::Deserialize;

use crate::{ClassifyError, MongoClient};

#[derive(Deserialize)]
struct UsersInfoResponse {
    users: Vec<User>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct User {
    #[serde(default)]
    custom_data: Document,
    roles: Vec<Document>,
}

impl MongoClient {
    /// The user is defined in `admin`, so that sinks with different databases for one tenant share it.
    pub async fn grant_access(&self, request: &GrantRequest) -> anyhow::Result<Grant> {
        let admin = self.get_database("admin").await?;
        let user = request.build_user_name(128);
        let response = admin.run_command(doc! { "usersInfo": &user }).await.classify()?;
        let existing = deserialize_from_document::<UsersInfoResponse>(response)?.users.pop();
        ensure!(
            existing
                .as_ref()
                .is_none_or(|user| user.custom_data.get_str("createdBy").is_ok_and(|creator| creator == "albireo")),
            "the user {user} exists, but Albireo did not create it; drop it or grant it a role manually"
        );

        let naming_input = self.layout.build_tenant_input(&request.tenant);
        let namespace = self.layout.resolve_destination(&naming_input).namespace;
        let database = match request.dry_run {
            true => self.look_up_database(&namespace, &naming_input.tenant.name).await?,
            false => self.claim_database(&namespace, &naming_input.tenant.name).await?,
        };
        let (required_role, obsolete_role) = if request.write { ("readWrite", "read") } else { ("read", "readWrite") };
        let build_role = |name| doc! { "role": name, "db": &database };
        let mut steps = Vec::new();
        match &existing {
            None => steps.push((
                format!("create user {user} in admin, with the role {required_role} on {database}"),
                doc! {
                    "createUser": &user,
                    "pwd": request.password.expose_secret(),
                    "roles": [build_role(required_role)],
                    "customData": { "createdBy": "albireo" },
                },
            )),
            Some(User { roles, .. }) => {
                let grant = doc! { "grantRolesToUser": &user, "roles": [build_role(required_role)] };
                steps.push((format!("grant {user} the role {required_role} on {database}"), grant));
                if roles.contains(&build_role(obsolete_role)) {
                    let revoke = doc! { "revokeRolesFromUser": &user, "roles": [build_role(obsolete_role)] };
                    steps.push((format!("revoke the role {obsolete_role} on {database} from {user}"), revoke));
                }
            }
        }
        let (steps, commands): (_, Vec<_>) = steps.into_iter().unzip();
        if !request.dry_run {
            for command in commands {
                admin.run_command(command).await.classify()?;
            }
        }
        let secret = (existing.is_none() && !request.dry_run).then(|| request.password.clone());
        Ok(Grant { user, steps, secret })
    }
}
