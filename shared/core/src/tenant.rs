//! The owner of an event: an NGSIv2 service or an NGSI-LD tenant.

use std::{borrow::Cow, fmt};

use crate::request_error::quote_truncated;

/// The maximum length of a service, and of one level of a service path.
const MAX_SERVICE_LENGTH: usize = 50;
/// The maximum length of an NGSI-LD tenant, which is often a URN. It is also the limit of a queue's message group id.
const MAX_LD_TENANT_LENGTH: usize = 128;
/// The characters that an NGSI-LD tenant may contain besides `A-Za-z0-9_`.
const LD_PUNCTUATION: &str = "-.:";

/// The header that names a tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TenantKind {
    /// `Fiware-Service`, which is case-insensitive.
    Service,
    /// `NGSILD-Tenant`, which is case-sensitive.
    Ld,
}

/// A service or an NGSI-LD tenant.
///
/// ```
/// use albireo_core::Tenant;
///
/// assert_eq!(Tenant::from_service("Acme").to_key(), "acme");
/// assert_eq!(Tenant::from_ld_tenant("Acme").to_key(), "Acme");
/// assert!(Tenant::infer("urn:ngsi-ld:tenant:acme").is_ld());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant<'a> {
    /// In the letter case in which it was sent, which the compatibility profiles use in names.
    pub name: Cow<'a, str>,
    pub kind: TenantKind,
}

impl<'a> Tenant<'a> {
    pub fn from_service(name: impl Into<Cow<'a, str>>) -> Self {
        Self { name: name.into(), kind: TenantKind::Service }
    }

    pub fn from_ld_tenant(name: impl Into<Cow<'a, str>>) -> Self {
        Self { name: name.into(), kind: TenantKind::Ld }
    }

    /// For a name that comes without a header, as in a setting: only an NGSI-LD tenant can contain a colon.
    pub fn infer(name: impl Into<Cow<'a, str>>) -> Self {
        let name = name.into();
        if name.contains(':') { Self::from_ld_tenant(name) } else { Self::from_service(name) }
    }

    pub fn is_ld(&self) -> bool {
        self.kind == TenantKind::Ld
    }

    /// Returns the name that identifies the tenant in tokens, queues and dead letters: a service in lower case, or an
    /// NGSI-LD tenant unchanged.
    pub fn to_key(&self) -> Cow<'a, str> {
        match self.is_ld() || self.name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
            true => self.name.clone(),
            false => self.name.to_lowercase().into(),
        }
    }

    /// Returns the same tenant with [`Tenant::to_key`] as its name.
    #[must_use]
    pub fn to_canonical(&self) -> Self {
        Self { name: self.to_key(), kind: self.kind }
    }

    /// Checks the name's length and characters. `allow_compat_chars` permits `-` and `.` in a service.
    pub fn validate(&self, allow_compat_chars: bool) -> Result<(), String> {
        match self.kind {
            TenantKind::Ld => validate_identifier("NGSILD-Tenant", &self.name, LD_PUNCTUATION, MAX_LD_TENANT_LENGTH),
            TenantKind::Service => validate_service_identifier("Fiware-Service", &self.name, allow_compat_chars),
        }
    }

    /// Checks that `name` is valid for a tenant of either kind.
    pub fn validate_name(name: &str) -> Result<(), String> {
        validate_identifier("a tenant", name, LD_PUNCTUATION, MAX_LD_TENANT_LENGTH)
    }
}

impl fmt::Display for Tenant<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// Applies the rule that a service and each level of a service path share. `label` names `value` in the error.
pub(crate) fn validate_service_identifier(label: &str, value: &str, allow_compat_chars: bool) -> Result<(), String> {
    validate_identifier(label, value, if allow_compat_chars { "-." } else { "" }, MAX_SERVICE_LENGTH)
}

fn validate_identifier(label: &str, value: &str, punctuation: &str, max_length: usize) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || punctuation.contains(c);
    if (1..=max_length).contains(&value.len()) && value.chars().all(is_allowed) {
        return Ok(());
    }
    Err(format!("{label} must be 1 to {max_length} of A-Za-z0-9_{punctuation}, but is {}", quote_truncated(value)))
}
