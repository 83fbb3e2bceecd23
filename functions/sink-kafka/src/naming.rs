//! Kafka's names: topics that start with the tenant.

use albireo_core::{
    Profile, SinkSettings,
    naming::{
        AllowedChars, ColumnRules, CompatNames, Destination, Encoder, Namer, NamespaceRules, NamingInput,
        NamingOptions, StandardNames, append_hash, join_identifier, truncate_with_hash,
    },
};

const MAX_NAME_LENGTH: usize = 249;
const MAX_COMPAT_TENANT_LENGTH: usize = 100;

/// Tells the operator how to separate two tenants whose topics collide.
pub const COLLISION_FIX: &str = "set naming=cygnus on both sinks, or rename a service with a name mapping";

/// Whether `_`, which a tenant's name can contain, also separates the tenant from the rest of a topic's name.
pub fn has_ambiguous_separator(options: &NamingOptions) -> bool {
    options.profile == Profile::Standard || (options.profile == Profile::Draco && !options.enable_encoding)
}

/// Returns the encoded tenant, with which each of the sink's topics starts.
pub fn resolve_tenant_prefix(settings: &SinkSettings) -> String {
    settings.layout.resolve_tenant_root(settings.tenant.as_ref().expect("the sink is not multi-tenant")).namespace
}

#[derive(Debug)]
pub struct KafkaNamer;

impl Namer for KafkaNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        Ok(())
    }

    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = StandardNames::new(options, input);
        let namespace = StandardNames::resolve_namespace(&input.tenant, &NamespaceRules::UNRESTRICTED);
        let topic = names.apply_case(join_identifier([&*namespace, &names.join_parts()]));
        Destination::new(namespace, truncate_with_hash(topic, MAX_NAME_LENGTH))
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let mut encoder = Encoder::new(options);
        encoder.reversible |= options.profile == Profile::Cygnus;
        let (names, allowed_chars) = (CompatNames::new(options, input, encoder), AllowedChars::DEFAULT);
        let namespace =
            names.resolve_namespace("", allowed_chars, &NamespaceRules::UNRESTRICTED, MAX_COMPAT_TENANT_LENGTH);
        let topic = names.encode_qualified_table(&namespace, allowed_chars);
        let topic = match &*topic {
            "" | "." | ".." => append_hash(&topic, &topic, MAX_NAME_LENGTH),
            _ => truncate_with_hash(topic, MAX_NAME_LENGTH),
        };
        Destination::new(namespace, topic)
    }

    fn get_max_name_length(&self, _options: &NamingOptions, _namespace: &str) -> usize {
        MAX_NAME_LENGTH
    }

    fn get_column_rules(&self) -> ColumnRules {
        ColumnRules::UNRESTRICTED
    }
}
