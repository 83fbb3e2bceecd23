//! The two encodings of Cygnus and Draco, and the step at which each program converts to lower case.

use std::fmt::Write;

use super::{identifier::replace_invalid_chars, options::NamingOptions};
use crate::options::Profile;

/// The characters that each encoding leaves unchanged.
#[derive(Clone, Copy)]
pub struct AllowedChars {
    /// For the encoding that replaces other characters with `_`.
    pub lossy: fn(char) -> bool,
    /// For the encoding that replaces other characters with `x` and four hex digits.
    pub reversible: fn(char) -> bool,
}

impl AllowedChars {
    /// `A-Za-z0-9_.-` in both encodings.
    pub const DEFAULT: Self = Self { lossy: is_default_char, reversible: is_default_char };
    /// `A-Za-z0-9_` in the reversible encoding.
    pub const WORD: Self = Self { reversible: |c| c.is_ascii_alphanumeric() || c == '_', ..Self::DEFAULT };
    /// `a-z0-9_` in the reversible encoding.
    pub const LOWERCASE_WORD: Self = Self { reversible: |c| matches!(c, 'a'..='z' | '0'..='9' | '_'), ..Self::DEFAULT };
}

fn is_default_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

/// Encodes one part of a name.
#[derive(Clone, Copy)]
pub struct Encoder {
    /// Whether to use the `x002f` encoding instead of `_`.
    pub reversible: bool,
    pub lowercase_input: bool,
    pub lowercase_output: bool,
}

impl Encoder {
    /// Applies `enable_lowercase` after encoding.
    pub fn new(options: &NamingOptions) -> Self {
        Self { reversible: options.enable_encoding, lowercase_input: false, lowercase_output: options.enable_lowercase }
    }

    /// Like [`Encoder::new`], for a store where Draco also applies `enable_lowercase` before encoding.
    pub fn with_draco_lowercase_input(options: &NamingOptions) -> Self {
        Self { lowercase_input: options.enable_lowercase && options.profile == Profile::Draco, ..Self::new(options) }
    }

    pub fn encode(self, text: &str, allowed_chars: AllowedChars) -> String {
        let lowercase_text = self.lowercase_input.then(|| text.to_lowercase());
        let text = lowercase_text.as_deref().unwrap_or(text);
        let encoded = match self.reversible {
            true => escape_chars(text, allowed_chars.reversible),
            false => replace_invalid_chars(text, allowed_chars.lossy),
        };
        if self.lowercase_output { encoded.to_lowercase() } else { encoded }
    }

    /// Returns this encoder with the reversible encoding, whatever `enable_encoding` is.
    #[must_use]
    pub fn to_reversible(self) -> Self {
        Self { reversible: true, ..self }
    }

    pub fn separator(self) -> &'static str {
        if self.reversible { "xffff" } else { "_" }
    }
}

/// Whether the reversible encoding of `tenant` could equal another tenant's, ignoring letter case.
pub(super) fn has_ambiguous_escape(tenant: &str) -> bool {
    let lowercase_tenant = tenant.to_ascii_lowercase();
    // `xXbeef` is unchanged, and `xbeef` becomes `xxbeef`.
    let is_doubled = |(index, _)| lowercase_tenant[..index].ends_with('x') && precedes_hex_digits(tenant, index);
    ["x002", "x003", "x004", "x005"].iter().any(|escape| lowercase_tenant.contains(escape))
        || tenant.match_indices('X').any(is_doubled)
}

fn precedes_hex_digits(text: &str, index: usize) -> bool {
    text.as_bytes().get(index + 1..index + 5).is_some_and(|next| next.iter().all(u8::is_ascii_hexdigit))
}

fn escape_chars(text: &str, is_allowed: fn(char) -> bool) -> String {
    let mut encoded = String::with_capacity(text.len() * 2);
    for (index, c) in text.char_indices() {
        match c {
            'x' if precedes_hex_digits(text, index) => encoded.push_str("xx"),
            '=' => encoded.push_str("xffff"),
            c if is_allowed(c) => encoded.push(c),
            c => c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(encoded, "x{unit:04x}")),
        }
    }
    encoded
}
