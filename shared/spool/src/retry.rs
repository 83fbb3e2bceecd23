//! The retry counters of a chunk.

use std::time::Duration;

use albireo_core::pipeline::{BackoffScope, EventStatus, compute_backoff};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The maximum delay before a chunk is retried.
pub(crate) const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// The exponent saturates where the delay reaches [`MAX_RETRY_DELAY`], so that chunks which keep failing are merged.
const MAX_EXPONENT: u32 = 7;

/// There are two counters because a locked destination lengthens the delay but consumes no attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RetryState {
    pub attempts: u32,
    pub backoff_exponent: u32,
}

impl RetryState {
    /// Clamps the stored counters, which no checksum covers.
    pub fn from_columns(attempts: u32, backoff_exponent: u32) -> Self {
        Self { attempts: attempts.min(MAX_EXPONENT), backoff_exponent: backoff_exponent.min(MAX_EXPONENT) }
    }

    /// Returns the state after a delivery that ended with `status`.
    pub fn advance(self, status: &EventStatus) -> Self {
        let attempts = self.attempts + u32::from(status.consumes_attempt());
        let backoff_exponent = match status.backoff_scope() {
            // The delay between attempts does not depend on how long the destination was locked before.
            _ if status.consumes_attempt() => attempts,
            Some(BackoffScope::Event) => self.backoff_exponent + 1,
            Some(BackoffScope::Sink) | None => self.backoff_exponent,
        };
        Self::from_columns(attempts, backoff_exponent)
    }

    pub fn compute_delay(self) -> Duration {
        compute_backoff(self.backoff_exponent, INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_lengthens_the_delay_and_only_an_unknown_error_consumes_an_attempt() {
        let locked = (0..20).fold(RetryState::default(), |state, _| state.advance(&EventStatus::Retry("".into())));
        assert_eq!((locked.attempts, locked.backoff_exponent), (0, 7));
        assert!(locked.compute_delay() > MAX_RETRY_DELAY / 2);

        let failed = locked.advance(&EventStatus::RetryLimited("".into()));
        assert_eq!(failed, RetryState { attempts: 1, backoff_exponent: 1 });
        assert_eq!(failed.advance(&EventStatus::Outage("".into())), failed);
        assert_eq!(RetryState::from_columns(failed.attempts, failed.backoff_exponent), failed);
    }
}
