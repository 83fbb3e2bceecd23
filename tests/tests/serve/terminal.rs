//! Control characters in the output of commands.

use std::process::{Command, Stdio};

use albireo_tests::{TestNotification, build_attr, process::find_binary};
use serde_json::Value;

use crate::{CliFixture, assert_contains_all, dead_letters::execute_sql, post_expecting_ok};

/// An escape sequence with a C0 introducer, one with a C1 introducer, and DEL.
const CONTROL_TEXT: &str = "a\u{1b}[31m\u{9b}31m\u{7f}z";

/// Runs `albireo` on a pseudo-terminal, and returns its standard output and standard error.
fn run_on_terminal(fixture: &CliFixture, command_line: &str) -> String {
    let shell_command = format!("\"$BINARY\" {command_line}");
    let mut command = Command::new("script");
    command.args(["--quiet", "--command", &shell_command, "/dev/null"]).current_dir(fixture.path());
    let output = command.env("BINARY", find_binary("albireo")).stdin(Stdio::null()).output().unwrap();
    String::from_utf8(output.stdout).unwrap().replace("\r\n", "\n")
}

#[track_caller]
fn assert_controls_are_escaped(text: &str) {
    assert_contains_all(text, &["31m"]);
    assert!(!text.contains(|character: char| character.is_control() && character != '\n'), "{text:?}");
}

fn build_control_notification() -> TestNotification {
    TestNotification::build_v2(&[build_attr("note", "Text", Value::from(CONTROL_TEXT))]).with_tenant("acme")
}

#[tokio::test]
async fn history_is_escaped_on_a_terminal_and_exact_in_a_pipe() {
    let fixture = CliFixture::new();
    let server = fixture.start_server("");
    post_expecting_ok(&server, &build_control_notification()).await;
    server.wait_until_drained().await;

    let [_, _, json] = ["table", "csv", "jsonl"].map(|format| {
        let text = run_on_terminal(&fixture, &format!("history --service acme --format {format}"));
        assert_controls_are_escaped(&text);
        text
    });
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["attrValue"], CONTROL_TEXT);
    assert_contains_all(&fixture.run("history --service acme --format csv"), &[CONTROL_TEXT]);
    assert_eq!(fixture.read_values("--service acme"), [CONTROL_TEXT]);
}

#[tokio::test]
async fn dead_letters_and_import_messages_are_escaped() {
    let (fixture, notification) = (CliFixture::new(), build_control_notification());
    std::fs::write(fixture.path().join("first.json"), &notification.body).unwrap();
    fixture.run("import --service acme --service-path /plant first.json");
    let trigger = format!(
        "CREATE TRIGGER reject_all BEFORE INSERT ON plant_Pump1_Pump BEGIN SELECT raise(ABORT, '{CONTROL_TEXT}'); END"
    );
    execute_sql(&fixture, "acme", &trigger);

    let file_name = "\u{1b}[31m.json";
    std::fs::write(fixture.path().join(file_name), notification.body.replace("note", "other") + "\n{}").unwrap();
    let mut import = fixture.build_command(&format!("import --service acme --service-path /plant {file_name}"));
    let messages = crate::run_expecting_failure(&mut import);
    assert_contains_all(&messages, &["dead-lettered by sqlite", "rejected:"]);
    assert_controls_are_escaped(&messages);
    assert_controls_are_escaped(&fixture.run_expecting_failure(&format!("import absent{file_name}")));

    for action in ["list", "list --json", "show", "show --json"] {
        assert_controls_are_escaped(&run_on_terminal(&fixture, &format!("dead-letters {action}")));
    }
    let dead_letter = fixture.run_json_lines("dead-letters show --json").remove(0);
    assert_eq!(dead_letter["content"]["event"]["entity"]["other"]["value"], CONTROL_TEXT);
}
