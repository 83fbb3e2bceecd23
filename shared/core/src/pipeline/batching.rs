//! Groups events by destination, and packs the groups into writes.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use itertools::Itertools;

use super::status::{EventStatus, QueuedEvent};
use crate::{
    Destination, DestinationBatch, EntityUpdate, EventId, Sink, SinkSettings,
    naming::Granularity,
    sink::{BatchScope, BatchSettings},
};

/// The number of distinct partition keys above which a queue should repartition its backlog.
pub const HIGH_CARDINALITY: usize = 100;

/// Each destination once, with its updates.
pub(super) type UpdatesByDestination<'a> = Vec<(Destination, Vec<EntityUpdate<'a>>)>;
/// The argument of one call to [`Sink::write`](crate::Sink::write).
pub(super) type Write<'a> = Vec<DestinationBatch<'a>>;

/// Returns each destination's updates, sorted and deduplicated by id, and a dead-letter status for each event that has
/// no destination in this sink.
pub(super) fn group_by_destination<'a>(
    settings: &SinkSettings,
    batch: &'a [QueuedEvent<'a>],
) -> (UpdatesByDestination<'a>, HashMap<EventId, EventStatus>) {
    let mut destinations = HashMap::<Destination, Vec<EntityUpdate>>::new();
    let mut failed_statuses = HashMap::new();
    for QueuedEvent { event, .. } in batch {
        let error_reason = match &settings.tenant {
            Some(served_tenant) if !settings.serves_tenant(&event.tenant) => {
                Some(format!("this sink serves only tenant {served_tenant}, not {}", event.tenant))
            }
            _ => {
                let add_update = |destination, update| destinations.entry(destination).or_default().push(update);
                settings.layout.for_each_update(event, add_update).err().map(|request_error| request_error.description)
            }
        };
        failed_statuses.extend(error_reason.map(|reason| (event.id, EventStatus::DeadLetter(reason.into()))));
    }
    for updates in destinations.values_mut() {
        updates.sort_unstable_by_key(|update| update.id);
        updates.dedup_by_key(|update| update.id);
    }
    (destinations.into_iter().collect(), failed_statuses)
}

/// The limits on one write.
#[derive(Clone, Copy)]
pub(super) struct WriteLimits {
    pub scope: BatchScope,
    pub max_updates: usize,
    /// The maximum total of the [estimated costs](super::cost) of the destinations.
    pub max_cost: usize,
}

impl WriteLimits {
    pub fn from_sink(sink: &dyn Sink) -> Self {
        let BatchSettings { scope, max_updates, .. } = sink.get_batch_settings();
        Self { scope, max_updates, max_cost: sink.get_max_destinations() }
    }
}

/// Returns the key of the tenant that `batch` is scheduled for, which is that of its first update.
pub(super) fn get_tenant_key<'a>(batch: &DestinationBatch<'a>) -> &'a str {
    &batch.updates[0].event.tenant
}

pub(super) fn sort_write(mut write: Write<'_>) -> Write<'_> {
    write.sort_unstable_by_key(|batch| batch.destination);
    write
}

/// Packs `batches`, each with its cost and grouped by namespace, into consecutive writes within the limits.
pub(super) fn build_writes<'a>(
    batches: impl IntoIterator<Item = (DestinationBatch<'a>, usize)>,
    WriteLimits { scope, max_updates, max_cost }: WriteLimits,
) -> Vec<Write<'a>> {
    let mut writes: Vec<Write> = Vec::new();
    let (mut update_count, mut total_cost) = (0, 0);
    for (DestinationBatch { destination, updates }, cost) in batches {
        for updates in updates.chunks(max_updates) {
            let is_in_scope = |write: &&mut Write| match scope {
                BatchScope::Destination => false,
                BatchScope::Namespace => {
                    (&write[0].destination.namespace, &write[0].destination.container)
                        == (&destination.namespace, &destination.container)
                }
                BatchScope::Store => true,
            };
            update_count += updates.len();
            total_cost += cost;
            match writes
                .last_mut()
                .filter(is_in_scope)
                .filter(|_| update_count <= max_updates && total_cost <= max_cost)
            {
                Some(write) => write.push(DestinationBatch { destination, updates }),
                None => {
                    writes.push(vec![DestinationBatch { destination, updates }]);
                    (update_count, total_cost) = (updates.len(), cost);
                }
            }
        }
    }
    writes.into_iter().map(sort_write).collect()
}

pub(super) fn compute_partition_key(settings: &SinkSettings, destination: &Destination, update: &EntityUpdate) -> u64 {
    let (layout, entity) = (&settings.layout, &update.entity);
    // With a destination per attribute, the key omits the destination so that an entity's events stay in order.
    let is_per_attribute = layout.naming.data_model.granularity == Granularity::Attribute;
    let by_entity = is_per_attribute || layout.record.stores_latest() || settings.capabilities.state_per_entity;
    let key = ((!is_per_attribute).then_some(destination), by_entity.then_some((&entity.id, &entity.entity_type)));
    BuildHasherDefault::<DefaultHasher>::new().hash_one(key)
}

/// Whether `destinations` has more than [`HIGH_CARDINALITY`] distinct partition keys.
pub(super) fn has_high_cardinality(settings: &SinkSettings, destinations: &UpdatesByDestination) -> bool {
    // A prefix of each destination's updates is enough to exceed the threshold.
    let partition_keys = destinations.iter().flat_map(|(destination, updates)| {
        updates.iter().take(2 * HIGH_CARDINALITY).map(|update| compute_partition_key(settings, destination, update))
    });
    partition_keys.unique().nth(HIGH_CARDINALITY).is_some()
}
