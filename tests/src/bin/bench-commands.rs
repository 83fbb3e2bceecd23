//! Measures what `bench` does not: start-up, a single notification, a backlog, several sinks, and the CLI commands.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use albireo_tests::{
    TestNotification,
    bench::{Workload, get_backlog, send_notifications},
    generate_unique_name,
    process::{Server, build_albireo_command},
    stores::{
        mongodb::{MongoDb, Sth},
        mysql, postgresql,
    },
    suite::{TestStore, with_options},
    usage,
};
use clap::Parser;
use itertools::Itertools;
use tempfile::TempDir;

/// A sink that is always down, because its directory cannot be created.
const UNREACHABLE_SINK: &str = "sqlite:/dev/null/history";
const BY_TYPE_OPTION: &str = "data_model=by-entity-type";

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    workload: Workload,
    /// Measure only these numbers of new entities in the default SQLite sink, such as 1000,10000,100000.
    #[arg(long, value_delimiter = ',')]
    new_entities: Vec<usize>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Arguments { workload, new_entities } = Arguments::parse();
    println!("| Case | Result |\n| --- | --- |");
    if !new_entities.is_empty() {
        return measure_new_entities(&new_entities, &workload).await;
    }
    let urls = ["sqlite:".into(), mysql::URL.into(), postgresql::URL.into(), MongoDb.url(""), Sth.url("")];
    for url in &urls {
        measure_single_notification(url, &workload).await;
    }
    measure_concurrent_sinks(&urls, &workload).await;
    measure_backlog_and_history(&workload).await;
    measure_new_entities(&[1000, 10_000], &workload).await;
    measure_import(&workload);
    measure_dead_letters().await;
}

fn parse_port(server: &Server) -> u16 {
    server.url.rsplit_once(':').unwrap().1.parse().unwrap()
}

/// Returns the time until no event is queued.
async fn time_drain(server: &Server, poll_interval: Duration) -> Duration {
    let started = Instant::now();
    while get_backlog(parse_port(server)).await > 0 {
        assert!(started.elapsed().as_secs() < 600, "the backlog did not drain within 600 s: {}", server.log());
        tokio::time::sleep(poll_interval).await;
    }
    started.elapsed()
}

fn time_command(directory: &Path, arguments: &str) -> Duration {
    let started = Instant::now();
    let mut command = build_albireo_command(directory, &arguments.split(' ').collect_vec());
    assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success(), "{arguments}");
    started.elapsed()
}

