//! HDFS's names: a directory per tenant, and a file per entity below its service path.

use albireo_core::{
    Attr, Entity,
    event::normalise_path,
    naming::{
        AllowedChars, ColumnRules, CompatNames, Destination, Encoder, Namer, NamespaceRules, NamingInput,
        NamingOptions, StandardNames, append_hash, join_identifier, sanitise_name, truncate_with_hash,
    },
};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Deserialize;

/// The maximum length of one path component, under standard and under Cygnus's or Draco's naming.
const MAX_STANDARD_LENGTH: usize = 64;
const MAX_COMPAT_LENGTH: usize = 255;
const NAMESPACE_RULES: NamespaceRules = NamespaceRules {
    is_reserved: |name| matches!(name, "hdfs" | "hive") || name.starts_with('.'),
    is_valid_char: |c| c != ':',
    ..NamespaceRules::UNRESTRICTED
};
const FILE_CHARS: AllowedChars = AllowedChars { reversible: |c| c != '/', ..AllowedChars::DEFAULT };
const PATH_CHARS: AllowedChars =
    AllowedChars { lossy: |c| (AllowedChars::DEFAULT.lossy)(c) || c == '/', reversible: |_| true };

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct HdfsNamer {
    /// Starts a new file in each period.
    periodicity_of_file_separation: RotationPeriod,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RotationPeriod {
    #[default]
    None,
    Hourly,
    Daily,
    Monthly,
    Yearly,
}

impl RotationPeriod {
    fn format_file_suffix(self, time: Timestamp) -> String {
        let pattern = match self {
            Self::None => ".txt",
            Self::Hourly => "_%H%d%m%Y.txt",
            Self::Daily => "_%d%m%Y.txt",
            Self::Monthly => "_%m%Y.txt",
            Self::Yearly => "_%Y.txt",
        };
        time.strftime(pattern).to_string()
    }
}

impl Namer for HdfsNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        Ok(())
    }

    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = StandardNames::new(options, input);
        let entity = names.apply_case(join_identifier([&*input.id, &input.entity_type]));
        let suffix = self.periodicity_of_file_separation.format_file_suffix(input.received);
        let file = truncate_with_hash(entity.clone(), MAX_STANDARD_LENGTH - suffix.len()) + &suffix;
        let path = normalise_path(&input.path);
        let levels =
            path.split('/').filter(|level| !level.is_empty()).map(|level| names.apply_case(join_identifier([level])));
        let directories = levels.chain([entity]).map(|directory| truncate_with_hash(directory, MAX_STANDARD_LENGTH));
        Destination::new(
            StandardNames::resolve_namespace(&input.tenant, &NAMESPACE_RULES),
            directories.chain([file]).join("/"),
        )
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = CompatNames::new(options, input, Encoder::new(options));
        let entity =
            if names.is_draco() { names.encode(&input.id, FILE_CHARS) } else { names.encode_entity(FILE_CHARS) };
        let suffix = self.periodicity_of_file_separation.format_file_suffix(input.received);
        let file = sanitise_component(&entity, MAX_COMPAT_LENGTH - suffix.len()) + &suffix;
        let path = names.encode(&names.path, PATH_CHARS);
        let directories = path.split('/').filter(|level| !level.is_empty()).chain([&*entity]);
        let name =
            directories.map(|directory| sanitise_component(directory, MAX_COMPAT_LENGTH)).chain([file]).join("/");
        Destination::new(names.resolve_namespace("", FILE_CHARS, &NAMESPACE_RULES, MAX_COMPAT_LENGTH), name)
    }

    fn get_max_name_length(&self, _options: &NamingOptions, _namespace: &str) -> usize {
        MAX_STANDARD_LENGTH
    }

    fn get_column_rules(&self) -> ColumnRules {
        ColumnRules::UNRESTRICTED
    }
}

/// Returns the path, inside the namespace, of the file in which Cygnus stores the metadata of `attr` for the CSV file
/// `history`.
pub fn resolve_metadata_file(options: &NamingOptions, history: &Destination, entity: &Entity, attr: &Attr) -> String {
    let encoder = Encoder { lowercase_output: false, ..Encoder::new(options) };
    let encode = |text: &str| encoder.to_reversible().encode(text, FILE_CHARS);
    let entity_parts = [&entity.id, &entity.entity_type].map(|part| encode(part));
    let entity_name = entity_parts.iter().filter(|part| !part.is_empty()).join(encoder.separator());
    let name = [entity_name, encode(&attr.name), encode(&attr.attr_type)].join(encoder.to_reversible().separator());
    let name = sanitise_component(&name, MAX_COMPAT_LENGTH - ".txt".len());
    history.name.split('/').dropping_back(2).chain([&*name, &format!("{name}.txt")]).join("/")
}

fn sanitise_component(name: &str, max_length: usize) -> String {
    match name {
        "." | ".." | ".snapshot" => append_hash(name, name, max_length),
        _ => sanitise_name(name.to_owned(), max_length, |c| c != ':' && !c.is_control()),
    }
}
