//! The rules for ids, types and attribute names.

use crate::{
    Entity, Event,
    event::Format,
    request_error::{RequestError, quote_truncated},
    telemetry,
};

const MAX_NAME_CHARS: usize = 256;
/// NGSI-LD names are URIs of any length. This limit keeps them within the maximum size of a database index entry.
const MAX_LD_NAME_BYTES: usize = 2048;

/// Rejects invalid names, and counts discouraged names, invalid times and missing values as anomalies.
pub(super) fn validate_entity(event: &Event, entity: &Entity) -> Result<(), RequestError> {
    let is_ld = matches!(event.format, Format::Ld | Format::LdKeyValues | Format::LdUndeclared);
    let mut discouraged_count = 0;
    let mut validate_name = |label: &str, name: &str, is_required: bool| {
        let reject = |rule: &str| Err(build_name_error(label, rule, name));
        if is_required && name.is_empty() {
            reject("must not be empty")
        } else if is_ld {
            validate_ld_name(label, name)
        } else if name.len() > MAX_NAME_CHARS && name.chars().count() > MAX_NAME_CHARS {
            reject(&format!("may have {MAX_NAME_CHARS} characters at most"))
        } else if name.bytes().any(|byte| matches!(byte, b'<' | b'>' | b'"' | b'\'' | b'=' | b';' | b'(' | b')')) {
            reject("must not hold any of <>\"'=;()")
        } else {
            discouraged_count +=
                usize::from(name.contains(|c: char| c.is_whitespace() || matches!(c, '?' | '/' | '%' | '&')));
            Ok(())
        }
    };
    validate_name("an entity id", &entity.id, true)?;
    validate_name("an entity type", &entity.entity_type, false)?;
    for attr in &entity.attrs {
        validate_name("an attribute name", &attr.name, true)?;
        validate_name("an attribute type", &attr.attr_type, false)?;
    }
    telemetry::count_anomalies("discouraged_name", discouraged_count);
    telemetry::count_anomalies("unreadable_time", entity.count_invalid_times());
    if !entity.deleted && matches!(&entity.attrs[..], [attr] if attr.name == "alterationType") {
        telemetry::report_only_alteration_type(&event.tenant, &entity.id);
    }
    Ok(())
}

/// `label` describes `name` in the error.
pub(super) fn validate_ld_name(label: &str, name: &str) -> Result<(), RequestError> {
    match name.len() > MAX_LD_NAME_BYTES {
        true => Err(build_name_error(label, &format!("may have {MAX_LD_NAME_BYTES} bytes at most"), name)),
        false => Ok(()),
    }
}

fn build_name_error(label: &str, rule: &str, name: &str) -> RequestError {
    RequestError::bad_request(format!("{label} {rule}, but is {}", quote_truncated(name)))
}
