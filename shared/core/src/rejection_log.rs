//! Logs the rejected requests that leave no dead letter. Any client can cause one, so the log is rate-limited.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::LazyLock,
    time::{Duration, Instant},
};

use http::StatusCode;
use parking_lot::Mutex;

use crate::request_error::RequestError;

const WINDOW_DURATION: Duration = Duration::from_secs(60);
const MAX_LINES_PER_WINDOW: usize = 50;

/// The sender, the tenant and the status.
type RejectionKey = (Option<IpAddr>, Option<String>, StatusCode);

/// Admits each key once per window, so that a frequent rejection does not hide a rare one.
struct RateLimiter {
    window_start: Instant,
    logged_keys: HashSet<RejectionKey>,
    suppressed_count: u64,
}

impl RateLimiter {
    fn new(now: Instant) -> Self {
        Self { window_start: now, logged_keys: HashSet::new(), suppressed_count: 0 }
    }

    /// If `key` is to be logged, returns the number of rejections that were suppressed since the previous line.
    fn admit_key(&mut self, key: RejectionKey, now: Instant) -> Option<u64> {
        if now.duration_since(self.window_start) >= WINDOW_DURATION {
            self.window_start = now;
            self.logged_keys.clear();
        }
        if self.logged_keys.len() < MAX_LINES_PER_WINDOW && self.logged_keys.insert(key) {
            return Some(std::mem::take(&mut self.suppressed_count));
        }
        self.suppressed_count += 1;
        None
    }
}

/// `tenant` is the valid tenant that the request named, whether or not `sender` is authorised for it.
pub(crate) fn log_rejection(sender: Option<IpAddr>, tenant: Option<&str>, error: &RequestError) {
    static LIMITER: LazyLock<Mutex<RateLimiter>> = LazyLock::new(|| Mutex::new(RateLimiter::new(Instant::now())));
    let key = (sender, tenant.map(str::to_owned), error.status);
    let Some(suppressed) = LIMITER.lock().admit_key(key, Instant::now()) else { return };
    tracing::warn!(
        sender = sender.map(tracing::field::display),
        tenant,
        status = error.status.as_u16(),
        reason = error.description,
        suppressed,
        "a request was rejected and is lost"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_bounded_per_key_and_per_window() {
        let start_time = Instant::now();
        let mut limiter = RateLimiter::new(start_time);
        let build_key = |index: usize| (None, Some(format!("t{index}")), StatusCode::UNAUTHORIZED);
        let results = [0, 0, 0, 1].map(|index| limiter.admit_key(build_key(index), start_time));
        assert_eq!(results, [Some(0), None, None, Some(2)]);
        let line_count =
            (2..MAX_LINES_PER_WINDOW + 7).filter_map(|index| limiter.admit_key(build_key(index), start_time)).count();
        assert_eq!(line_count, MAX_LINES_PER_WINDOW - 2);
        assert_eq!(limiter.admit_key(build_key(0), start_time + WINDOW_DURATION), Some(7));
    }
}
