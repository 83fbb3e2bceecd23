//! The input and the result of naming.

use std::{borrow::Cow, fmt};

use jiff::Timestamp;

use crate::tenant::Tenant;

/// A table, collection, file or topic in a store.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    /// The tenant's database, schema, file, directory or organization.
    pub namespace: String,
    /// A third level, in stores that have one: a package inside the namespace, or a database around it.
    pub container: Option<String>,
    /// The table, collection, resource or topic; for a file, its path inside the namespace.
    pub name: String,
}

impl Destination {
    pub fn new(namespace: String, name: String) -> Self {
        Self { namespace, container: None, name }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} / {}", self.namespace, self.name)
    }
}

/// The values that a name is derived from.
#[derive(Clone, Debug)]
pub struct NamingInput<'a> {
    pub tenant: Tenant<'a>,
    /// The service path as sent.
    pub path: Cow<'a, str>,
    pub id: Cow<'a, str>,
    pub entity_type: Cow<'a, str>,
    /// Used only by the `by-attribute` data model.
    pub attr: Cow<'a, str>,
    pub received: Timestamp,
}

impl<'a> NamingInput<'a> {
    /// Returns the input for the root path of `tenant`, with no entity.
    pub fn from_tenant(tenant: Tenant<'a>) -> Self {
        let (id, entity_type, attr) = Default::default();
        Self { tenant, path: "/".into(), id, entity_type, attr, received: Timestamp::UNIX_EPOCH }
    }
}
