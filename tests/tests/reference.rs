//! Generates `docs/reference.md` from the clap definitions and the option structs, and checks that it is current.

use std::{
    fs,
    path::{Path, PathBuf},
};

use albireo_tests::servers::get_repository_root;
use clap::{Arg, Command, CommandFactory};
use itertools::Itertools;
use syn::{Attribute, Expr, ExprLit, Field, Item, ItemStruct, Lit, Meta, MetaNameValue, Token, punctuated::Punctuated};

const UPDATE_COMMAND: &str = "UPDATE_REFERENCE=1 cargo test --workspace --test reference";

/// The titles of the crates whose options apply to more than the sink of the crate's name.
const SHARED_CRATE_TITLES: [(&str, &str); 3] =
    [("core", "every sink"), ("mongo", "the mongodb and sth sinks"), ("sql", "the mysql, postgresql and sqlite sinks")];

#[test]
fn reference_is_current() {
    let path = get_repository_root().join("docs/reference.md");
    let expected = format!(
        "# Reference\n\n\
         Generated from the definitions in the source by `{UPDATE_COMMAND}`; do not edit it.\n\
         [Commands](commands.md), [settings](settings.md) and each [sink's page](sinks) have examples and defaults.\n\
         {}{}",
        render_commands(),
        render_options()
    );
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    let actual = fs::read_to_string(&path).unwrap();
    let first_difference = expected.lines().zip(actual.lines()).find(|(expected, actual)| expected != actual);
    assert!(
        actual == expected,
        "docs/reference.md is out of date; regenerate it with `{UPDATE_COMMAND}`\n\
         first differing line (expected, actual): {first_difference:#?}"
    );
}

fn render_commands() -> String {
    let mut root = albireo::Cli::command();
    // Building fills in value names and counts. It also adds `help`, and copies global flags to each subcommand.
    root.build();
    let mut text = format!("\n## Commands\n\nEvery command accepts these flags.\n{}", render_arguments(&root, true));
    for command in root.get_subcommands().filter(|command| command.get_name() != "help") {
        let about = command.get_about().unwrap();
        text += &format!("\n### albireo {}\n\n{about}.\n{}", command.get_name(), render_arguments(command, false));
    }
    text
}

fn render_arguments(command: &Command, is_global: bool) -> String {
    let arguments = command.get_arguments().filter(|argument| {
        argument.is_global_set() == is_global && !matches!(argument.get_id().as_str(), "help" | "version")
    });
    render_table("Argument", arguments.map(|argument| (format_usage(argument), describe_argument(argument))).collect())
}

fn format_usage(argument: &Arg) -> String {
    let aliases = argument.get_visible_aliases().unwrap_or_default();
    [format!("`{argument}`")].into_iter().chain(aliases.iter().map(|alias| format!("`--{alias}`"))).join(", ")
}

fn describe_argument(argument: &Arg) -> String {
    let mut sentences = Vec::from_iter(argument.get_help().map(|help| format!("{help}.")));
    if argument.get_action().takes_values() {
        let values = argument.get_possible_values();
        if !values.is_empty() {
            sentences
                .push(format!("Values: {}.", values.iter().map(|value| format!("`{}`", value.get_name())).join(", ")));
        }
        sentences.extend(argument.get_default_values().iter().map(|value| format!("Default: `{}`.", value.display())));
    }
    sentences.extend(argument.get_env().map(|variable| format!("Variable: `{}`.", variable.display())));
    sentences.join(" ")
}

fn render_options() -> String {
    let mut text = String::new();
    for crate_directory in
        ["shared", "functions"].iter().flat_map(|name| list_directory(&get_repository_root().join(name)))
    {
        let crate_name = crate_directory.file_name().unwrap().to_str().unwrap();
        let (settings, options): (Vec<_>, Vec<_>) =
            find_option_structs(&crate_directory.join("src")).into_iter().partition(|item| item.ident == "Settings");
        if !settings.is_empty() {
            text += &format!("\n## Settings\n{}", render_fields(&settings));
        }
        if !options.is_empty() {
            let shared_title = SHARED_CRATE_TITLES.iter().find(|(name, _)| *name == crate_name);
            let title = match (shared_title, crate_name.strip_prefix("sink-")) {
                (Some((_, title)), _) => title.to_string(),
                (None, Some(kind)) => format!("the {kind} sink"),
                (None, None) => panic!("the crate {crate_name} has options but no entry in SHARED_CRATE_TITLES"),
            };
            text += &format!("\n## Options of {title}\n{}", render_fields(&options));
        }
    }
    text
}

