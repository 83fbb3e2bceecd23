//! State through which the writer thread notifies the rest of the process.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};

use crate::damage::DamageReport;

#[derive(Default)]
pub(crate) struct WriterNotifiers {
    enqueue_notifiers: Mutex<HashMap<String, Arc<Notify>>>,
    write_error: Mutex<Option<String>>,
    /// Set once the writer thread can no longer work.
    pub fatal_error: SetOnce<String>,
    /// Only the counters are maintained here.
    pub damage_report: Mutex<DamageReport>,
    /// Whether a salvage is making progress.
    pub is_salvaging: watch::Sender<bool>,
}

impl WriterNotifiers {
    /// Returns the notifier that fires when events for `sink` are committed.
    pub fn get_enqueue_notifier(&self, sink: &str) -> Arc<Notify> {
        self.enqueue_notifiers.lock().entry(sink.to_owned()).or_default().clone()
    }

    pub fn notify_all_sinks(&self) {
        self.enqueue_notifiers.lock().values().for_each(|notifier| notifier.notify_one());
    }

    /// Returns the fatal error, or else the error of the last write if it failed.
    pub fn get_write_error(&self) -> Option<String> {
        self.fatal_error.get().cloned().or_else(|| self.write_error.lock().clone())
    }

    pub fn set_write_error(&self, write_error: Option<String>) {
        let previous_error = std::mem::replace(&mut *self.write_error.lock(), write_error.clone());
        match (previous_error, write_error) {
            (None, Some(cause)) => {
                tracing::error!(cause, "THE SPOOL CANNOT BE WRITTEN: senders get 503 and their events are lost")
            }
            (Some(_), None) => tracing::info!("the spool can be written again"),
            _ => {}
        }
    }
}
