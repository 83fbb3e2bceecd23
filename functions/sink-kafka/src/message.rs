//! Encodes an update as a Kafka message.

use std::borrow::Cow;

use albireo_core::{Attr, EntityUpdate, Layout, RawJson, Value, event::Format, record::FixedColumn};
use rdkafka::message::{Header, OwnedHeaders};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::json;

use crate::options::MessageFormat;

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub layout: &'a Layout,
    pub update: &'a EntityUpdate<'a>,
}

impl Message<'_> {
    pub fn build_headers(self) -> OwnedHeaders {
        let EntityUpdate { id, event, path, .. } = self.update;
        let headers = [("eventId", &*id.to_string()), ("tenant", &event.tenant), ("fiwareServicePath", path)];
        let insert_header =
            |headers: OwnedHeaders, (key, value): (&str, &str)| headers.insert(Header { key, value: Some(value) });
        headers.into_iter().fold(OwnedHeaders::new_with_capacity(3), insert_header)
    }

    /// Replaces the contents of `output` with the payload in `format`.
    pub fn write_payload(self, format: MessageFormat, output: &mut Vec<u8>) {
        output.clear();
        match format {
            MessageFormat::Standard => serde_json::to_writer(output, &self).expect("serialising a message cannot fail"),
            MessageFormat::Cygnus => {
                // Cygnus writes these characters as Unicode escapes. In JSON they occur only inside strings.
                for byte in serde_json::to_vec(&self.as_cygnus()).expect("serialising a message cannot fail") {
                    match byte {
                        b'<' | b'>' | b'&' | b'=' | b'\'' => output.extend(format!("\\u{byte:04x}").bytes()),
                        _ => output.push(byte),
                    }
                }
            }
        }
    }

    fn as_cygnus(&self) -> impl Serialize {
        let EntityUpdate { event, entity, service, path, .. } = self.update;
        let attributes = entity.attrs.iter().map(|attr| {
            let items = attr.metadata.iter().filter(|_| self.layout.record.attr_metadata_store);
            let metadatas = items.map(|item| NamedValue::new(&item.name, &item.value_type, item.value, None)).collect();
            NamedValue::new(&attr.name, &attr.attr_type, attr.value, Some(metadatas))
        });
        let element = (event.format == Format::Legacy).then(|| RawJson::from(event.entity).members()).flatten();
        let is_pattern = element.and_then(|members| members.get("isPattern")).map(RawJson::to_unquoted);
        CygnusMessage {
            headers: json!([
                { "fiware-service": service },
                { "fiware-servicePath": path },
                { "timestamp": event.received.as_millisecond() },
            ]),
            body: CygnusBody {
                attributes: attributes.collect(),
                r#type: &entity.entity_type,
                is_pattern,
                id: &entity.id,
            },
        }
    }
}

/// The standard format: the fields of the row layout, with the entity's fields written once.
impl Serialize for Message<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use FixedColumn::*;
        let Self { layout, update } = *self;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(EventId.name(), &update.id)?;
        map.serialize_entry("tenant", &update.event.tenant)?;
        for column in [RecvTimeTs, RecvTime, FiwareServicePath, EntityId, EntityType] {
            map.serialize_entry(column.name(), &layout.record.get_field(column, update, None))?;
        }
        if update.entity.deleted {
            map.serialize_entry("deleted", &true)?;
        }
        map.serialize_entry(
            "attributes",
            &update.entity.attrs.iter().map(|attr| StandardAttribute(*self, attr)).collect::<Vec<_>>(),
        )?;
        map.end()
    }
}

struct StandardAttribute<'a>(Message<'a>, &'a Attr<'a>);

impl Serialize for StandardAttribute<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use FixedColumn::*;
        let Self(Message { layout, update }, attr) = *self;
        let optional = [
            layout.record.attr_metadata_store.then_some(AttrMd),
            layout.record.observed_at_store.then_some(ObservedAt),
        ];
        let columns = [AttrName, AttrType, AttrValue].into_iter().chain(optional.into_iter().flatten());
        serializer
            .collect_map(columns.map(|column| (column.name(), layout.record.get_field(column, update, Some(attr)))))
    }
}

#[derive(Serialize)]
struct CygnusMessage<'a> {
    headers: serde_json::Value,
    body: CygnusBody<'a>,
}

#[derive(Serialize)]
struct CygnusBody<'a> {
    attributes: Vec<NamedValue<'a>>,
    r#type: &'a str,
    #[serde(rename = "isPattern", skip_serializing_if = "Option::is_none")]
    is_pattern: Option<Cow<'a, str>>,
    id: &'a str,
}

/// An attribute, or an item of its metadata.
#[derive(Serialize)]
struct NamedValue<'a> {
    name: &'a str,
    r#type: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<WithoutNulls<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadatas: Option<Vec<NamedValue<'a>>>,
}

impl<'a> NamedValue<'a> {
    fn new(name: &'a str, r#type: &'a str, value: RawJson<'a>, metadatas: Option<Vec<Self>>) -> Self {
        Self { name, r#type, value: (!value.is_null()).then_some(WithoutNulls(value)), metadatas }
    }
}

/// Omits every null object member, at any depth, as Cygnus does.
struct WithoutNulls<'a>(RawJson<'a>);

impl Serialize for WithoutNulls<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.value() {
            Value::Array => serializer.collect_seq(self.0.items().into_iter().flatten().map(WithoutNulls)),
            Value::Object => {
                let members = self.0.entries().into_iter().flatten().filter(|(_, value)| !value.is_null());
                serializer.collect_map(members.map(|(key, value)| (key, WithoutNulls(value))))
            }
            Value::Text(text) => text.serialize(serializer),
            _ => self.0.serialize(serializer),
        }
    }
}
