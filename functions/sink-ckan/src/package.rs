//! Finds or creates a package that the tenant's organization owns, and the resources in it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use albireo_core::{RetryAction, naming::append_hash};
use anyhow::anyhow;
use backon::{ExponentialBuilder, Retryable};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{Api, Error},
    organization::{Organization, TenantOrganization},
};

/// Short, because CKAN lets a sysadmin write to a deleted package without an error.
const PACKAGE_CACHE_TTL: Duration = Duration::from_secs(1);

/// Maps each plain field name to the key of the attribute that owns it.
type FieldClaims = BTreeMap<String, String>;

/// The resource and field names that a write requires in a package.
pub struct ResourceRequirements {
    pub resource: String,
    /// The plain field names to claim, unless they have an owner already.
    pub claims: FieldClaims,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resource {
    pub id: String,
    name: Option<String>,
    url_type: Option<String>,
    /// Stored as a JSON string, the only form that every CKAN version preserves in a resource's extras.
    #[serde(rename = "albireo_fields", deserialize_with = "parse_json_text")]
    pub claims: FieldClaims,
}

fn parse_json_text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<FieldClaims, D::Error> {
    Ok(Value::deserialize(input)?.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default())
}

/// The result of `package_show`.
#[derive(Deserialize)]
struct PackageShowResponse {
    id: String,
    name: String,
    state: String,
    metadata_modified: String,
    creator_user_id: Option<String>,
    organization: Option<Organization>,
    resources: Vec<Resource>,
}

struct CachedPackage {
    fetched_at: Instant,
    resources: HashMap<String, Arc<Resource>>,
}

pub struct Package {
    organization: TenantOrganization,
    /// The ids of the organization and the package that last passed the adoption checks.
    verified_ids: parking_lot::Mutex<[String; 2]>,
    /// The preferred name and a fallback. Package names are site-wide, so another organization may own the first.
    names: [String; 2],
    private: bool,
    /// The requirements of queued writes, by resource name. They are applied in one call, because each revision makes
    /// CKAN process the entire package.
    pending_requirements: parking_lot::Mutex<BTreeMap<String, FieldClaims>>,
    cache: tokio::sync::Mutex<Option<CachedPackage>>,
}

impl Package {
    pub fn new(organization: TenantOrganization, name: &str, private: bool) -> Self {
        let fallback = append_hash(name, &format!("{}/{name}", organization.name), name.len().max(64));
        let (verified_ids, pending_requirements, cache) = Default::default();
        Self { organization, verified_ids, names: [name.to_owned(), fallback], private, pending_requirements, cache }
    }

    pub async fn invalidate_cache(&self) {
        *self.cache.lock().await = None;
    }

    /// Returns the resource named in `requirements`, after creating it and claiming its field names if necessary.
    pub async fn ensure_resource(
        &self,
        api: &Api,
        requirements: &ResourceRequirements,
    ) -> Result<Arc<Resource>, Error> {
        let find_satisfying = |cached: &CachedPackage| {
            let has_all_claims =
                |resource: &&Arc<Resource>| requirements.claims.keys().all(|name| resource.claims.contains_key(name));
            cached.resources.get(&requirements.resource).filter(has_all_claims).cloned()
        };
        self.pending_requirements.lock().insert(requirements.resource.clone(), requirements.claims.clone());
        let mut cache = self.cache.lock().await;
        if let Some(resource) =
            cache.as_ref().filter(|cached| cached.fetched_at.elapsed() < PACKAGE_CACHE_TTL).and_then(find_satisfying)
        {
            self.pending_requirements.lock().remove(&requirements.resource);
            return Ok(resource);
        }
        *cache = None;
        let mut all_requirements = std::mem::take(&mut *self.pending_requirements.lock());
        all_requirements.insert(requirements.resource.clone(), requirements.claims.clone());
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(20)).with_max_times(5).with_jitter();
        let is_version_conflict = |error: &Error| error.has_detail("match");
        let package =
            (|| self.apply_requirements(api, &all_requirements)).retry(backoff).when(is_version_conflict).await?;

