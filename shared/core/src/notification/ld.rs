//! Parses NGSI-LD entities: normalized, concise, simplified and GeoJSON. Names stay as sent; `@context` is ignored.

use std::borrow::Cow;

use itertools::Itertools;

use super::{
    build_type_error, describe_entity, limits::NameBudget, parse_entity_id, parse_object, validation::validate_ld_name,
};
use crate::{
    Attr, Entity, RawJson,
    entity::{MetadataItem, infer_type},
    event::Format,
    json::Members,
    request_error::RequestError,
};

/// Each attribute type, and the key of the member that holds its value.
const VALUE_KEYS: [(&str, &str); 9] = [
    ("Property", "value"),
    ("GeoProperty", "value"),
    ("Relationship", "object"),
    ("LanguageProperty", "languageMap"),
    ("VocabProperty", "vocab"),
    ("VocabularyProperty", "vocab"),
    ("JsonProperty", "json"),
    ("ListProperty", "valueList"),
    ("ListRelationship", "objectList"),
];
const TIME_KEYS: [&str; 5] = ["observedAt", "createdAt", "modifiedAt", "deletedAt", "expiresAt"];
/// The members that NGSI-LD defines for an attribute, besides its value, [`TIME_KEYS`], `datasetId` and `previous…`.
const ATTRIBUTE_KEYS: [&str; 6] = ["unitCode", "valueType", "objectType", "entity", "lang", "instanceId"];
/// The maximum depth to which sub-attributes are flattened to `a.b.c`. A deeper one is stored as a single value.
const MAX_FLATTEN_DEPTH: usize = 3;
/// A sub-attribute is also stored as a single value if its name's length times its member count exceeds this.
const MAX_REPEATED_NAME_BYTES: usize = 16 << 10;

/// One instance of an attribute or sub-attribute.
struct Instance<'a> {
    type_name: Cow<'a, str>,
    value: RawJson<'a>,
    other_members: Members<'a>,
    /// Whether it has an NGSI-LD `type`, as in the normalized representation.
    is_normalized: bool,
}

/// Tests that distinguish a concise attribute from a simplified value that has a member such as `value`.
impl Instance<'_> {
    /// Whether the object is normalized, or has no member besides its value.
    fn is_safe_to_unwrap(&self) -> bool {
        self.is_normalized || self.other_members.0.is_empty()
    }

    fn has_dataset_id(&self) -> bool {
        self.other_members.get("datasetId").is_some()
    }

    fn is_certainly_attribute(&self) -> bool {
        self.is_safe_to_unwrap()
            || self.has_dataset_id()
            || self.other_members.get("observedAt").is_some()
            || self.value.is_ld_null()
    }

    fn is_probably_attribute(&self) -> bool {
        self.other_members.0.iter().any(|(key, value)| {
            ATTRIBUTE_KEYS.contains(&&**key)
                || TIME_KEYS.contains(&&**key)
                || VALUE_KEYS.iter().any(|(_, value_key)| {
                    key.strip_prefix("previous").is_some_and(|suffix| suffix.eq_ignore_ascii_case(value_key))
                })
                || parse_normalized(*value).is_some()
        })
    }
}

/// `budget` limits the copies of names that parsing allocates.
pub(super) fn parse_entity(
    entity: RawJson<'_>,
    format: Format,
    stores_metadata: bool,
    mut budget: NameBudget,
) -> Result<Entity<'_>, RequestError> {
    let ([id], mut members) = parse_object(entity, ["id"], describe_entity)?;
    let id = parse_entity_id(id)?;
    let mut geometry = None;
    if members.get("type").and_then(RawJson::string).is_some_and(|type_name| type_name == "Feature")
        && let Some(properties) = members.get("properties").and_then(RawJson::members)
    {
        geometry = members.get("geometry").filter(|geometry| !geometry.is_null());
        members = properties;
    }
    let entity_type = parse_entity_type(members.take("type").unwrap_or(RawJson::NULL))?;
    members.take("@context");
    let deleted = members.get("deletedAt").is_some();
    let mut attrs = Vec::with_capacity(members.0.len());
    for (name, attr) in members.0 {
        validate_ld_name("an attribute name", &name)?;
        let instances = parse_instances(&name, attr, format, stores_metadata);
        budget.consume(name.len(), instances.len())?;
        attrs.reserve(instances.len());
        for Instance { type_name, value, other_members, .. } in instances {
            let mut metadata = Vec::new();
            flatten_metadata(other_members, "", 1, &mut metadata, &mut budget)?;
            attrs.push(Attr::new(name.clone(), type_name, value, metadata));
        }
    }
    // A feature's geometry duplicates one of its attributes, unless the subscription excluded that attribute.
    if let Some(geometry) = geometry {
        let compact_geometry = geometry.to_compact();
        if attrs.iter().all(|attr| attr.value.to_compact() != compact_geometry) {
            attrs.push(Attr::new("geometry".into(), "GeoProperty".into(), geometry, Vec::new()));
        }
    }
    let entity = Entity::new(id, entity_type, attrs);
    Ok(Entity { deleted: deleted || entity.deleted, ..entity })
}

fn parse_entity_type(value: RawJson<'_>) -> Result<Cow<'_, str>, RequestError> {
    let join_types = || {
        Some(
            value
                .items()?
                .map(|type_name| type_name.string().ok_or(()))
                .process_results(|mut type_names| type_names.join(","))
                .ok()?
                .into(),
        )
    };
    value
        .string()
        .or_else(join_types)
        .ok_or_else(|| build_type_error("an entity's \"type\"", "a string or an array of strings", value))
}

fn parse_instances<'a>(name: &str, attr: RawJson<'a>, format: Format, stores_metadata: bool) -> Vec<Instance<'a>> {
    let instances = match format {
        Format::LdKeyValues => None,
        Format::LdUndeclared => parse_undeclared(attr, stores_metadata),
        _ => parse_normalized_instances(attr),
    };
    instances.or_else(|| parse_datasets(name, attr)).unwrap_or_else(|| vec![parse_simplified(name, attr)])
}

