//! DynamoDB's names: one table for the tenant, or Cygnus's and Draco's table per entity.

use albireo_core::{
    Profile,
    naming::{
        AllowedChars, ColumnRules, CompatNames, Destination, Encoder, Namer, NamespaceRules, NamingInput,
        NamingOptions, StandardNames, append_hash, truncate_with_hash,
    },
};

const MIN_NAME_LENGTH: usize = 3;
const MAX_NAME_LENGTH: usize = 255;
const MAX_COMPAT_TENANT_LENGTH: usize = 100;

#[derive(Debug)]
pub struct DynamoDbNamer;

impl Namer for DynamoDbNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        Ok(())
    }

    fn resolve_standard(&self, _options: &NamingOptions, input: &NamingInput) -> Destination {
        let namespace = StandardNames::resolve_namespace(&input.tenant, &NamespaceRules::UNRESTRICTED);
        let table = format!("albireo_{namespace}");
        Destination::new(namespace, table)
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let mut encoder = Encoder::with_draco_lowercase_input(options);
        encoder.reversible |= options.profile == Profile::Cygnus;
        let (names, allowed_chars) = (CompatNames::new(options, input, encoder), AllowedChars::DEFAULT);
        let namespace =
            names.resolve_namespace("", allowed_chars, &NamespaceRules::UNRESTRICTED, MAX_COMPAT_TENANT_LENGTH);
        let table = match names.is_draco() {
            true => names.encode_table(allowed_chars),
            false => names.encode_qualified_table(&namespace, allowed_chars),
        };
        let table = match table.len() < MIN_NAME_LENGTH {
            true => append_hash(&table, &table, MAX_NAME_LENGTH),
            false => truncate_with_hash(table, MAX_NAME_LENGTH),
        };
        Destination::new(namespace, table)
    }

    fn get_max_name_length(&self, _options: &NamingOptions, _namespace: &str) -> usize {
        MAX_NAME_LENGTH
    }

    fn get_column_rules(&self) -> ColumnRules {
        ColumnRules::UNRESTRICTED
    }
}