async fn measure_single_notification(url: &str, workload: &Workload) {
    let (directory, notification) =
        (TempDir::new().unwrap(), workload.build_notifications(&generate_unique_name("bench")).remove(0));
    let server = Server::start(directory.path(), &["--sink", url]);
    let mut times = Vec::new();
    for _ in 0..11 {
        let started = Instant::now();
        server.post(&notification).await;
        time_drain(&server, Duration::ZERO).await;
        times.push(started.elapsed());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    times.sort();
    println!(
        "| One notification until it is stored: {} | {:.1?} |",
        url.split(':').next().unwrap(),
        times[times.len() / 2]
    );
}

async fn measure_concurrent_sinks(urls: &[String], workload: &Workload) {
    const NOTIFICATION_COUNT: usize = 50_000;
    let (directory, notifications) =
        (TempDir::new().unwrap(), workload.build_notifications(&generate_unique_name("bench")));
    let urls = urls.iter().map(|url| with_options(url, BY_TYPE_OPTION)).collect_vec();
    let server = Server::start(directory.path(), &urls.iter().flat_map(|url| ["--sink", url]).collect_vec());
    let mut elapsed = Duration::ZERO;
    for count in [notifications.len(), NOTIFICATION_COUNT] {
        let started = Instant::now();
        send_notifications(parse_port(&server), &notifications, count, workload).await;
        time_drain(&server, Duration::from_millis(20)).await;
        elapsed = started.elapsed();
    }
    let (rate, memory) = (
        (NOTIFICATION_COUNT * workload.rows_per_notification()) as f64 / elapsed.as_secs_f64(),
        usage::get_peak_memory_mb(server.pid()),
    );
    println!("| Those five sinks concurrently | {rate:.0} rows/s in each, {memory:.0} MB |");
}

async fn measure_backlog_and_history(workload: &Workload) {
    const EVENT_COUNT: usize = 2_000_000;
    let (directory, bulk) = (TempDir::new().unwrap(), Workload { per_body: 100, connections: 4, ..workload.clone() });
    let notifications = bulk.build_notifications("bench");
    let server = Server::start(directory.path(), &["--sink", UNREACHABLE_SINK]);
    send_notifications(parse_port(&server), &notifications, EVENT_COUNT / bulk.per_body, &bulk).await;
    drop(server);

    let started = Instant::now();
    let server = Server::start(directory.path(), &[]);
    send_notifications(parse_port(&server), &workload.build_notifications("other")[..1], 1, workload).await;
    println!(
        "| Start to first response, after `kill -9` with {EVENT_COUNT} events waiting | {:.0?} |",
        started.elapsed()
    );
    let row_count = EVENT_COUNT * workload.attributes;
    let rate = row_count as f64 / time_drain(&server, Duration::from_millis(100)).await.as_secs_f64();
    println!("| Draining them into SQLite | {rate:.0} rows/s, {:.0} MB |", usage::get_peak_memory_mb(server.pid()));

    for filter in
        ["--last 10", "--entity Sensor7 --attr attribute1 --last 10", "--entity Sensor7 --format csv", "--format jsonl"]
    {
        println!(
            "| `history {filter}` on {row_count} rows | {:.1?} |",
            time_command(directory.path(), &format!("history --service bench {filter}"))
        );
    }
}

/// Sends one notification for each entity to a new server, so that each creates a table.
async fn measure_new_entities(entity_counts: &[usize], workload: &Workload) {
    for &entity_count in entity_counts {
        let (directory, workload) =
            (TempDir::new().unwrap(), Workload { entities: entity_count, per_body: 1, ..workload.clone() });
        let notifications = workload.build_notifications("bench");
        let (server, started) = (Server::start(directory.path(), &[]), Instant::now());
        send_notifications(parse_port(&server), &notifications[..entity_count], entity_count, &workload).await;
        time_drain(&server, Duration::from_millis(100)).await;
        println!(
            "| {entity_count} new entities in SQLite | {:.1?}, {:.2?} of CPU, {:.0} MB |",
            started.elapsed(),
            usage::get_cpu_time(server.pid()),
            usage::get_peak_memory_mb(server.pid())
        );
    }
}

fn measure_import(workload: &Workload) {
    const LINE_COUNT: usize = 300_000;
    let (directory, notifications) = (TempDir::new().unwrap(), workload.build_notifications("bench"));
    std::fs::write(
        directory.path().join("in.jsonl"),
        notifications.iter().cycle().take(LINE_COUNT).map(|notification| &notification.body).join("\n"),
    )
    .unwrap();
    for case in ["", ", again"] {
        let rate = (LINE_COUNT * workload.rows_per_notification()) as f64
            / time_command(directory.path(), "import in.jsonl --service bench").as_secs_f64();
        println!("| `import` of {LINE_COUNT} lines into SQLite{case} | {rate:.0} rows/s |");
    }
}

async fn measure_dead_letters() {
    const DEAD_LETTER_COUNT: usize = 100_000;
    let directory = TempDir::new().unwrap();
    let server = Server::start(directory.path(), &["--sink", "sqlite:?attr_persistence=column"]);
    let build_notification = |value: &str, count| {
        let entity = format!(r#"{{"id":"Pump1","type":"Pump","flow":{value}}}"#);
        TestNotification::from_body(format!(r#"{{"data":[{}]}}"#, vec![entity; count].join(",")))
    };
    let mut elapsed = Duration::ZERO;
    for notification in [build_notification("1", 1), build_notification(r#""n/a""#, DEAD_LETTER_COUNT)] {
        assert_eq!(server.post(&notification).await.0, 200);
        elapsed = time_drain(&server, Duration::from_millis(20)).await;
    }
    println!("| Dead-lettering {DEAD_LETTER_COUNT} rejected events | {elapsed:.1?} |");
    for action in ["list", "list --json", "replay", "purge --all"] {
        println!(
            "| `dead-letters {action}` on those | {:.1?} |",
            time_command(directory.path(), &format!("dead-letters {action}"))
        );
        time_drain(&server, Duration::from_millis(20)).await;
    }
}