fn parse_normalized_instances(attr: RawJson<'_>) -> Option<Vec<Instance<'_>>> {
    match attr.items() {
        Some(items) => {
            items.map(parse_normalized).collect::<Option<Vec<_>>>().filter(|instances| !instances.is_empty())
        }
        None => parse_normalized(attr).map(|instance| vec![instance]),
    }
}

/// Like [`parse_normalized_instances`], but never drops part of what may be a simplified value.
fn parse_undeclared(attr: RawJson<'_>, stores_metadata: bool) -> Option<Vec<Instance<'_>>> {
    let mut instances = parse_normalized_instances(attr)?;
    let is_attribute = match &mut instances[..] {
        // At most one instance of a multi-attribute has no `datasetId`.
        items if attr.as_raw_str().starts_with('[') => {
            items.iter().all(Instance::is_safe_to_unwrap) || items.iter().any(Instance::has_dataset_id)
        }
        [instance] if instance.is_certainly_attribute() => true,
        [instance] if instance.is_probably_attribute() => {
            if !stores_metadata {
                (instance.type_name, instance.value) = ("Property".into(), attr);
            }
            true
        }
        _ => false,
    };
    is_attribute.then_some(instances)
}

/// Parses the normalized and concise representations: an object with the value and an optional `type`.
fn parse_normalized(attr: RawJson<'_>) -> Option<Instance<'_>> {
    let mut other_members = attr.members()?;
    let declared_type = other_members.take("type").map(RawJson::to_unquoted);
    let matches_type = |type_name: &str| declared_type.as_ref().is_none_or(|declared_type| declared_type == type_name);
    let (type_name, value) = VALUE_KEYS
        .into_iter()
        .filter(|(type_name, _)| matches_type(type_name))
        .find_map(|(type_name, key)| Some((type_name, other_members.take(key)?)))?;
    let type_name = if declared_type.is_none() && type_name == "Property" && is_geometry(value) {
        "GeoProperty"
    } else {
        type_name
    };
    Some(Instance { type_name: type_name.into(), value, other_members, is_normalized: declared_type.is_some() })
}

/// Parses a plain value, or the wrapper object that the simplified representation keeps for three attribute types.
fn parse_simplified<'a>(name: &str, value: RawJson<'a>) -> Instance<'a> {
    let is_wrapper = |instance: &Instance| {
        instance.other_members.0.is_empty()
            && matches!(&*instance.type_name, "LanguageProperty" | "VocabProperty" | "JsonProperty")
    };
    parse_normalized(value).filter(is_wrapper).unwrap_or_else(|| {
        let type_name = match name {
            _ if TIME_KEYS.contains(&name) => "DateTime",
            _ if is_geometry(value) => "GeoProperty",
            _ => "Property",
        };
        Instance { type_name: type_name.into(), value, other_members: Members::default(), is_normalized: false }
    })
}

/// Parses a simplified multi-attribute: `{"dataset": {"<datasetId>": value, "@none": value}}`.
fn parse_datasets<'a>(name: &str, attr: RawJson<'a>) -> Option<Vec<Instance<'a>>> {
    let (_, datasets) = attr.entries()?.exactly_one().ok().filter(|(key, _)| key == "dataset")?;
    let instances = datasets.iter_elements('{')?.tuples().map(|(id, value)| {
        let other_members = match id.as_raw_str() {
            r#""@none""# => Vec::new(),
            uri if uri.contains(':') => vec![("datasetId".into(), id)],
            _ => return None,
        };
        Some(Instance { other_members: Members(other_members), ..parse_simplified(name, value) })
    });
    instances.collect::<Option<Vec<_>>>().filter(|instances| !instances.is_empty())
}

fn is_geometry(value: RawJson) -> bool {
    let (mut has_type, mut has_shape) = (false, false);
    for (key, _) in value.entries().into_iter().flatten() {
        has_type |= key == "type";
        has_shape |= key == "coordinates" || key == "geometries";
    }
    has_type && has_shape
}

fn flatten_metadata<'a>(
    members: Members<'a>,
    prefix: &str,
    depth: usize,
    metadata: &mut Vec<MetadataItem<'a>>,
    budget: &mut NameBudget,
) -> Result<(), RequestError> {
    budget.consume(prefix.len(), members.0.len())?;
    for (key, value) in members.0 {
        // The members that `showChanges` and `join` add are values, even if they have the shape of a sub-attribute.
        let is_opaque = depth > MAX_FLATTEN_DEPTH || key.starts_with("previous") || key == "entity";
        let type_name = if TIME_KEYS.contains(&&*key) { "DateTime".into() } else { infer_type(value) };
        let name = if prefix.is_empty() { key } else { [prefix, ".", &key].concat().into() };
        match parse_normalized(value)
            .filter(|sub_attr| !is_opaque && name.len() * sub_attr.other_members.0.len() <= MAX_REPEATED_NAME_BYTES)
        {
            Some(Instance { type_name, value, other_members, .. }) => {
                metadata.push(MetadataItem { name: name.clone(), value_type: type_name, value });
                flatten_metadata(other_members, &name, depth + 1, metadata, budget)?;
            }
            None => metadata.push(MetadataItem { name, value_type: type_name, value }),
        }
    }
    Ok(())
}
