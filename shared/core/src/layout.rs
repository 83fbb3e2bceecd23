//! Converts an event to the updates that one sink stores, each with its destination.

use std::{borrow::Cow, sync::Arc};

use anyhow::ensure;

use crate::{
    entity::{Entity, number_duplicates},
    event::{Event, EventId, normalise_path},
    naming::{ColumnNames, Destination, Granularity, Mappings, Namer, NamingInput, NamingOptions, truncate_with_hash},
    notification::parse_entity_for_sink,
    options::{Profile, ProfileDefaults},
    record::EntityUpdate,
    record_options::RecordOptions,
    request_error::RequestError,
    tenant::{Tenant, TenantKind},
};

/// The defaults that each profile has for every kind of sink.
pub(crate) const COMMON_PROFILE_DEFAULTS: ProfileDefaults = &[
    (Profile::Cygnus, "naming=cygnus&data_model=by-entity&observed_at_store=false&alteration_type_store=false"),
    (Profile::Cygnus, "metadata_format=text-list&path_format=as-sent"),
    (Profile::Draco, "naming=draco&data_model=by-entity&observed_at_store=false&enable_encoding=true"),
    (Profile::Draco, "enable_lowercase=true&default_service=test&default_service_path=/path"),
    (Profile::Draco, "metadata_format=object&time_format=month-first&path_format=as-sent"),
];

/// Determines where one sink stores an event, and in what format.
///
/// ```
/// use albireo_core::{Settings, notification, testing::TEST_REGISTRY, time};
///
/// let rules = Settings::default().build_header_rules(false);
/// let (headers, body) = (http::HeaderMap::new(), br#"{"id":"Pump1","type":"Pump","flow":3}"#);
/// let events = notification::parse(&rules, &headers, body, uuid::Uuid::now_v7(), time::now())?;
///
/// let layout = TEST_REGISTRY.parse_sink("test:?data_model=by-entity-type")?.layout;
/// let mut tables = Vec::new();
/// layout.for_each_update(&events[0], |destination, _update| tables.push(destination.name))?;
/// assert_eq!(tables, ["Pump"]);
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct Layout {
    pub naming: NamingOptions,
    pub record: RecordOptions,
    namer: Box<dyn Namer>,
    mappings: Option<Arc<Mappings>>,
}

impl Layout {
    pub(crate) fn new(
        naming: NamingOptions,
        record: RecordOptions,
        namer: Box<dyn Namer>,
        mappings: Option<Arc<Mappings>>,
    ) -> anyhow::Result<Self> {
        let suffix = &naming.last_data_table_suffix;
        ensure!(
            (1..=32).contains(&suffix.len()) && suffix.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
            "last_data_table_suffix must be 1 to 32 of A-Za-z0-9_, but is {suffix:?}"
        );
        namer.validate_options(&naming)?;
        Ok(Self { naming, record, namer, mappings })
    }

    /// Parses `event` and calls `visit` with its update, or with one update per attribute under `by-attribute`.
    pub fn for_each_update<'a>(
        &self,
        event: &'a Event<'a>,
        mut visit: impl FnMut(Destination, EntityUpdate<'a>),
    ) -> Result<(), RequestError> {
        let mut entity = parse_entity_for_sink(event, self.record.attr_metadata_store)?;
        entity.fill_missing_times(&self.record.time_attributes);
        let mut input = self.build_event_input(event, &entity);
        let path = self.record.format_path(input.path.clone());
        if let Some(mappings) = &self.mappings {
            if self.naming.profile == Profile::Standard {
                input.path = normalise_path(&input.path).into_owned().into();
                input.tenant = input.tenant.to_canonical();
            }
            mappings.apply(&mut input, if self.naming.map_attributes { &mut entity.attrs } else { &mut [] });
            number_duplicates(&mut entity.attrs);
        }
        if self.naming.data_model.granularity != Granularity::Attribute {
            let destination = self.resolve_destination(&input);
            visit(destination, EntityUpdate { id: event.id, event, entity, service: input.tenant.name, path });
            return Ok(());
        }
        for (attr, attr_index) in std::mem::take(&mut entity.attrs).into_iter().zip(1..) {
            input.attr = attr.name.clone();
            let entity = Entity { attrs: vec![attr], ..entity.clone() };
            let (id, service) = (EventId { attr_index, ..event.id }, input.tenant.name.clone());
            visit(self.resolve_destination(&input), EntityUpdate { id, event, entity, service, path: path.clone() });
        }
        Ok(())
    }

    /// Returns the destination of the history for `input`, to which name mappings have already been applied.
    pub fn resolve_destination(&self, input: &NamingInput) -> Destination {
        match self.naming.profile {
            Profile::Standard => self.namer.resolve_standard(&self.naming, input),
            Profile::Cygnus | Profile::Draco => self.namer.resolve_compat(&self.naming, input),
        }
    }

    /// Returns a destination in the namespace of `tenant`, for commands that work on the namespace as a whole.
    pub fn resolve_tenant_root(&self, tenant: &Tenant) -> Destination {
        self.resolve_destination(&self.build_tenant_input(tenant))
    }

    /// Returns the naming input for the root path of `tenant`, after name mappings.
    pub fn build_tenant_input<'a>(&self, tenant: &Tenant<'a>) -> NamingInput<'a> {
        let mut input = NamingInput::from_tenant(tenant.clone());
        if let Some(mappings) = &self.mappings {
            mappings.apply(&mut input, &mut []);
        }
        input
    }

    /// Returns the destination of the latest values that belong to `history`.
    pub fn resolve_latest_destination(&self, history: &Destination) -> Destination {
        let suffix = &self.naming.last_data_table_suffix;
        let max_length = self.namer.get_max_name_length(&self.naming, &history.namespace) - suffix.len();
        Destination { name: truncate_with_hash(history.name.clone(), max_length) + suffix, ..history.clone() }
    }

    /// Returns the column names for the attribute whose [key](crate::Attr::key) is `attr_key`.
    pub fn resolve_column_names(&self, attr_key: &str) -> ColumnNames {
        self.namer.get_column_rules().resolve_names(self.naming.profile, attr_key)
    }

    /// Returns the naming input for `event` before name mappings, with the sink's defaults for absent headers.
    fn build_event_input<'a>(&self, event: &'a Event<'a>, entity: &Entity<'a>) -> NamingInput<'a> {
        let name = match (&event.service, &self.naming.default_service) {
            (Some(service), _) => Cow::Borrowed(&**service),
            (None, Some(default)) if !event.ld_tenant => default.clone().into(),
            (None, _) => Cow::Borrowed(&*event.tenant),
        };
        // Draco treats `/nd` as an absent header.
        let is_present = |path: &&str| self.naming.profile != Profile::Draco || !path.eq_ignore_ascii_case("/nd");
        let path = event.path.as_deref().filter(is_present);
        NamingInput {
            tenant: Tenant { name, kind: if event.ld_tenant { TenantKind::Ld } else { TenantKind::Service } },
            path: path.map_or_else(|| self.naming.default_service_path.clone().into(), Cow::Borrowed),
            id: entity.id.clone(),
            entity_type: entity.entity_type.clone(),
            attr: "".into(),
            received: event.received,
        }
    }
}
