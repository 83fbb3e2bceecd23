//! Exponential back-off with jitter.

use std::time::Duration;

/// Returns `initial_delay` doubled `attempts` times, capped at `max_delay`, minus a random jitter of up to 25%.
pub fn compute_backoff(attempts: u32, initial_delay: Duration, max_delay: Duration) -> Duration {
    initial_delay.saturating_mul(2_u32.saturating_pow(attempts)).min(max_delay).mul_f64(rand::random_range(0.75..=1.0))
}
