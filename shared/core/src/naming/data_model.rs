//! Data models, which partition a tenant's data into destinations.

use serde::Deserialize;

/// The unit that gets a separate destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Granularity {
    Service,
    ServicePath,
    EntityType,
    /// The entity type, ignoring the path.
    FixedEntityType,
    #[default]
    Entity,
    /// The entity id, ignoring the path and type.
    EntityId,
    Attribute,
}

impl Granularity {
    /// Whether the service path is part of a destination's name.
    pub fn includes_path(self) -> bool {
        !matches!(self, Self::Service | Self::FixedEntityType | Self::EntityId)
    }
}

/// The value of `data_model`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct DataModel {
    pub granularity: Granularity,
    database_per_tenant: bool,
    schema_per_path: bool,
}

impl DataModel {
    /// Whether this is a Cygnus data model that ends in `-database` or `-database-schema`.
    pub fn database_per_tenant(self) -> bool {
        self.database_per_tenant
    }

    /// Whether this is a Cygnus data model that ends in `-database-schema`.
    pub fn schema_per_path(self) -> bool {
        self.schema_per_path
    }
}

/// Also accepts Cygnus's and Draco's spellings: a `dm-` or `db-` prefix, any letter case, and optional hyphens.
impl TryFrom<String> for DataModel {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.to_ascii_lowercase().replace(['-', '_'], "");
        let name = name.trim_start_matches("dm").trim_start_matches("db");
        let (name, schema) = name.strip_suffix("databaseschema").map_or((name, false), |name| (name, true));
        let (name, database) = name.strip_suffix("database").map_or((name, schema), |name| (name, true));
        let granularity = match name {
            "byservice" => Granularity::Service,
            "byservicepath" => Granularity::ServicePath,
            "byentitytype" => Granularity::EntityType,
            "byfixedentitytype" => Granularity::FixedEntityType,
            "byentity" => Granularity::Entity,
            "byentityid" => Granularity::EntityId,
            "byattribute" => Granularity::Attribute,
            _ => {
                return Err(format!(
                    "{text:?} is not by-entity, by-entity-type, by-service-path or a Cygnus or Draco data model"
                ));
            }
        };
        Ok(Self { granularity, database_per_tenant: database, schema_per_path: schema })
    }
}