/// Returns the sorted entries of `directory`, or none if it is not a directory.
fn list_directory(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()).sorted().collect()
}

/// Returns the top-level option structs in the Rust file `path`, or in the files under the directory `path`.
fn find_option_structs(path: &Path) -> Vec<ItemStruct> {
    if path.extension().is_none_or(|extension| extension != "rs") {
        return list_directory(path).iter().flat_map(|entry| find_option_structs(entry)).collect();
    }
    let file = syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap();
    let structs =
        file.items.into_iter().filter_map(|item| if let Item::Struct(item) = item { Some(item) } else { None });
    structs.filter(is_option_struct).collect()
}

fn is_option_struct(item: &ItemStruct) -> bool {
    let name = item.ident.to_string();
    let is_deserialize = |derive: &Meta| derive.path().segments.last().is_some_and(|last| last.ident == "Deserialize");
    (name == "Settings" || name.ends_with("Options") || name.ends_with("Namer"))
        && parse_attribute_arguments(&item.attrs, "derive").iter().any(is_deserialize)
}

/// The rows are sorted by key, so that moving a struct or a field does not change the reference.
fn render_fields(structs: &[ItemStruct]) -> String {
    for item in structs {
        assert!(get_serde_value(&item.attrs, "rename_all").is_none(), "rename_all on {} is unsupported", item.ident);
    }
    let fields = structs.iter().flat_map(|item| &item.fields);
    render_table(
        "Key",
        fields.map(|field| (format!("`{}`", get_key(field)), get_doc_comment(field))).sorted().collect(),
    )
}

fn get_key(field: &Field) -> String {
    get_serde_value(&field.attrs, "rename").unwrap_or_else(|| field.ident.as_ref().unwrap().to_string())
}

/// Returns the doc comment on one line, with each rustdoc link reduced to its text.
fn get_doc_comment(field: &Field) -> String {
    let lines = field.attrs.iter().filter_map(|attribute| get_string_value(&attribute.meta, "doc"));
    let text = lines.collect_vec().iter().flat_map(|line| line.split_whitespace()).join(" ");
    let link = fancy_regex::Regex::new(r"\[(`[^`]+`)\](\([\w:]+\))?|\[([^\]]+)\]\([\w:]+\)").unwrap();
    link.replace_all(&text, "$1$3").into_owned()
}

fn get_serde_value(attributes: &[Attribute], key: &str) -> Option<String> {
    parse_attribute_arguments(attributes, "serde").iter().find_map(|argument| get_string_value(argument, key))
}

/// Returns the arguments of every `#[name(...)]` in `attributes`.
fn parse_attribute_arguments(attributes: &[Attribute], name: &str) -> Vec<Meta> {
    let matching = attributes.iter().filter(|attribute| attribute.path().is_ident(name));
    matching
        .flat_map(|attribute| attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap())
        .collect()
}

/// Returns the string if `meta` is `key = "string"`.
fn get_string_value(meta: &Meta, key: &str) -> Option<String> {
    let Meta::NameValue(MetaNameValue { path, value: Expr::Lit(ExprLit { lit: Lit::Str(text), .. }), .. }) = meta
    else {
        return None;
    };
    path.is_ident(key).then(|| text.value())
}

/// Returns a Markdown table preceded by a blank line, or an empty string if there are no `rows`.
fn render_table(first_header: &str, rows: Vec<(String, String)>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let escape_cell = |cell: &str| cell.replace('|', r"\|");
    let mut lines = rows.iter().map(|(name, text)| format!("| {} | {} |\n", escape_cell(name), escape_cell(text)));
    format!("\n| {first_header} | Description |\n| --- | --- |\n{}", lines.join(""))
}
