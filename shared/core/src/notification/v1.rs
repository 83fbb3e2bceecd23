//! Parses NGSIv1 context elements.

use super::{
    build_type_error, describe_entity, parse_entity_id, parse_object, parse_optional_string, v2::parse_typed_value,
};
use crate::{Attr, Entity, RawJson, entity::MetadataItem, request_error::RequestError};

pub(super) fn parse_entity(entity: RawJson<'_>) -> Result<Entity<'_>, RequestError> {
    let ([id, type_name, attrs], _) = parse_object(entity, ["id", "type", "attributes"], describe_entity)?;
    let (id, type_name) = (parse_entity_id(id)?, parse_optional_string(type_name, "type")?.unwrap_or_default());
    let attrs = parse_items(attrs, "attributes")?.into_iter().map(|(attr, metadata)| {
        let metadata = parse_items(metadata, "metadatas")?.into_iter().map(|(item, _)| item).collect();
        Ok(Attr::new(attr.name, attr.value_type, attr.value, metadata))
    });
    Ok(Entity::new(id, type_name, attrs.collect::<Result<_, RequestError>>()?))
}

/// Parses an array of `{name, type, value}`, and returns each item with its unparsed `metadatas`.
fn parse_items<'a>(
    member: Option<RawJson<'a>>,
    key: &str,
) -> Result<Vec<(MetadataItem<'a>, Option<RawJson<'a>>)>, RequestError> {
    let Some(list) = member.filter(|list| !list.is_null()) else { return Ok(Vec::new()) };
    let items = list.items().ok_or_else(|| build_type_error(&format!("{key:?}"), "an array", list))?;
    let parsed_items = items.map(|item| {
        let label = || format!("each item of {key:?}");
        let ([name, type_name, value, metadata], _) =
            parse_object(item, ["name", "type", "value", "metadatas"], label)?;
        let name = parse_optional_string(name, "name")?
            .ok_or_else(|| build_type_error(&label(), "an object with a \"name\"", item))?;
        let (type_name, value) = parse_typed_value(type_name, value)?;
        Ok((MetadataItem { name, value_type: type_name, value }, metadata))
    });
    parsed_items.collect()
}
