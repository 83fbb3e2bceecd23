//! The namer for stores with one namespace per tenant and table names of up to 64 characters.

use super::{
    columns::ColumnRules,
    compat::CompatNames,
    compat_encoding::{AllowedChars, Encoder},
    destination::{Destination, NamingInput},
    identifier::{NamespaceRules, append_hash},
    namer::Namer,
    options::NamingOptions,
    standard::StandardNames,
};

const MAX_NAME_LENGTH: usize = 64;
/// The bytes that a table's name may take in a file name of 255 bytes, besides the extension.
const MAX_FILE_STEM_LENGTH: usize = 250;

/// Names a table `<path>_<id>_<type>` in the namespace `<service>`.
///
/// ```
/// use albireo_core::{Tenant, naming::*};
///
/// let namer = TableNamer::UNRESTRICTED;
/// let input = NamingInput {
///     path: "/4wheels".into(),
///     id: "car-1".into(),
///     entity_type: "Car".into(),
///     ..NamingInput::from_tenant(Tenant::from_service("City"))
/// };
/// let destination = namer.resolve_standard(&NamingOptions::default(), &input);
/// assert_eq!(destination.to_string(), "city / 4wheels_car_1_Car");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TableNamer {
    pub namespace_rules: NamespaceRules,
    /// The prefixes of the store's internal tables.
    pub reserved_table_prefixes: &'static [&'static str],
    pub column_rules: ColumnRules,
    /// Constructs the encoder for Cygnus's and Draco's names.
    pub new_encoder: fn(&NamingOptions) -> Encoder,
}

impl TableNamer {
    /// For a store that reserves no name.
    pub const UNRESTRICTED: Self = Self {
        namespace_rules: NamespaceRules::UNRESTRICTED,
        reserved_table_prefixes: &[],
        column_rules: ColumnRules::UNRESTRICTED,
        new_encoder: Encoder::new,
    };
}

impl Namer for TableNamer {
    fn validate_options(&self, _options: &NamingOptions) -> anyhow::Result<()> {
        Ok(())
    }

    fn resolve_standard(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = StandardNames::new(options, input);
        let table = names.finish_name(names.join_parts());
        Destination::new(
            StandardNames::resolve_namespace(&input.tenant, &self.namespace_rules),
            options.sanitise_table_name(table, MAX_NAME_LENGTH, self.reserved_table_prefixes),
        )
    }

    fn resolve_compat(&self, options: &NamingOptions, input: &NamingInput) -> Destination {
        let names = CompatNames::new(options, input, (self.new_encoder)(options));
        let table = names.encode_table(AllowedChars::WORD);
        let mut table = options.sanitise_table_name(table, MAX_NAME_LENGTH, self.reserved_table_prefixes);
        // In the name of a table's file, `-` and `.` take five bytes each.
        if table.len() + 4 * table.matches(['-', '.']).count() > MAX_FILE_STEM_LENGTH {
            table = append_hash(&table.replace(['-', '.'], "_"), &table, MAX_NAME_LENGTH);
        }
        Destination::new(names.resolve_namespace("", AllowedChars::WORD, &self.namespace_rules, MAX_NAME_LENGTH), table)
    }

    fn get_max_name_length(&self, _options: &NamingOptions, _namespace: &str) -> usize {
        MAX_NAME_LENGTH
    }

    fn get_column_rules(&self) -> ColumnRules {
        self.column_rules
    }
}
