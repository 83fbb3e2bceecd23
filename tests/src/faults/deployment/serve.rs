//! `albireo serve`, with its spool.

use std::{process::Command, sync::Arc, time::Duration};

use albireo_core::dead_letter::DeadLetter;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::{Deployment, LoadGenerator, Login};
use crate::{
    faults::{build_serve_command, monitor},
    process::Server,
};

pub struct Serve {
    server: Option<Server>,
    command: Option<Command>,
    port: u16,
    directory: TempDir,
    sink: String,
    /// The logs of the current server and of all earlier ones.
    logs: Vec<Arc<Mutex<String>>>,
}

impl Serve {
    fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    /// Passes the running server, if any, to `terminate`, and starts a new one.
    fn restart_server(&mut self, terminate: impl FnOnce(Server)) {
        block_in_place(|| {
            if let Some(server) = self.server.take() {
                terminate(server);
            }
            let server = self.server.insert(Server::spawn(self.command.as_mut().unwrap()));
            self.logs.push(server.stderr.clone());
        });
    }
}

impl Deployment for Serve {
    const NAME: &str = "serve";
    const SEND_INTERVAL: Duration = Duration::from_millis(40);

    fn new(port: u16) -> Self {
        let directory = TempDir::new().unwrap();
        Self { server: None, command: None, port, directory, sink: String::new(), logs: Vec::new() }
    }

    async fn start(&mut self, sink: &str, login: Login) -> LoadGenerator {
        self.sink = sink.into();
        self.command.insert(build_serve_command(self.directory.path(), self.port, &[&login.url])).envs(login.variables);
        self.restart_server(drop);
        LoadGenerator::new(&self.server().url)
    }

    async fn kill(&mut self) {
        self.restart_server(drop);
    }

    async fn stop(&mut self) {
        self.restart_server(|server| assert!(server.stop().success()));
    }

    async fn get_counter(&self, name: &str) -> f64 {
        monitor::find_metric(self.server(), name, &[]).await.unwrap_or(0.0)
    }

    async fn wait_until_drained(&self) {
        monitor::wait_until_drained(self.server(), &self.sink).await;
    }

    fn list_dead_letters(&self) -> Vec<DeadLetter> {
        monitor::list_dead_letters(self.directory.path())
    }

    fn read_log(&self) -> String {
        self.logs.iter().map(|log| log.lock().clone()).collect()
    }
}
