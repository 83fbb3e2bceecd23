//! The writer thread. It commits all pending jobs in one transaction, and so with one fsync (group commit).

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use itertools::{Either, Itertools};
use rusqlite::Result;
use tokio::sync::oneshot;

use crate::{
    chunk::Chunk,
    database::{QuotaKind, SpoolDatabase},
    notifiers::WriterNotifiers,
    queue::compute_due_time,
    retry::RetryState,
    supervisor::{BackgroundState, Supervisor},
};

/// After this long without a job, free pages are released to the file system. A blocked background step is also retried
/// at this interval.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

/// Sends a job's result to its caller after the commit.
type ReplyCallback = Box<dyn FnOnce() + Send>;
type Operation = Box<dyn FnOnce(&SpoolDatabase) -> Result<ReplyCallback> + Send>;

pub(crate) enum Job {
    Enqueue(EnqueueRequest),
    Execute(Operation),
}

pub(crate) struct EnqueueRequest {
    pub tenant: String,
    pub sinks: Vec<String>,
    pub chunks: Vec<Chunk>,
    /// Receives the sinks for which the tenant's quota was exhausted.
    pub reply: oneshot::Sender<Vec<String>>,
}

/// The merged requests of one tenant for the same sinks.
struct EnqueueGroup {
    tenant: String,
    sinks: Vec<String>,
    chunks: Vec<Chunk>,
    replies: Vec<oneshot::Sender<Vec<String>>>,
}

/// Processes jobs until every sender is dropped, or until a fatal error. A panic is a fatal error.
pub(crate) fn run(mut supervisor: Supervisor, job_receiver: &Receiver<Job>, notifiers: &WriterNotifiers) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| process_jobs(&mut supervisor, job_receiver, notifiers))) {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        _ = notifiers.fatal_error.set(format!("the spool's writer thread panicked: {}", message.unwrap_or_default()));
    }
    notifiers.is_salvaging.send_replace(false);
    if let Some(cause) = notifiers.fatal_error.get() {
        tracing::error!(cause, "THE SPOOL CANNOT BE WRITTEN until the process is restarted");
    }
}

