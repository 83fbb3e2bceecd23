//! Naming for MongoDB and STH: a database per tenant, and collection names that keep the service path's slashes.

use albireo_core::{
    Profile,
    naming::{
        AGGREGATE_SUFFIX, AllowedChars, ColumnRules, CompatNames, Destination, Encoder, Namer, NamespaceRules,
        NamingInput, NamingOptions, StandardNames, replace_invalid_chars, sanitise_name,
    },
    options::ProfileDefaults,
};
use anyhow::ensure;
use itertools::Itertools;
use serde::Deserialize;

/// The defaults that each profile has for both sinks.
pub const PROFILE_DEFAULTS: ProfileDefaults = &[
    (Profile::Standard, "data_model=by-service-path"),
    (Profile::Cygnus, "db_prefix=sth_&collection_prefix=sth_&attr_metadata_store=false"),
    (Profile::Draco, "db_prefix=sth_&collection_prefix=sth_&data_model=by-service-path"),
];

/// The maximum length of `<database>.<collection>` that STH-Comet reads.
const MAX_QUALIFIED_LENGTH: usize = 120;
const MAX_DATABASE_LENGTH: usize = 63;
/// The maximum length of a collection name under Cygnus's and Draco's naming, without and with a suffix.
const MAX_COMPAT_COLLECTION_LENGTH: usize = 113;
const MAX_COMPAT_SUFFIXED_LENGTH: usize = 128;
const NAMESPACE_RULES: NamespaceRules = NamespaceRules {
    is_reserved: |name| matches!(name, "admin" | "local" | "config" | "orion") || name.starts_with("orion-"),
    tracks_owner: true,
    ..NamespaceRules::UNRESTRICTED
};
const DATABASE_CHARS: AllowedChars = AllowedChars {
    lossy: |c| !r#"=/\.$" "#.contains(c),
    reversible: |c| !c.is_ascii_uppercase() && !r#"/\."$"#.contains(c),
};
const COLLECTION_CHARS: AllowedChars = AllowedChars { lossy: |c| !"=$".contains(c), reversible: |c| !"/$".contains(c) };

/// The naming options that only MongoDB and STH have.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PrefixOptions {
    /// Prepended to each database's name.
    db_prefix: String,
    /// Prepended to each collection's name.
    collection_prefix: String,
}

/// What a sink's collections contain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectionKind {
    History,
    Aggregates,
}

#[derive(Debug)]
pub struct MongoNamer {
    prefixes: PrefixOptions,
    kind: CollectionKind,
}

impl MongoNamer {
    pub fn new(prefixes: PrefixOptions, kind: CollectionKind) -> Self {
        Self { prefixes, kind }
    }

    fn build_destination(&self, database: String, collection: String) -> Destination {
        let suffix = if self.kind == CollectionKind::Aggregates { AGGREGATE_SUFFIX } else { "" };
        Destination::new(database, collection + suffix)
    }
}

impl Namer for MongoNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        ensure!(
            !self.prefixes.collection_prefix.starts_with("system."),
            "collection_prefix must not start with \"system.\""
        );
        Ok(())
    }

    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let encode = |text: &str| replace_invalid_chars(text, |c| c.is_ascii_graphic() && !r#"/\."$"#.contains(c));
        let database = StandardNames::resolve_prefixed_namespace(
            &input.tenant,
            &NAMESPACE_RULES,
            &self.prefixes.db_prefix,
            encode,
        );
        let names = StandardNames::new(options, input);
        let parts = [&*names.path].into_iter().chain(names.entity_parts).filter(|part| !part.is_empty()).join("_");
        let name = format!("{}{parts}", self.prefixes.collection_prefix);
        let name = names.apply_case(replace_invalid_chars(&name, |c| !matches!(c, '$' | '\0')));
        let max_length = self.get_max_name_length(options, &database) - AGGREGATE_SUFFIX.len();
        self.build_destination(database, options.sanitise_table_name(name, max_length, &[]))
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let mut encoder = Encoder::new(options);
        // Cygnus's STH sink ignores `enable_lowercase`.
        encoder.lowercase_output &= !(options.profile == Profile::Cygnus && self.kind == CollectionKind::Aggregates);
        let names = CompatNames::new(options, input, encoder);
        let mut parts = vec![names.encode(&names.path, COLLECTION_CHARS)];
        parts.extend(names.encode_entity_parts(COLLECTION_CHARS));
        let name = names.encode(&self.prefixes.collection_prefix, COLLECTION_CHARS) + &parts.join(encoder.separator());
        let name = sanitise_name(name, MAX_COMPAT_COLLECTION_LENGTH, |c| c != '\0');
        self.build_destination(
            names.resolve_namespace(&self.prefixes.db_prefix, DATABASE_CHARS, &NAMESPACE_RULES, MAX_DATABASE_LENGTH),
            options.sanitise_table_name(name, MAX_COMPAT_COLLECTION_LENGTH, &[]),
        )
    }

    fn get_max_name_length(&self, options: &NamingOptions, namespace: &str) -> usize {
        match options.profile {
            Profile::Standard => MAX_QUALIFIED_LENGTH - namespace.len() - 1,
            Profile::Cygnus | Profile::Draco => MAX_COMPAT_SUFFIXED_LENGTH,
        }
    }

    fn get_column_rules(&self) -> ColumnRules {
        ColumnRules::UNRESTRICTED
    }
}
