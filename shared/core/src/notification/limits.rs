//! Limits on a body's structure, which keep the memory for parsing proportional to the body's size.

use parking_lot::{Mutex, MutexGuard};

use crate::{Entity, Event, RawJson, event::Format, json::exceeds_depth, request_error::RequestError};

/// The maximum size of a request body, in bytes.
pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_NESTING_DEPTH: usize = 128;
/// The maximum number of entities in a notification. Each event duplicates the headers, so a body of tiny entities
/// would otherwise expand a hundredfold.
pub const MAX_ENTITIES: usize = 100_000;
/// The maximum number of keys in an entity. Each can become an attribute or metadata item of about 200 bytes.
const MAX_KEYS: usize = 400_000;
/// No format is parsed below this depth of an entity.
const MAX_KEY_DEPTH: usize = 8;
/// Parsing an entity above this size can allocate many megabytes.
const LARGE_ENTITY_BYTES: usize = 256 << 10;
/// The maximum ratio of an entity's repeated names to its size. The result is clamped to the next two constants.
const MAX_NAME_EXPANSION: usize = 64;
const MIN_NAME_BUDGET_BYTES: usize = 256 << 10;
const MAX_NAME_BUDGET_BYTES: usize = 32 << 20;

/// Limits the total size of names that an entity has once but its records repeat, a product of two of its sizes.
pub(super) struct NameBudget {
    max_bytes: usize,
    used_bytes: usize,
}

impl NameBudget {
    /// For an event that ingest has accepted.
    pub const UNLIMITED: Self = Self { max_bytes: usize::MAX, used_bytes: 0 };

    pub fn for_entity(entity: RawJson) -> Self {
        let max_bytes = entity.as_raw_str().len() * MAX_NAME_EXPANSION;
        Self { max_bytes: max_bytes.clamp(MIN_NAME_BUDGET_BYTES, MAX_NAME_BUDGET_BYTES), used_bytes: 0 }
    }

    /// Accounts for `copy_count` copies of a name of `byte_count` bytes.
    pub fn consume(&mut self, byte_count: usize, copy_count: usize) -> Result<(), RequestError> {
        self.used_bytes = self.used_bytes.saturating_add(byte_count.saturating_mul(copy_count));
        match self.used_bytes > self.max_bytes {
            true => Err(RequestError::bad_request(format!(
                "the records of an entity of this size may repeat its names over {} bytes at most, but need at least {}; \
                 use shorter names, or notify fewer attributes at a time",
                self.max_bytes, self.used_bytes
            ))),
            false => Ok(()),
        }
    }
}

/// Each attribute's record repeats the entity's path, id and type. Each metadata item's column repeats the attribute's
/// name and instance.
pub(super) fn check_repeated_names(event: &Event, entity: &Entity) -> Result<(), RequestError> {
    let mut budget = NameBudget::for_entity(event.entity.into());
    let path_length = event.path.as_deref().map_or(0, str::len);
    budget.consume(path_length + entity.id.len() + entity.entity_type.len(), entity.attrs.len())?;
    entity.attrs.iter().try_for_each(|attr| {
        budget.consume(attr.name.len() + attr.instance.as_deref().map_or(0, str::len), 1 + attr.metadata.len())
    })
}

/// Serialises the parsing of large entities, so that peak memory does not grow with the number of threads.
pub(super) fn lock_large_entity(entity: RawJson) -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    (entity.as_raw_str().len() > LARGE_ENTITY_BYTES).then(|| LOCK.lock())
}

pub(super) fn check_nesting(text: &str) -> Result<(), RequestError> {
    match exceeds_depth(text, MAX_NESTING_DEPTH) {
        true => Err(RequestError::bad_request(format!("the body nests more than {MAX_NESTING_DEPTH} levels deep"))),
        false => Ok(()),
    }
}

pub(super) fn check_entity_count(list: RawJson) -> Result<(), RequestError> {
    let entity_count = list.items().filter(|_| list.as_raw_str().len() > MAX_ENTITIES).map(Iterator::count);
    match entity_count.filter(|count| *count > MAX_ENTITIES) {
        Some(count) => Err(RequestError::bad_request(format!(
            "a notification may have {MAX_ENTITIES} entities at most, but this one has {count}"
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_key_count(entity: RawJson, declared_format: Option<Format>) -> Result<(), RequestError> {
    let depth = if declared_format == Some(Format::KeyValues) { 1 } else { MAX_KEY_DEPTH };
    let could_exceed = entity.as_raw_str().len() > MAX_KEYS * r#""":0,"#.len();
    match could_exceed && consume_key_budget(entity, depth, MAX_KEYS).is_none() {
        true => Err(RequestError::bad_request(format!(
            "an entity may have {MAX_KEYS} keys at most outside its values; notify fewer attributes at a time"
        ))),
        false => Ok(()),
    }
}

/// Subtracts the number of keys in the first `depth` levels of `json` from `budget`, excluding keys inside an
/// attribute's `value`. Returns `None` if `budget` is exceeded.
fn consume_key_budget(json: RawJson, depth: usize, budget: usize) -> Option<usize> {
    let Some(child_depth) = depth.checked_sub(1) else { return Some(budget) };
    if let Some(mut items) = json.items() {
        return items.try_fold(budget, |budget, item| consume_key_budget(item, child_depth, budget));
    }
    json.entries().into_iter().flatten().try_fold(budget, |budget, (key, member)| {
        let is_value = key == "value" && depth < MAX_KEY_DEPTH;
        consume_key_budget(member, if is_value { 0 } else { child_depth }, budget.checked_sub(1)?)
    })
}
