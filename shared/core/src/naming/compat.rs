//! The parts of Cygnus's and Draco's names. Where they failed, or gave two tenants one name, a hash is appended.

use itertools::Itertools;

use super::{
    compat_encoding::{AllowedChars, Encoder, has_ambiguous_escape},
    data_model::Granularity,
    destination::NamingInput,
    identifier::{NamespaceRules, has_hash_suffix, replace_invalid_chars},
    options::{NamingOptions, NgsiVersion},
};
use crate::options::Profile;

/// Encodes and joins the parts of one input as Cygnus or Draco does.
pub struct CompatNames<'a> {
    /// The service path. Cygnus adds a missing leading slash; Draco does not.
    pub path: String,
    pub encoder: Encoder,
    options: &'a NamingOptions,
    input: &'a NamingInput<'a>,
}

impl<'a> CompatNames<'a> {
    pub fn new(options: &'a NamingOptions, input: &'a NamingInput<'a>, encoder: Encoder) -> Self {
        let slash = if options.profile == Profile::Draco || input.path.starts_with('/') { "" } else { "/" };
        Self { path: format!("{slash}{}", input.path), encoder, options, input }
    }

    pub fn is_draco(&self) -> bool {
        self.options.profile == Profile::Draco
    }

    /// Whether `ngsi_version` is `ld`.
    pub fn is_ld(&self) -> bool {
        self.options.ngsi_version == NgsiVersion::Ld
    }

    /// Returns the encoded `prefix` and tenant, with a hash if another tenant could have the same name.
    pub fn resolve_namespace(
        &self,
        prefix: &str,
        allowed_chars: AllowedChars,
        rules: &NamespaceRules,
        max_length: usize,
    ) -> String {
        let tenant = &self.input.tenant;
        let lowercase_name = tenant.name.to_lowercase();
        let encoded = self.encode(&tenant.name, allowed_chars);
        let can_collide = match self.encoder.reversible {
            true => has_ambiguous_escape(&tenant.name),
            false => encoded.to_lowercase() != lowercase_name && (tenant.is_ld() || !rules.tracks_owner),
        };
        let depends_on_case = tenant.is_ld() && lowercase_name != tenant.name;
        let name = self.encode(prefix, allowed_chars) + &encoded;
        let sanitised = replace_invalid_chars(&name, rules.is_valid_char);
        let is_invalid = sanitised != name || name.is_empty() || name.len() > max_length || rules.reserves(&name);
        if !(can_collide || depends_on_case || is_invalid || has_hash_suffix(&name)) {
            return name;
        }
        rules.append_tenant_hash(&sanitised, &tenant.to_key(), max_length)
    }

    /// Returns the path and the entity parts that the data model selects, encoded and joined.
    pub fn encode_table(&self, allowed_chars: AllowedChars) -> String {
        let path = self.options.data_model.granularity.includes_path().then(|| self.encode_path(allowed_chars));
        self.join_parts(path.into_iter().chain(self.encode_entity_parts(allowed_chars)))
    }

    /// Returns [`CompatNames::encode_table`] after `namespace`, for stores that have one flat set of names.
    pub fn encode_qualified_table(&self, namespace: &str, allowed_chars: AllowedChars) -> String {
        self.join_parts([namespace.to_owned(), self.encode_table(allowed_chars)])
    }

    /// The `_` encoding drops the path's first character, even if Draco received a path without a leading slash.
    pub fn encode_path(&self, allowed_chars: AllowedChars) -> String {
        let path = if self.encoder.reversible { &self.path } else { self.path.get(1..).unwrap_or_default() };
        self.encode(path, allowed_chars)
    }

    /// Returns the encoded id, type and attribute name that the data model selects.
    pub fn encode_entity_parts(&self, allowed_chars: AllowedChars) -> Vec<String> {
        let encode = |text| self.encode(text, allowed_chars);
        match self.options.data_model.granularity {
            Granularity::Service | Granularity::ServicePath => vec![],
            Granularity::EntityType | Granularity::FixedEntityType => vec![encode(&self.input.entity_type)],
            Granularity::EntityId => vec![encode(&self.input.id)],
            Granularity::Entity => vec![self.encode_entity(allowed_chars)],
            Granularity::Attribute => vec![self.encode_entity(allowed_chars), encode(&self.input.attr)],
        }
    }

    /// Returns the encoded id and type. Draco keeps the separator before an empty type.
    pub fn encode_entity(&self, allowed_chars: AllowedChars) -> String {
        let parts = [&self.input.id, &self.input.entity_type].map(|part| self.encode(part, allowed_chars));
        if self.is_draco() { parts.join(self.encoder.separator()) } else { self.join_parts(parts) }
    }

    /// Joins the non-empty `parts` with the encoding's separator.
    pub fn join_parts(&self, parts: impl IntoIterator<Item = String>) -> String {
        parts.into_iter().filter(|part| !part.is_empty()).join(self.encoder.separator())
    }

    pub fn encode(&self, text: &str, allowed_chars: AllowedChars) -> String {
        self.encoder.encode(text, allowed_chars)
    }
}
