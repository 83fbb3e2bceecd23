//! Restarts background tasks that panic, and reports those that keep panicking.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use albireo_core::telemetry;
use futures::FutureExt;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

const RESTART_DELAY: Duration = Duration::from_secs(1);
/// A task is in a crash loop while it has panicked [`CRASH_LOOP_THRESHOLD`] times within this duration.
const CRASH_LOOP_WINDOW: Duration = Duration::from_secs(60);
const CRASH_LOOP_THRESHOLD: usize = 3;

#[derive(Clone, Default)]
pub struct Supervisor {
    /// The task name and time of each recent panic.
    panics: Arc<Mutex<Vec<(String, Instant)>>>,
}

impl Supervisor {
    /// Runs the future that `start_task` returns, and a new one after each panic, until one completes or the handle is
    /// dropped.
    pub fn spawn_task<F: Future<Output = ()> + Send>(
        &self,
        name: String,
        start_task: impl Fn() -> F + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let supervisor = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let task = AssertUnwindSafe(start_task()).catch_unwind();
                if task.await.is_ok() {
                    return;
                }
                supervisor.record_panic(&name);
                sleep(RESTART_DELAY).await;
            }
        }))
    }

    /// Returns the name of a task that is in a crash loop.
    pub fn find_crash_loop(&self) -> Option<String> {
        let panics = self.panics.lock();
        let recent_names = panics.iter().filter(|(_, time)| time.elapsed() < CRASH_LOOP_WINDOW).map(|(name, _)| name);
        let panic_counts = recent_names.counts();
        panic_counts.into_iter().find(|(_, count)| *count >= CRASH_LOOP_THRESHOLD).map(|(name, _)| name.clone())
    }

    fn record_panic(&self, name: &str) {
        tracing::error!(task = name, "a task panicked and will be restarted");
        telemetry::count_task_restart(name);
        let mut panics = self.panics.lock();
        panics.retain(|(_, time)| time.elapsed() < CRASH_LOOP_WINDOW);
        panics.push((name.to_owned(), Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn task_is_restarted_and_only_repeated_panics_are_a_crash_loop() {
        for (panic_count, expected) in [(1, None), (CRASH_LOOP_THRESHOLD, Some("worker"))] {
            let (supervisor, start_count) = (Supervisor::default(), Arc::new(AtomicUsize::new(0)));
            let counter = start_count.clone();
            let start_task = move || {
                let index = counter.fetch_add(1, Ordering::Relaxed);
                async move { assert!(index >= panic_count, "injected panic") }
            };
            supervisor.spawn_task("worker".into(), start_task).await.unwrap();
            assert_eq!(start_count.load(Ordering::Relaxed), panic_count + 1);
            assert_eq!(supervisor.find_crash_loop().as_deref(), expected);
        }
    }
}
