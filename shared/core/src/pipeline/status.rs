//! The input and the result of a delivery, for one event.

use std::sync::Arc;

use crate::Event;

/// An event that was read from a queue.
#[derive(Clone, Debug)]
pub struct QueuedEvent<'a> {
    pub event: Event<'a>,
    /// The number of attempts that the event has already consumed.
    pub attempts: u32,
}

/// The result of delivering one event. Later variants outrank earlier ones.
///
/// A queue deletes a [final](Self::is_final) event. It redelivers any other as [`Self::consumes_attempt`] and
/// [`Self::backoff_scope`] specify.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventStatus {
    Stored,
    /// The event can never be stored. The queue must write a dead letter with this reason.
    DeadLetter(Arc<str>),
    /// The deadline or the time slice expired before the event was written.
    Unfinished,
    /// The write failed with an error of unknown cause, and the event has attempts left.
    RetryLimited(Arc<str>),
    /// The event's destination is locked, forbidden or not ready.
    Retry(Arc<str>),
    /// The whole store is unavailable.
    Outage(Arc<str>),
}

/// What has to back off before an event is redelivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackoffScope {
    /// Only this event. The sink's other events can be delivered meanwhile.
    Event,
    /// Every event of the sink.
    Sink,
}

impl EventStatus {
    /// Whether the event must not be redelivered.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Stored | Self::DeadLetter(_))
    }

    /// Whether the queue must increment [`QueuedEvent::attempts`] before it redelivers the event. An unavailable
    /// destination or store consumes no attempt, however long it stays unavailable.
    pub fn consumes_attempt(&self) -> bool {
        matches!(self, Self::RetryLimited(_))
    }

    /// Returns `None` if the event is final or can be redelivered immediately.
    pub fn backoff_scope(&self) -> Option<BackoffScope> {
        match self {
            Self::Stored | Self::DeadLetter(_) | Self::Unfinished => None,
            Self::RetryLimited(_) | Self::Retry(_) => Some(BackoffScope::Event),
            Self::Outage(_) => Some(BackoffScope::Sink),
        }
    }

    /// Returns the redacted error message, if the delivery failed with an error.
    pub fn reason(&self) -> Option<&Arc<str>> {
        match self {
            Self::Stored | Self::Unfinished => None,
            Self::DeadLetter(reason) | Self::RetryLimited(reason) | Self::Retry(reason) | Self::Outage(reason) => {
                Some(reason)
            }
        }
    }
}
