//! Makes a name valid for a store, by appending a hash where it cannot be used unchanged.

use sha2::{Digest, Sha256};

/// Ends the name of a destination of aggregates. No history's name ends in it, in any store.
pub const AGGREGATE_SUFFIX: &str = ".aggr";
/// The length of `_` and the first 12 hex digits of a SHA-256.
const HASH_SUFFIX_LENGTH: usize = 13;

/// A store's restrictions on the name of a tenant's namespace.
#[derive(Clone, Copy, Debug)]
pub struct NamespaceRules {
    /// Whether the store, or software that usually shares it, reserves this lower-case name.
    pub is_reserved: fn(&str) -> bool,
    /// A prefix that the store rejects whatever follows it.
    pub forbidden_prefix: Option<&'static str>,
    /// Whether the store accepts a character that Cygnus's or Draco's encoding has kept.
    pub is_valid_char: fn(char) -> bool,
    /// Whether the sink records the owner of each namespace, and so separates services whose encodings collide.
    pub tracks_owner: bool,
}

impl NamespaceRules {
    /// For a store that reserves no name.
    pub const UNRESTRICTED: Self =
        Self { is_reserved: |_| false, forbidden_prefix: None, is_valid_char: |c| c != '\0', tracks_owner: false };

    /// Whether the store or Albireo reserves `name`, in any letter case.
    pub fn reserves(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        name == "albireo" || self.has_forbidden_prefix(&name) || (self.is_reserved)(&name)
    }

    /// Like [`append_hash`] with the hash of `tenant_key`, but also avoids the forbidden prefix.
    pub(super) fn append_tenant_hash(&self, name: &str, tenant_key: &str, max_length: usize) -> String {
        let escape = if self.has_forbidden_prefix(&format!("{name}_")) { "_" } else { "" };
        append_hash(&format!("{escape}{name}"), tenant_key, max_length)
    }

    fn has_forbidden_prefix(&self, name: &str) -> bool {
        self.forbidden_prefix.is_some_and(|prefix| name.starts_with(prefix))
    }
}

/// Returns the SHA-256 of `parts`. Each is prefixed with its length, so different lists have different hashes.
pub fn hash_parts(parts: &[&str]) -> [u8; 32] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

/// Returns `name`, truncated so that the result has at most `max_length` bytes, and a short hash of `source`.
///
/// ```
/// use albireo_core::naming::{append_hash, has_hash_suffix};
///
/// let name = append_hash("admin", "admin", 63);
/// assert_eq!(name, "admin_8c6976e5b541");
/// assert!(has_hash_suffix(&name));
/// ```
pub fn append_hash(name: &str, source: &str, max_length: usize) -> String {
    let prefix = &name[..name.floor_char_boundary(max_length.saturating_sub(HASH_SUFFIX_LENGTH))];
    format!("{prefix}_{}", hex::encode(&Sha256::digest(source)[..6]))
}

/// Returns `name` unchanged if it has at most `max_length` bytes, and otherwise truncated with its hash.
pub fn truncate_with_hash(name: String, max_length: usize) -> String {
    if name.len() <= max_length { name } else { append_hash(&name, &name, max_length) }
}

/// Like [`truncate_with_hash`], but also replaces invalid characters and then appends the hash.
pub fn sanitise_name(name: String, max_length: usize, is_valid_char: fn(char) -> bool) -> String {
    match name.chars().all(is_valid_char) {
        true => truncate_with_hash(name, max_length),
        false => append_hash(&replace_invalid_chars(&name, is_valid_char), &name, max_length),
    }
}

/// Whether `name` could be a result of [`append_hash`].
pub fn has_hash_suffix(name: &str) -> bool {
    let is_hash = |end: &str| end.len() == HASH_SUFFIX_LENGTH - 1 && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.rsplit_once('_').is_some_and(|(_, end)| is_hash(end))
}

/// Replaces each character for which `is_valid_char` is false with `_`.
pub fn replace_invalid_chars(text: &str, is_valid_char: impl Fn(char) -> bool) -> String {
    text.chars().map(|c| if is_valid_char(c) { c } else { '_' }).collect()
}

/// Joins the non-empty `parts` with `_`, and replaces each character other than an ASCII letter or digit with `_`.
pub fn join_identifier<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut name = String::with_capacity(64);
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        if !name.is_empty() {
            name.push('_');
        }
        name.extend(part.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }));
    }
    name
}
