//! The rules for the service, tenant and path headers.

use std::borrow::Cow;

use http::HeaderMap;
use itertools::Itertools;

use crate::{
    event::normalise_path,
    request_error::{RequestError, quote_truncated},
    tenant::{Tenant, validate_service_identifier},
};

/// The headers that parsing a notification depends on. No other header is stored, because it could contain a secret.
pub const STORED_HEADERS: [&str; 8] = [
    "content-type",
    "fiware-correlator",
    "fiware-service",
    "fiware-servicepath",
    "ngsild-attribute-format",
    "ngsild-tenant",
    "ngsiv2-attrsformat",
    "fiware-timeindex-attribute",
];

/// In bytes. A longer `Fiware-Correlator` is truncated.
const MAX_CORRELATOR_LENGTH: usize = 256;
/// Scorpio's internal name for the default tenant, which it sends as `NGSILD-Tenant` after a restart.
const SCORPIO_DEFAULT_TENANT: &str = ")$%^&";

/// The validation rules and defaults for the tenant and service path headers.
#[derive(Clone, Debug)]
pub struct HeaderRules {
    /// The tenant of a notification that has no tenant header.
    pub default_service: String,
    pub max_path_levels: usize,
    /// Whether services and paths may contain `-` and `.`, as Cygnus and Draco allow.
    pub allow_compat_chars: bool,
    /// A service name that is treated as an absent header, such as Draco's `nd`.
    pub absent_service_alias: Option<&'static str>,
}

/// The tenant that a request's headers name.
pub(super) struct TenantHeaders<'a> {
    pub tenant: Tenant<'a>,
    /// `Fiware-Service` as sent; `None` if it is absent or `NGSILD-Tenant` overrides it.
    pub service: Option<&'a str>,
}

impl HeaderRules {
    /// Returns the [key](Tenant::to_key) of the tenant that `headers` name.
    pub fn parse_tenant_key<'a>(&'a self, headers: &'a HeaderMap) -> Result<Cow<'a, str>, RequestError> {
        Ok(self.parse_tenant_headers(headers)?.tenant.to_key())
    }

    pub(super) fn parse_tenant_headers<'a>(
        &'a self,
        headers: &'a HeaderMap,
    ) -> Result<TenantHeaders<'a>, RequestError> {
        let parsed = match get_header(headers, "ngsild-tenant")?.filter(|name| *name != SCORPIO_DEFAULT_TENANT) {
            Some(name) => TenantHeaders { tenant: Tenant::from_ld_tenant(name), service: None },
            None => {
                let is_present =
                    |name: &&str| self.absent_service_alias.is_none_or(|alias| !alias.eq_ignore_ascii_case(name));
                let service = get_header(headers, "fiware-service")?.filter(is_present);
                TenantHeaders { tenant: Tenant::from_service(service.unwrap_or(&self.default_service)), service }
            }
        };
        parsed.tenant.validate(self.allow_compat_chars).map_err(RequestError::bad_request)?;
        Ok(parsed)
    }

    /// Returns the service path, as sent, of each of `entity_count` entities.
    pub(super) fn parse_paths<'a>(
        &self,
        headers: &'a HeaderMap,
        entity_count: usize,
    ) -> Result<Vec<Option<&'a str>>, RequestError> {
        let Some(header) = get_header(headers, "fiware-servicepath")? else { return Ok(vec![None; entity_count]) };
        let paths =
            header.split(',').map(|path| self.validate_path(path.trim()).map(Some)).collect::<Result<Vec<_>, _>>()?;
        match paths.len() {
            1 => Ok(vec![paths[0]; entity_count]),
            count if count == entity_count => Ok(paths),
            count => Err(RequestError::bad_request(format!(
                "Fiware-ServicePath must contain one path, or one for each of the {entity_count} entities, but {} contains {count}",
                quote_truncated(header)
            ))),
        }
    }

    fn validate_path<'a>(&self, path: &'a str) -> Result<&'a str, RequestError> {
        if path == "/" {
            return Ok(path);
        }
        let normalised = normalise_path(path);
        let mut levels = normalised[1..].split('/');
        if levels.clone().count() > self.max_path_levels {
            let max_levels = self.max_path_levels;
            return Err(RequestError::bad_request(format!(
                "Fiware-ServicePath may have {max_levels} levels at most: {}",
                quote_truncated(path)
            )));
        }
        let result = levels.try_for_each(|level| {
            validate_service_identifier("each level of Fiware-ServicePath", level, self.allow_compat_chars)
        });
        result
            .map(|()| path)
            .map_err(|error| RequestError::bad_request(format!("{error} in {}", quote_truncated(path))))
    }
}

pub(super) fn get_correlator(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    let bytes = headers.get("fiware-correlator")?.as_bytes();
    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_CORRELATOR_LENGTH)]))
}

/// Returns the name of the attribute that the sender declares to hold the observation time.
pub(super) fn get_time_attribute(headers: &HeaderMap) -> Option<&str> {
    get_hint_header(headers, "fiware-timeindex-attribute")
}

/// Returns approximately how many bytes of `headers` each event of the request repeats.
pub(super) fn estimate_event_header_bytes(headers: &HeaderMap) -> usize {
    let get_length = |name| headers.get(name).map_or(0, |value| value.len());
    let paths = headers.get("fiware-servicepath").map_or(&[][..], |value| value.as_bytes());
    let path_length = paths.split(|byte| *byte == b',').map(<[u8]>::len).max().unwrap_or_default();
    let correlator_length = get_length("fiware-correlator").min(MAX_CORRELATOR_LENGTH);
    path_length + correlator_length + 2 * get_length("fiware-service") + get_length("ngsild-tenant")
}

/// Like [`get_header`], for a header that never causes a rejection: an invalid one counts as absent.
pub(super) fn get_hint_header<'a>(headers: &'a HeaderMap, name: &'static str) -> Option<&'a str> {
    get_header(headers, name).ok().flatten()
}

/// Returns the trimmed value of the header `name`, or `None` if it is absent or empty.
fn get_header<'a>(headers: &'a HeaderMap, name: &'static str) -> Result<Option<&'a str>, RequestError> {
    let mut values = headers.get_all(name).into_iter();
    let Some(value) = values.next() else { return Ok(None) };
    let quote_value = || quote_truncated(&String::from_utf8_lossy(value.as_bytes()));
    if values.any(|other| other != value) {
        return Err(RequestError::bad_request(format!(
            "the header {name} must be sent once, but {} is followed by a different value",
            quote_value()
        )));
    }
    let text = value
        .to_str()
        .map_err(|_| RequestError::bad_request(format!("the header {name} must be ASCII, but is {}", quote_value())))?;
    // API Gateway and dead letters join the values of a repeated header with commas.
    let text = text.split(',').map(str::trim).all_equal_value().unwrap_or(text.trim());
    Ok(Some(text).filter(|text| !text.is_empty()))
}
