//! CKAN's names: an organization per tenant, a package per service path and a resource per entity.

use std::sync::LazyLock;

use albireo_core::naming::{
    AllowedChars, ColumnRules, CompatNames, Destination, Encoder, Granularity, Namer, NamespaceRules, NamingInput,
    NamingOptions, StandardNames, append_hash, join_identifier, replace_invalid_chars, sanitise_name,
    truncate_with_hash,
};
use fancy_regex::Regex;

/// The maximum length of a name, under standard and under Cygnus's or Draco's naming.
const MAX_STANDARD_LENGTH: usize = 64;
const MAX_COMPAT_LENGTH: usize = 100;
/// The system columns of the PostgreSQL table behind a resource.
const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];
/// These rules also apply to package names.
const NAMESPACE_RULES: NamespaceRules = NamespaceRules {
    is_reserved: |name| matches!(name, "new" | "edit" | "search") || name.len() < 2,
    is_valid_char: is_slug_char,
    ..NamespaceRules::UNRESTRICTED
};
const ALLOWED_CHARS: AllowedChars = AllowedChars { reversible: is_slug_char, ..AllowedChars::DEFAULT };

#[derive(Debug)]
pub struct CkanNamer;

impl Namer for CkanNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        Ok(())
    }

    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = StandardNames::new(options, input);
        let organization = StandardNames::resolve_namespace(&input.tenant, &NAMESPACE_RULES);
        let package = join_identifier([&organization, &names.path[1..]]).to_lowercase();
        Destination {
            namespace: organization,
            container: Some(truncate_with_hash(package, MAX_STANDARD_LENGTH)),
            name: truncate_with_hash(names.finish_name(join_identifier(names.entity_parts)), MAX_STANDARD_LENGTH),
        }
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let encoder = Encoder { lowercase_output: true, ..Encoder::with_draco_lowercase_input(options) };
        let names = CompatNames::new(options, input, encoder);
        let encode = |text| names.encode(text, ALLOWED_CHARS);
        let organization = names.resolve_namespace("", ALLOWED_CHARS, &NAMESPACE_RULES, MAX_COMPAT_LENGTH);
        let NamingInput { id, entity_type, .. } = input;
        let (package, resource) = match options.data_model.granularity {
            Granularity::EntityId if names.is_draco() => {
                (encoder.to_reversible().encode(id, ALLOWED_CHARS), id.to_lowercase())
            }
            Granularity::EntityId => (id.to_lowercase(), id.to_lowercase()),
            _ if names.is_draco() => (encode(id), format!("{}_{}", encode(id), encode(entity_type))),
            _ if names.is_ld() => (organization.clone(), encode(id)),
            _ => (
                names.join_parts([organization.clone(), names.encode_path(ALLOWED_CHARS)]),
                names.encode_entity(ALLOWED_CHARS),
            ),
        };
        let package = match NAMESPACE_RULES.reserves(&package) {
            true => append_hash(&replace_invalid_chars(&package, is_slug_char), &package, MAX_COMPAT_LENGTH),
            false => sanitise_name(package, MAX_COMPAT_LENGTH, is_slug_char),
        };
        let name = sanitise_name(resource, MAX_COMPAT_LENGTH, |c| !c.is_control());
        Destination { namespace: organization, container: Some(package), name }
    }

    fn get_max_name_length(&self, _options: &NamingOptions, _namespace: &str) -> usize {
        MAX_STANDARD_LENGTH
    }

    fn get_column_rules(&self) -> ColumnRules {
        ColumnRules {
            max_length: 63,
            apply_case: |name| name,
            is_reserved: |name| {
                name.starts_with('_') || SYSTEM_COLUMNS.contains(&name) || has_bind_parameter(&format!("{name}_md"))
            },
        }
    }
}

fn is_slug_char(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '_' | '-')
}

/// CKAN interpolates a field's name into SQL, where SQLAlchemy parses most `:word` sequences as bind parameters.
fn has_bind_parameter(name: &str) -> bool {
    static PARAMETER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?<![:\w\\]):\w+(?!:)").expect("the pattern is valid"));
    name.contains(':') && PARAMETER.is_match(name).unwrap_or(true)
}
