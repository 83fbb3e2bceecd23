//! The parts of names under `naming=standard`.

use std::borrow::Cow;

use super::{
    data_model::Granularity,
    destination::NamingInput,
    identifier::{NamespaceRules, has_hash_suffix, join_identifier},
    options::NamingOptions,
};
use crate::{event::normalise_path, tenant::Tenant};

const MAX_NAMESPACE_LENGTH: usize = 63;

/// The parts of one input that the data model selects for a name.
pub struct StandardNames<'a> {
    /// The normalised service path, or `/` if the data model ignores the path.
    pub path: Cow<'a, str>,
    /// The entity id, the entity type and the attribute name. A part that the data model ignores is empty.
    pub entity_parts: [&'a str; 3],
    lowercase: bool,
}

impl<'a> StandardNames<'a> {
    pub fn new(options: &NamingOptions, input: &'a NamingInput) -> Self {
        let (id, entity_type, attr) = (&*input.id, &*input.entity_type, &*input.attr);
        let granularity = options.data_model.granularity;
        let entity_parts = match granularity {
            Granularity::Service | Granularity::ServicePath => ["", "", ""],
            Granularity::EntityType | Granularity::FixedEntityType => ["", entity_type, ""],
            Granularity::Entity => [id, entity_type, ""],
            Granularity::EntityId => [id, "", ""],
            Granularity::Attribute => [id, entity_type, attr],
        };
        let path = if granularity.includes_path() { normalise_path(&input.path) } else { "/".into() };
        Self { path, entity_parts, lowercase: options.enable_lowercase }
    }

    /// Returns `<path>_<id>_<type>_<attr>` without the empty parts. The result may be empty.
    pub fn join_parts(&self) -> String {
        join_identifier([&self.path[1..]].into_iter().chain(self.entity_parts))
    }

    /// Returns `name` after `enable_lowercase`, or `root` if it is empty.
    pub fn finish_name(&self, name: String) -> String {
        if name.is_empty() { "root".to_owned() } else { self.apply_case(name) }
    }

    /// Applies `enable_lowercase` to `name`.
    pub fn apply_case(&self, name: String) -> String {
        if self.lowercase { name.to_lowercase() } else { name }
    }

    /// Returns the namespace of `tenant`, made of ASCII letters, digits and `_`.
    pub fn resolve_namespace(tenant: &Tenant, rules: &NamespaceRules) -> String {
        Self::resolve_prefixed_namespace(tenant, rules, "", |name| join_identifier([name]))
    }

    /// Returns the namespace of `tenant` after `prefix`, both passed through `encode`. The tenant is in lower case,
    /// because some stores and file systems are case-insensitive.
    pub fn resolve_prefixed_namespace(
        tenant: &Tenant,
        rules: &NamespaceRules,
        prefix: &str,
        encode: impl Fn(&str) -> String,
    ) -> String {
        let tenant_key = tenant.to_key();
        let mut name = encode(&tenant_key.to_lowercase());
        let is_unchanged = name == tenant_key && !name.is_empty() && !has_hash_suffix(&name);
        if !prefix.is_empty() {
            name.insert_str(0, &encode(prefix));
        }
        if is_unchanged && name.len() <= MAX_NAMESPACE_LENGTH && !rules.reserves(&name) {
            return name;
        }
        rules.append_tenant_hash(&name, &tenant_key, MAX_NAMESPACE_LENGTH)
    }
}
