//! The static description that each sink crate exports.

use crate::{
    history::HistoryReader,
    naming::Namer,
    options::{OptionMap, ProfileDefaults},
    sink::Sink,
    sink_settings::{AddressSyntax, Capabilities, SinkSettings},
};

/// Constructs a component from a sink's settings. It opens no connection, so Albireo starts while a store is down.
pub type Constructor<T> = fn(&SinkSettings) -> anyhow::Result<Box<T>>;

/// Returns an error that states the fix if two sinks of one kind, each for a different tenant, can write to the same
/// destination.
pub type CollisionCheck = fn(&SinkSettings, &SinkSettings) -> anyhow::Result<()>;

/// A URL scheme, and the syntax of the text after it.
pub type Scheme = (&'static str, AddressSyntax);

/// Describes one kind of sink. No field has a default, so an omitted rule is a compile error.
pub struct SinkDescriptor {
    /// The kind, which is also the default name of a sink of this kind.
    pub name: &'static str,
    pub schemes: &'static [Scheme],
    /// Defaults for any of the sink's options. They override those that a profile has for every sink.
    pub profile_defaults: &'static [ProfileDefaults],
    pub capabilities: Capabilities,
    /// Takes the options that only this kind's names depend on.
    pub new_namer: fn(&mut OptionMap) -> anyhow::Result<Box<dyn Namer>>,
    pub open_sink: Constructor<dyn Sink>,
    /// `None` if history cannot be read from this kind.
    pub open_reader: Option<Constructor<dyn HistoryReader>>,
    /// `None` if this kind keeps tenants apart.
    pub check_name_collision: Option<CollisionCheck>,
}
