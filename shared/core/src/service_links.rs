//! Recognises the environment variables that Kubernetes and Docker generate for a service or a linked container. For
//! one named `albireo` or `albireo-*`, they have the same prefix as settings.

use std::{collections::BTreeMap, sync::LazyLock};

use fancy_regex::Regex;

/// Matches `NAME=value`. The values distinguish `ALBIREO_PORT=tcp://…` from a mistaken setting, `ALBIREO_PORT=5050`.
static SERVICE_LINK: LazyLock<Regex> = LazyLock::new(|| {
    let suffixes = [
        "SERVICE_HOST=",
        "SERVICE_PORT(_[A-Z0-9_]+)?=[0-9]+$",
        "PORT=(tcp|udp|sctp)://",
        "PORT_[0-9]+_(TCP|UDP|SCTP)(_(ADDR|PORT|PROTO|START|END|PORT_START|PORT_END))?=",
        "NAME=/",
    ];
    Regex::new(&format!("^[A-Z0-9_.]+_({})", suffixes.join("|"))).expect("the pattern is a constant")
});

/// Whether `name`, a key of `variables`, is a service-link variable.
pub(crate) fn is_service_link(name: &str, variables: &BTreeMap<String, String>) -> bool {
    let matches_pattern = |name: &str| {
        variables.get(name).is_some_and(|value| SERVICE_LINK.is_match(&format!("{name}={value}")).unwrap_or(false))
    };
    // Docker copies each variable of a linked container to `<ALIAS>_ENV_<name>`, and always sets `<ALIAS>_NAME`.
    matches_pattern(name)
        || name.match_indices("_ENV_").any(|(index, _)| matches_pattern(&format!("{}_NAME", &name[..index])))
}
