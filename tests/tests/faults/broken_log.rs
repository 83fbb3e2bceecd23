//! A standard error that fails or blocks costs only log lines.

use std::{
    fs::File,
    io::Write,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use albireo_tests::{
    faults::{block_sqlite_sink, build_serve_command, load_generator::LoadGenerator},
    process::{capture_stdout, send_request},
    stub::build_client,
    wait_until,
};
use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::verify_sqlite_store;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Returns the TCP port on which process `pid` listens. The banner that names it is unreadable in these tests.
fn find_listening_port(pid: u32) -> Option<u16> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
    let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect_vec();
    std::fs::read_to_string(format!("/proc/{pid}/net/tcp")).ok()?.lines().find_map(|line| {
        let fields = line.split_whitespace().collect_vec();
        let (address, is_listening, inode) = (fields[1], fields[3] == "0A", fields[9]);
        let is_own = targets.iter().any(|target| target == Path::new(&format!("socket:[{inode}]")));
        u16::from_str_radix(address.split_once(':')?.1, 16).ok().filter(|_| is_listening && is_own)
    })
}

/// Runs a server whose standard output and error are `output` through a rejection, an outage, a recovery and SIGTERM,
/// all of which log. Returns its number of dropped lines.
async fn assert_server_works_with_output(output: OwnedFd) -> u64 {
    let directory = TempDir::new().unwrap();
    let blocker = block_sqlite_sink(directory.path(), "store");
    let mut command = build_serve_command(directory.path(), 0, &["sqlite:store"]);
    let mut server = KillOnDrop(command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap());
    let port = wait_until("the server listens", async || {
        assert_eq!(server.0.try_wait().unwrap(), None, "the server exited");
        find_listening_port(server.0.id())
    })
    .await;
    let (url, client) = (format!("http://127.0.0.1:{port}"), build_client());
    let get = |path: &str| send_request(client.get(format!("{url}{path}")).timeout(REQUEST_TIMEOUT));
    let get_sink_health =
        async || serde_json::from_str::<Value>(&get("/health").await.1).unwrap()["sinks"]["sqlite"].take();

    assert_eq!(get("/wrong").await.0, 404);
    let generator = LoadGenerator::new(&url);
    assert_eq!(generator.send_events("acme", 1, None).await, Some(200));
    wait_until("the sink is down", async || (get_sink_health().await["state"] == "down").then_some(())).await;
    drop(blocker);
    assert_eq!(generator.send_events("city", 1, None).await, Some(200));
    wait_until("the spool is empty", async || (get_sink_health().await["events"] == 0).then_some(())).await;
    assert_eq!(get("/health/live").await.0, 200);
    let metrics = get("/metrics").await.1;

    capture_stdout(Command::new("kill").arg(server.0.id().to_string()));
    assert!(wait_until("the server has exited", async || server.0.try_wait().unwrap()).await.success());
    verify_sqlite_store(directory.path(), &generator).await.assert_no_violations();
    metrics.lines().find_map(|line| line.strip_prefix("albireo_log_lines_dropped_total ")).unwrap().parse().unwrap()
}

#[tokio::test]
async fn server_works_with_its_log_on_a_full_disk() {
    let full_disk = File::options().write(true).open("/dev/full").unwrap();
    assert!(assert_server_works_with_output(full_disk.into()).await > 0);
}

#[tokio::test]
async fn server_works_after_its_log_reader_has_exited() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(assert_server_works_with_output(writer.into()).await > 0);
}

#[tokio::test]
async fn server_works_while_its_log_reader_is_stalled() {
    let (_reader, mut writer) = UnixStream::pair().unwrap();
    // Fill the socket's buffer, so that the server's first write blocks.
    writer.set_nonblocking(true).unwrap();
    while writer.write(b"\n").is_ok() {}
    writer.set_nonblocking(false).unwrap();
    assert_eq!(assert_server_works_with_output(writer.into()).await, 0, "the queue holds the lines");
}
