//! The log sink: writes each record as a line of JSON to standard output, for evaluation and debugging.

use std::io::Write;

use albireo_core::{
    DestinationBatch, EntityUpdate, RecordOptions, RetryAction, Sink, SinkDescriptor, SinkError, SinkSettings,
    naming::TableNamer,
    options::NoOptions,
    record::FieldValue,
    sink::{BatchScope, BatchSettings, RejectedUpdate},
    sink_settings::{AddressSyntax, Capabilities},
};
use anyhow::ensure;
use async_trait::async_trait;
use serde::Serializer;
use tokio::sync::Mutex;

/// The log sink.
pub static DESCRIPTOR: SinkDescriptor = SinkDescriptor {
    name: "log",
    schemes: &[("log", AddressSyntax::Opaque)],
    profile_defaults: &[],
    capabilities: Capabilities { multi_tenant: true, latest_values: false, retention: false, state_per_entity: false },
    new_namer: |_| Ok(Box::new(TableNamer::UNRESTRICTED)),
    open_sink,
    open_reader: None,
    check_name_collision: None,
};

/// Held until a write returns, even if its delivery has timed out. Otherwise each retry on a stalled pipe would occupy
/// another thread of the blocking pool, and print its records again.
static STDOUT_LOCK: Mutex<()> = Mutex::const_new(());

fn open_sink(settings: &SinkSettings) -> anyhow::Result<Box<dyn Sink>> {
    settings.parse_options::<NoOptions>()?;
    ensure!(!settings.layout.record.is_column_mode(), "the log sink has no column mode");
    Ok(Box::new(LogSink(settings.layout.record.clone())))
}

struct LogSink(RecordOptions);

impl LogSink {
    fn encode_update(&self, update: &EntityUpdate, output: &mut Vec<u8>) -> serde_json::Result<()> {
        for attr in self.0.split_records(update) {
            let leading_fields =
                [("eventId", update.event.id.to_string().into()), ("tenant", update.event.tenant.clone())];
            let columns = self.0.list_fixed_columns().into_iter().filter(|column| column.name() != "eventId");
            let fields = columns.map(|column| (column.name(), self.0.get_field(column, update, attr)));
            let line = leading_fields.map(|(key, text)| (key, FieldValue::Text(text))).into_iter().chain(fields);
            serde_json::Serializer::new(&mut *output).collect_map(line)?;
            output.push(b'\n');
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for LogSink {
    fn get_batch_settings(&self) -> BatchSettings {
        BatchSettings { scope: BatchScope::Store, max_updates: 1000, concurrency: 1 }
    }

    async fn write(&self, batches: &[DestinationBatch<'_>]) -> Result<Vec<RejectedUpdate>, SinkError> {
        let mut lines = Vec::new();
        for update in batches.iter().flat_map(|batch| batch.updates) {
            self.encode_update(update, &mut lines).map_err(|error| RetryAction::Reject.with_cause(error))?;
        }
        // Writing to a full pipe blocks, and must not stall the runtime threads that the other sinks use.
        let guard = STDOUT_LOCK.lock().await;
        let write_lines = move || {
            let _guard = guard;
            std::io::stdout().lock().write_all(&lines)
        };
        let result = tokio::task::spawn_blocking(write_lines).await;
        result.unwrap_or_else(|error| Err(error.into())).map_err(|error| RetryAction::RetrySink.with_cause(error))?;
        Ok(Vec::new())
    }

    async fn check_health(&self) -> Result<String, SinkError> {
        Ok("standard output".into())
    }
}
