//! Tenant directories. Each is owned by its tenant's user and is inaccessible to other users.

use albireo_core::{
    RetryAction,
    naming::append_hash,
    sink::{Grant, GrantRequest},
};
use anyhow::{anyhow, ensure};
use reqwest::Method;
use serde::Deserialize;
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::webhdfs::{Error, FileStatus, WebHdfsClient};

/// The extended attribute that marks a directory as created by Albireo, which may therefore alter it.
const MANAGED_XATTR: &str = "user.albireo";

pub struct TenantDirectories {
    root: String,
    creation_lock: Mutex<()>,
}

/// Returns whether WebHDFS accepts `name` as `user.name`.
pub fn is_user_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.strip_suffix('$').unwrap_or(name).chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn derive_user_name(namespace: &str) -> String {
    let sanitise = || namespace.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if is_user_name(namespace) { namespace.to_owned() } else { append_hash(&format!("_{}", sanitise()), namespace, 64) }
}

impl TenantDirectories {
    pub fn new(root: String) -> Self {
        Self { root, creation_lock: Mutex::default() }
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    pub fn resolve_path(&self, namespace: &str) -> String {
        format!("{}/{namespace}", self.root)
    }

    /// Creates the directory of `namespace` if it does not exist. It is prepared in a staging directory and then
    /// renamed, so that it appears atomically with its owner and mode.
    pub async fn create_if_missing(&self, client: &WebHdfsClient, namespace: &str) -> Result<(), Error> {
        let tenant_directory = self.resolve_path(namespace);
        if client.get_status(&tenant_directory).await?.is_some() {
            return Ok(());
        }
        let _guard = self.creation_lock.lock().await;
        if client.get_status(&tenant_directory).await?.is_some() {
            return Ok(());
        }
        // A separate call, because MKDIRS applies its permission to the parent directories that it creates.
        let staging_directory = format!("{}/.albireo-{}", self.root, Uuid::now_v7());
        client.put_operation(&staging_directory, "MKDIRS", &[("permission", "755")]).await?;
        let result = self.create_and_move(client, &format!("{staging_directory}/{namespace}"), namespace).await;
        client.call_operation(Method::DELETE, &staging_directory, "DELETE", &[("recursive", "true")]).await?;
        result?;
        let missing_error = || {
            Error::new(
                RetryAction::RetryDestination,
                anyhow!("failed to rename the staged directory to {tenant_directory}"),
            )
        };
        client.get_status(&tenant_directory).await?.map(drop).ok_or_else(missing_error)
    }

    async fn create_and_move(&self, client: &WebHdfsClient, staged_path: &str, namespace: &str) -> Result<(), Error> {
        client.put_operation(staged_path, "MKDIRS", &[("permission", "700")]).await?;
        client
            .put_operation(
                staged_path,
                "SETXATTR",
                &[("xattr.name", MANAGED_XATTR), ("xattr.value", "tenant"), ("flag", "CREATE")],
            )
            .await?;
        match set_owner(client, staged_path, &derive_user_name(namespace), false).await {
            // Only a superuser can change the owner. Any other user remains the owner, with mode 700.
            Err(error) if error.is_exception("AccessControlException") => {}
            other => other?,
        }
        // A rename into the root is a no-op if a concurrent writer created the directory first. A rename to the final
        // path would nest the two.
        client.put_operation(staged_path, "RENAME", &[("destination", &self.root)]).await
    }

    pub async fn grant_access(
        &self,
        client: &WebHdfsClient,
        namespace: &str,
        request: &GrantRequest,
    ) -> anyhow::Result<Grant> {
        let (tenant_directory, user) = (self.resolve_path(namespace), derive_user_name(namespace));
        let denies_traversal = |root: FileStatus| root.permission.ends_with(['0', '2', '4', '6']);
        ensure!(
            !client.get_status(&self.root).await?.is_some_and(denies_traversal),
            "{user} cannot traverse {0}, which Albireo does not alter; run: hdfs dfs -chmod o+x {0}",
            self.root
        );
        let mut steps = Vec::new();
        if client.get_status(&tenant_directory).await?.is_none() {
            steps.push(format!("create {tenant_directory}"));
        } else {
            check_managed(client, &tenant_directory, &user).await?;
        }
        steps.push(format!(
            "set the owner of {tenant_directory} to {user}, with mode {}",
            get_directory_mode(request.write)
        ));
        let verb = if request.write { "grant" } else { "deny" };
        steps.push(format!("{verb} {user} write access to its existing and future files"));
        if !request.dry_run {
            self.create_if_missing(client, namespace).await?;
            check_managed(client, &tenant_directory, &user).await?;
            set_owner(client, &tenant_directory, &user, request.write).await?;
            set_writable(client, &tenant_directory, &user, request.write).await?;
        }
        Ok(Grant { user, steps, secret: None })
    }
}

fn get_directory_mode(is_writable: bool) -> &'static str {
    if is_writable { "700" } else { "500" }
}

async fn set_owner(client: &WebHdfsClient, directory: &str, user: &str, is_writable: bool) -> Result<(), Error> {
    client.put_operation(directory, "SETOWNER", &[("owner", user)]).await?;
    client.put_operation(directory, "SETPERMISSION", &[("permission", get_directory_mode(is_writable))]).await
}

async fn check_managed(client: &WebHdfsClient, tenant_directory: &str, user: &str) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct Attribute {
        name: String,
    }
    let attributes: Vec<Attribute> =
        client.get_json(tenant_directory, "GETXATTRS", &[("encoding", "text")], "/XAttrs").await?;
    ensure!(
        attributes.iter().any(|attribute| attribute.name == MANAGED_XATTR),
        "Albireo did not create {tenant_directory}, and does not alter it; to transfer it to {user}, first run: \
         hdfs dfs -setfattr -n {MANAGED_XATTR} {tenant_directory}"
    );
    Ok(())
}

/// The sink's user owns the files, so the tenant's write access requires an ACL entry on each of them.
async fn set_writable(
    client: &WebHdfsClient,
    tenant_directory: &str,
    user: &str,
    is_writable: bool,
) -> Result<(), Error> {
    let (operation, permissions) = if is_writable { ("MODIFYACLENTRIES", "rwx") } else { ("REMOVEACLENTRIES", "") };
    let access_acl = format!("user:{user}:{permissions}");
    // A default ACL overrides the mode of new files, which must stay readable by the tenant after its entry is removed.
    let default_acl = format!("default:{access_acl}{}", if is_writable { ",default:other::r-x" } else { "" });
    match client.put_operation(tenant_directory, operation, &[("aclspec", &default_acl)]).await {
        // A cluster with ACLs disabled has no entries to remove.
        Err(error) if !is_writable && error.is_exception("AclException") => return Ok(()),
        other => other?,
    }
    let mut pending_directories = vec![tenant_directory.to_owned()];
    while let Some(directory) = pending_directories.pop() {
        for entry in
            client.get_json::<Vec<FileStatus>>(&directory, "LISTSTATUS", &[], "/FileStatuses/FileStatus").await?
        {
            let path = format!("{directory}/{}", entry.path_suffix);
            let entries = if entry.is_directory() { &format!("{access_acl},{default_acl}") } else { &access_acl };
            client.put_operation(&path, operation, &[("aclspec", entries)]).await?;
            pending_directories.extend(entry.is_directory().then_some(path));
        }
    }
    Ok(())
}
