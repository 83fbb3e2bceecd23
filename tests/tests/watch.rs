//! Runs the commands of "Trying a function locally" in docs/aws.md verbatim.
//!
//! They rebuild and replace binaries that other tests run, so they are in a separate test binary.

use std::{os::unix::process::CommandExt, process::Child};

use albireo_tests::{aws::build_command, process::capture_stdout, servers::get_repository_root, wait_until};
use tempfile::NamedTempFile;

const DOCUMENTED_PORT: &str = "9000";
const PORT: u16 = 24090;
/// Nothing listens on this port, because these commands need no AWS service.
const UNUSED_AWS_PORT: u16 = 24091;

/// A `cargo lambda watch` process. On SIGINT it also stops its functions.
struct WatchProcess(Child);

impl Drop for WatchProcess {
    fn drop(&mut self) {
        _ = build_command("kill", UNUSED_AWS_PORT).args(["-INT", "--", &format!("-{}", self.0.id())]).status();
        _ = self.0.wait();
    }
}

fn build_documented_command(prefix: &str) -> std::process::Command {
    let page = std::fs::read_to_string(get_repository_root().join("docs/aws.md")).unwrap();
    let line = page
        .lines()
        .find(|line| line.starts_with(prefix))
        .unwrap_or_else(|| panic!("no line of docs/aws.md starts with {prefix:?}"));
    let mut shell = build_command("bash", UNUSED_AWS_PORT);
    shell.args(["-c", &format!("exec {}", line.replace(DOCUMENTED_PORT, &PORT.to_string()))]);
    shell
}

#[tokio::test]
#[ignore = "needs cargo-lambda"]
async fn documented_commands_invoke_the_gateway_and_a_sink() {
    let log = NamedTempFile::new().unwrap();
    let mut watch = build_documented_command("cargo lambda watch");
    let _watch = WatchProcess(watch.stdout(log.reopen().unwrap()).process_group(0).spawn().unwrap());
    wait_until("cargo lambda watch listens", async || tokio::net::TcpStream::connect(("127.0.0.1", PORT)).await.ok())
        .await;

    assert!(
        capture_stdout(&mut build_documented_command("cargo lambda invoke gateway")).contains(r#""statusCode":200"#)
    );
    assert!(
        capture_stdout(&mut build_documented_command("cargo lambda invoke sink-log"))
            .contains(r#""batchItemFailures":[]"#)
    );
    let output = std::fs::read_to_string(&log).unwrap();
    assert!(output.contains(r#"for log: {"v":1"#) && output.contains(r#""entityId":"Room2""#), "{output}");
}
