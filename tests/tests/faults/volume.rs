//! Memory use does not grow with the backlog or with the number of entities.

use std::time::Duration;

use albireo_tests::{
    faults::{
        build_serve_command,
        load_generator::{LoadGenerator, build_notification},
        monitor::{
            count_open_files, get_cpu_time, get_health, get_memory_mib, get_metric, get_peak_memory_mib,
            wait_until_drained,
        },
        proxy::Proxy,
        select_by_length,
        stores::FaultStore,
    },
    generate_unique_name,
    process::Server,
    stores::mysql::{self, MySql},
    wait_until,
};
use futures::{StreamExt, stream};
use tempfile::TempDir;

use crate::verify_sqlite_store;

const EVENTS_PER_NOTIFICATION: usize = 100;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MySQL"]
async fn stalled_sink_blocks_no_other_sink_and_spools_to_disk() {
    let (event_count, directory, tenant) =
        (select_by_length(20_000, 1_000_000), TempDir::new().unwrap(), generate_unique_name("t"));
    let proxy = Proxy::start(MySql::SERVER.unwrap().1).await;
    proxy.set_stalled(true);
    let server = Server::spawn(&mut build_serve_command(
        directory.path(),
        0,
        &["sqlite:store", &MySql.build_url_for_port(proxy.address.port(), "")],
    ));
    let generator = LoadGenerator::new(&server.url);
    let mut samples = Vec::new();
    for _ in 0..5 {
        let send = async |_| assert_eq!(generator.send_events(&tenant, EVENTS_PER_NOTIFICATION, None).await, Some(200));
        stream::iter(0..event_count / 5 / EVENTS_PER_NOTIFICATION).for_each_concurrent(4, send).await;
        wait_until_drained(&server, "sqlite").await;
        samples.push(get_memory_mib(&server));
    }
    println!(
        "MiB at each fifth of a backlog of {event_count}: {samples:?}; {}",
        get_health(&server).await["sinks"]["mysql"]
    );
    assert!(samples[4] <= samples[1] + 32, "{samples:?}");
    assert_eq!(get_metric(&server, "albireo_backlog_events", &["mysql"]).await, event_count as f64);
    assert!(get_metric(&server, "albireo_backlog_age_seconds", &["mysql"]).await > 0.0);
    verify_sqlite_store(directory.path(), &generator).await.assert_no_violations();

    proxy.set_stalled(false);
    wait_until_drained(&server, "mysql").await;
    println!("peak MiB until the backlog was drained: {}", get_peak_memory_mib(&server));
    assert!(get_peak_memory_mib(&server) < 200);
    let url = MySql.build_url_for_port(MySql::SERVER.unwrap().1, "");
    let build_select = |table| format!("SELECT attrValue FROM {tenant}.plant_Pump{table}_Pump");
    let sql = format!(
        "SELECT count(*) AS copies, count(DISTINCT attrValue) AS events FROM ({} UNION ALL {}) AS t; DROP DATABASE {tenant}",
        build_select(0),
        build_select(1)
    );
    let totals = mysql::execute_sql(&url, &sql).await.unwrap();
    assert_eq!(
        ["copies", "events"].map(|column| totals[0].get_text(column)),
        [event_count.to_string(), event_count.to_string()]
    );
}

/// Each entity has a table, and each tenant a database file. The tenant count exceeds the sink's limit of open files.
#[tokio::test(flavor = "multi_thread")]
async fn memory_is_bounded_over_many_entities_and_idle_server_uses_no_cpu() {
    let (event_count, tenant_count) = (select_by_length(100_000, 1_000_000), select_by_length(40, 500));
    let directory = TempDir::new().unwrap();
    let server = Server::spawn(&mut build_serve_command(directory.path(), 0, &[]));
    let post = async |batch: usize| {
        let numbers = batch * EVENTS_PER_NOTIFICATION..(batch + 1) * EVENTS_PER_NOTIFICATION;
        assert_eq!(
            server
                .post(&build_notification(
                    &format!("t{}", batch % tenant_count),
                    numbers,
                    EVENTS_PER_NOTIFICATION,
                    None
                ))
                .await
                .0,
            200
        );
    };
    let (mut samples, batches_per_stage) = (Vec::new(), event_count / 5 / EVENTS_PER_NOTIFICATION);
    for stage in 0..5 {
        stream::iter(stage * batches_per_stage..(stage + 1) * batches_per_stage).for_each_concurrent(4, post).await;
        wait_until_drained(&server, "sqlite").await;
        samples.push((get_memory_mib(&server), count_open_files(&server)));
    }
    println!(
        "MiB and open files at each fifth of {event_count} events over {} entities: {samples:?}",
        tenant_count * EVENTS_PER_NOTIFICATION
    );
    assert!(samples.iter().all(|(memory_mib, file_count)| *memory_mib < 220 && *file_count < 500), "{samples:?}");
    assert_eq!(get_metric(&server, "albireo_events_stored_total", &[]).await, event_count as f64);

    // The server runs maintenance before it becomes idle.
    wait_until("the server uses no CPU", async || {
        let cpu_time_before = get_cpu_time(&server);
        tokio::time::sleep(Duration::from_secs(select_by_length(3, 20))).await;
        (get_cpu_time(&server) - cpu_time_before <= Duration::from_millis(10)).then_some(())
    })
    .await;
}