fn process_jobs(supervisor: &mut Supervisor, job_receiver: &Receiver<Job>, notifiers: &WriterNotifiers) {
    let (mut needs_vacuum, mut last_request_count, mut next_step_time) = (true, 0, Instant::now());
    while !notifiers.fatal_error.initialized() {
        if supervisor.has_background_work() && Instant::now() >= next_step_time {
            if supervisor.run_background_step() == BackgroundState::Blocked {
                next_step_time = Instant::now() + IDLE_TIMEOUT;
            }
            needs_vacuum = true;
        }
        let timeout = match supervisor.has_background_work() {
            true => next_step_time.saturating_duration_since(Instant::now()),
            false if needs_vacuum => IDLE_TIMEOUT,
            false => Duration::MAX,
        };
        let first_job = match job_receiver.recv_timeout(timeout) {
            Ok(job) => Some(job),
            Err(RecvTimeoutError::Timeout) if timeout.is_zero() => continue,
            Err(RecvTimeoutError::Timeout) => vacuum_until_next_job(supervisor, job_receiver),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let Some(first_job) = first_job else {
            needs_vacuum = false;
            continue;
        };
        std::thread::sleep(compute_group_commit_delay(last_request_count));
        let (requests, operations): (Vec<_>, _) =
            [first_job].into_iter().chain(job_receiver.try_iter()).partition_map(|job| match job {
                Job::Enqueue(request) => Either::Left(request),
                Job::Execute(operation) => Either::Right(operation),
            });
        last_request_count = requests.len();
        needs_vacuum |= commit_jobs(supervisor, group_requests(requests), operations, notifiers);
    }
}

/// Returns how long to wait for more jobs to share an fsync, which costs as much as twenty notifications: 10 µs per
/// request in `last_request_count` beyond four, up to 500 µs.
fn compute_group_commit_delay(last_request_count: usize) -> Duration {
    Duration::from_micros(10 * last_request_count.saturating_sub(4).min(50) as u64)
}

/// Vacuums the database and truncates the WAL. Returns early with the next job if one arrives.
fn vacuum_until_next_job(supervisor: &mut Supervisor, job_receiver: &Receiver<Job>) -> Option<Job> {
    while supervisor.run_operation(|database| database.vacuum_incrementally(0)).unwrap_or(false) {
        if let Ok(job) = job_receiver.try_recv() {
            return Some(job);
        }
    }
    _ = supervisor.run_operation(SpoolDatabase::truncate_wal);
    None
}

fn group_requests(mut requests: Vec<EnqueueRequest>) -> Vec<EnqueueGroup> {
    requests.sort_by(|a, b| (&a.tenant, &a.sinks).cmp(&(&b.tenant, &b.sinks)));
    let mut groups = Vec::<EnqueueGroup>::new();
    for EnqueueRequest { tenant, sinks, chunks, reply } in requests {
        match groups.last_mut().filter(|group| group.tenant == tenant && group.sinks == sinks) {
            Some(group) => {
                chunks.into_iter().for_each(|chunk| chunk.append_to(&mut group.chunks));
                group.replies.push(reply);
            }
            None => groups.push(EnqueueGroup { tenant, sinks, chunks, replies: vec![reply] }),
        }
    }
    groups.iter_mut().for_each(|group| group.chunks = group.chunks.drain(..).map(Chunk::compress).collect());
    groups
}

/// Returns whether the database may have changed. If the file is damaged, `groups` and the operations that have not run
/// yet are committed to a new one.
fn commit_jobs(
    supervisor: &mut Supervisor,
    groups: Vec<EnqueueGroup>,
    operations: Vec<Operation>,
    notifiers: &WriterNotifiers,
) -> bool {
    let mut operations = operations.into_iter();
    let result = supervisor.run_operation(|database| {
        database.transact(|| {
            let change_count = database.connection.total_changes();
            let full_sinks: Vec<_> = groups.iter().map(|group| enqueue_group(database, group)).try_collect()?;
            let replies: Vec<ReplyCallback> = operations.by_ref().map(|operation| operation(database)).try_collect()?;
            Ok((full_sinks, replies, database.connection.total_changes() != change_count))
        })
    });
    match result {
        Ok((full_sinks, replies, has_changed)) => {
            if has_changed {
                notifiers.set_write_error(None);
            }
            let sinks = groups.iter().flat_map(|group| &group.sinks).unique();
            sinks.for_each(|sink| notifiers.get_enqueue_notifier(sink).notify_one());
            for (group, full_sinks) in groups.into_iter().zip(full_sinks) {
                group.replies.into_iter().for_each(|reply| drop(reply.send(full_sinks.clone())));
            }
            replies.into_iter().for_each(|reply| reply());
            has_changed
        }
        Err(error) => {
            notifiers.set_write_error(Some(format!("{error:#}")));
            true
        }
    }
}

/// Returns the sinks for which the quota was exhausted.
fn enqueue_group(database: &SpoolDatabase, group: &EnqueueGroup) -> Result<Vec<String>> {
    let EnqueueGroup { tenant, sinks, chunks, .. } = group;
    let mut full_sinks = Vec::new();
    for sink in sinks {
        if database.has_capacity(QuotaKind::Queue, sink, tenant, chunks.iter().map(|chunk| chunk.body.len()).sum())? {
            database.enqueue(sink, tenant, chunks, compute_due_time(Duration::ZERO), RetryState::default())?;
        } else {
            database.report_overflow(
                QuotaKind::Queue,
                sink,
                tenant,
                chunks.iter().map(|chunk| chunk.event_count).sum(),
            );
            full_sinks.push(sink.clone());
        }
    }
    Ok(full_sinks)
}
