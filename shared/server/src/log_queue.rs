//! Standard error for the server. A dedicated thread writes it from a bounded queue, so that a full disk, or a reader
//! that stalls or exits, costs only log lines.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, Write},
    panic::PanicHookInfo,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

const MAX_QUEUED_LINES: usize = 16_384;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static WRITER: OnceLock<NonBlocking> = OnceLock::new();
static FAILED_WRITE_COUNT: AtomicU64 = AtomicU64::new(0);

/// Owns the thread that writes standard error.
pub struct LogQueue {
    writer: NonBlocking,
    guard: WorkerGuard,
}

impl LogQueue {
    /// Starts the thread, and redirects [`write_line`] and panic messages to it. Call it once per process.
    pub fn install() -> Self {
        let builder = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_QUEUED_LINES);
        let (writer, guard) = builder.thread_name("log").finish(LossyStderr);
        _ = WRITER.set(writer.clone());
        std::panic::set_hook(Box::new(log_panic));
        Self { writer, guard }
    }

    /// Returns a writer that never blocks or fails.
    pub fn get_writer(&self) -> NonBlocking {
        self.writer.clone()
    }

    /// Waits up to one second for the queued lines to be written.
    pub fn flush(self) {
        // If the queue is full, the guard's destructor calls `println!`, which can itself block or panic.
        let (done_sender, done_receiver) = mpsc::channel::<()>();
        _ = thread::Builder::new().spawn(move || drop((self.guard, done_sender)));
        _ = done_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Replaces `eprintln!`. It never panics, and never blocks once a [`LogQueue`] is installed.
pub fn write_line(text: &str) {
    let line = format!("{text}\n");
    _ = match WRITER.get() {
        Some(writer) => writer.clone().write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
}

/// Returns the number of lines that exceeded the queue or could not be written.
pub(crate) fn count_dropped_lines() -> u64 {
    let overflow_count = WRITER.get().map_or(0, |writer| writer.error_counter().dropped_lines());
    overflow_count as u64 + FAILED_WRITE_COUNT.load(Ordering::Relaxed)
}

fn log_panic(info: &PanicHookInfo) {
    write_line(&format!("thread '{}' {info}", thread::current().name().unwrap_or("<unnamed>")));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        write_line(&backtrace.to_string());
    }
}

/// Counts write errors, which `tracing_appender` would discard.
struct LossyStderr;

impl Write for LossyStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if io::stderr().write_all(line).is_err() {
            FAILED_WRITE_COUNT.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
