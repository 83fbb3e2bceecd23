//! Controls the test servers through `scripts/servers`.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Runs `scripts/servers` with `arguments` and returns its standard output.
pub fn run_script(arguments: &[&str]) -> String {
    let output = Command::new(get_repository_root().join("scripts/servers")).args(arguments).output().unwrap();
    assert!(output.status.success(), "scripts/servers {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the path of a file that the servers generate for clients, such as `tls/ca.pem`.
pub fn get_file_path(name: &str) -> PathBuf {
    Path::new(run_script(&["dir"]).trim()).join(name)
}

/// A server exclusive to one test, which may stop it. It starts empty, and its data is deleted on drop.
pub struct DedicatedServer {
    name: &'static str,
    pub port: u16,
}

impl DedicatedServer {
    /// The server may also use the nine ports after `port`.
    pub fn start(name: &'static str, port: u16) -> Self {
        let server = Self { name, port };
        server.command("wipe");
        server.command("start");
        server
    }

    /// Runs `subcommand` on this server: `start`, `stop`, `kill`, `restart` or `wipe`.
    pub fn command(&self, subcommand: &str) {
        run_script(&[subcommand, self.name, "--port", &self.port.to_string()]);
    }
}

impl Drop for DedicatedServer {
    fn drop(&mut self) {
        self.command("wipe");
    }
}