        // Reversed, so that the first of several resources with the same name takes precedence.
        let by_name = package
            .resources
            .into_iter()
            .rev()
            .filter_map(|resource| Some((resource.get_table_name()?.into(), Arc::new(resource))));
        let cached = cache.insert(CachedPackage { fetched_at: Instant::now(), resources: by_name.collect() });
        find_satisfying(cached).ok_or_else(|| Error::from_removed_resource(&requirements.resource))
    }

    /// Uses `package_revise`, which is conditional on the version that was read. `resource_create` is not idempotent.
    async fn apply_requirements(
        &self,
        api: &Api,
        all_requirements: &BTreeMap<String, FieldClaims>,
    ) -> Result<PackageShowResponse, Error> {
        #[derive(Deserialize)]
        struct PackageReviseResponse {
            package: PackageShowResponse,
        }
        let package = self.find_or_create(api).await?;
        let mut unmatched = all_requirements.clone();
        let mut changes = Vec::new();
        for resource in &package.resources {
            let mut claims = resource.get_table_name().and_then(|name| unmatched.remove(name)).unwrap_or_default();
            claims.extend(resource.claims.clone());
            let has_new_claims = claims.len() > resource.claims.len();
            changes.push(if has_new_claims {
                json!({ "albireo_fields": json!(claims).to_string() })
            } else {
                json!({})
            });
        }
        changes.extend(unmatched.into_iter().map(|(name, claims)| {
            // `datastore_create` would otherwise set these keys, with another package revision for each resource.
            let mut resource = json!({
                "name": name, "url": "_datastore_only_resource", "url_type": "datastore", "datastore_active": true,
            });
            if !claims.is_empty() {
                resource["albireo_fields"] = json!(claims).to_string().into();
            }
            resource
        }));
        if changes.iter().all(|change| *change == json!({})) {
            return Ok(package);
        }
        let version = json!({ "id": package.id, "metadata_modified": package.metadata_modified });
        let input = json!({ "match": version, "update": { "resources": changes } });
        Ok(api.call::<PackageReviseResponse>("package_revise", input).await?.package)
    }

    async fn find_or_create(&self, api: &Api) -> Result<PackageShowResponse, Error> {
        match self.try_find_or_create(api).await {
            Err(error) if error.is_possible_race() => self.try_find_or_create(api).await,
            package => package,
        }
    }

    async fn try_find_or_create(&self, api: &Api) -> Result<PackageShowResponse, Error> {
        let mut available_name = None;
        for name in &self.names {
            let is_owned = |package: &PackageShowResponse| {
                package.name == *name
                    && package.organization.as_ref().is_some_and(|owner| owner.name == self.organization.name)
            };
            match api.call_optional::<PackageShowResponse>("package_show", json!({ "id": name })).await? {
                Some(package) if !is_owned(&package) => {}
                Some(package) if package.state != "deleted" => {
                    self.verify_package(api, &package).await?;
                    return Ok(package);
                }
                // CKAN renames a deleted package when its name is reused.
                _ => available_name = available_name.or(Some(name)),
            }
        }
        let build_error = || anyhow!("other organizations own the packages {}; rename one", self.names.join(" and "));
        let name = available_name.ok_or_else(|| Error::new(RetryAction::RetryDestination, build_error()))?;
        let organization = self.organization.ensure_adopted(api).await?;
        let input = json!({ "name": name, "owner_org": organization.id, "private": self.private });
        let package: PackageShowResponse = api.call("package_create", input).await?;
        *self.verified_ids.lock() = [organization.id, package.id.clone()];
        Ok(package)
    }

    /// Fails unless the organization of the existing `package` is adopted, and its creator is trusted.
    async fn verify_package(&self, api: &Api, package: &PackageShowResponse) -> Result<(), Error> {
        let organization = package.organization.as_ref().expect("the tenant's organization owns the package");
        let ids = [organization.id.clone(), package.id.clone()];
        if *self.verified_ids.lock() != ids {
            let creator_id = package.creator_user_id.as_deref().unwrap_or_default();
            self.organization.check_package_creator(api, organization, &package.name, creator_id).await?;
            self.organization.adopt(api, organization).await?;
            *self.verified_ids.lock() = ids;
        }
        Ok(())
    }
}

impl Resource {
    /// Returns `None` for an uploaded file, because CKAN replaces its table whenever it loads the file.
    fn get_table_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.url_type.as_deref() != Some("upload"))
    }
}
