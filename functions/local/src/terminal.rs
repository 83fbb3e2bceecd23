//! Escapes the control characters in stored or imported text, which a terminal would execute.

use std::{
    borrow::Cow,
    io::{self, IsTerminal},
    sync::LazyLock,
};

use itertools::Itertools;

static IS_STDOUT_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// Escapes every control character, as in `\n` or `\u{1b}`. For tables and messages, wherever they are written.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    replace_controls(text, |control| control.escape_default().to_string())
}

/// Like [`escape_controls`], but keeps line feeds.
pub fn escape_lines(text: &str) -> String {
    text.split('\n').map(escape_controls).join("\n")
}

/// Applies [`escape_controls`] only if standard output is a terminal, so that a file or pipe gets the exact value.
pub fn escape_field_for_stdout(text: &str) -> Cow<'_, str> {
    if *IS_STDOUT_TERMINAL { escape_controls(text) } else { text.into() }
}

/// If standard output is a terminal, returns equivalent JSON whose only control characters are line feeds and tabs.
/// JSON allows U+007F to U+009F unescaped in a string, and a carriage return between tokens.
pub fn escape_json_for_stdout(json: &str) -> Cow<'_, str> {
    if !*IS_STDOUT_TERMINAL {
        return json.into();
    }
    replace_controls(json, |control| match control {
        '\n' | '\t' => control.into(),
        '\r' => " ".into(),
        _ => format!("\\u{:04x}", u32::from(control)),
    })
}

fn replace_controls(text: &str, build_replacement: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() { escaped += &build_replacement(character) } else { escaped.push(character) }
    }
    escaped.into()
}
