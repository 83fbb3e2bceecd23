//! The CloudFormation stack, deployed to a dedicated MiniStack.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    time::Duration,
};

use albireo_core::dead_letter::DeadLetter;
use aws_sdk_sqs::types::QueueAttributeName::VisibilityTimeout;
use http::header::{AUTHORIZATION, HOST};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::task::block_in_place;

use super::{Deployment, LoadGenerator, Login};
use crate::{
    aws::stack::DeployedStack,
    faults::monitor::wait_for_empty_backlog,
    process::run_json_lines,
    servers::{self, DedicatedServer},
};

/// Replaces the template's six minutes, so that a killed function's messages are redelivered soon. It is shorter than
/// the function's timeout, so a slow delivery can overlap with a redelivery of the same events.
const VISIBILITY_TIMEOUT_SECONDS: &str = "15";

pub struct Lambda {
    stack: DeployedStack,
    ministack: DedicatedServer,
    sink: String,
    metric_reader: Mutex<MetricLogReader>,
}

/// Sums the metrics that the sink function prints. It reads MiniStack's log file, which is cheaper to poll than the
/// API.
struct MetricLogReader {
    log: BufReader<File>,
    line: Vec<u8>,
    sums: HashMap<String, f64>,
}

impl MetricLogReader {
    fn read_sum(&mut self, name: &str) -> f64 {
        while self.log.read_until(b'\n', &mut self.line).unwrap() > 0 && self.line.ends_with(b"\n") {
            let fields: Map<String, Value> =
                serde_json::from_slice(&std::mem::take(&mut self.line)).unwrap_or_default();
            for (name, values) in fields {
                *self.sums.entry(name).or_default() += values[0].as_f64().unwrap_or_default();
            }
        }
        self.sums.get(name).copied().unwrap_or_default()
    }
}

impl Deployment for Lambda {
    const NAME: &str = "Lambda";
    const SEND_INTERVAL: Duration = Duration::from_millis(250);

    fn new(port: u16) -> Self {
        let ministack = DedicatedServer::start("ministack", port);
        let log =
            BufReader::new(File::open(servers::get_file_path(&format!("ministack-{port}/ministack.log"))).unwrap());
        let metric_reader = Mutex::new(MetricLogReader { log, line: Vec::new(), sums: HashMap::new() });
        Self { stack: DeployedStack::new(port), ministack, sink: String::new(), metric_reader }
    }

    fn emulator_port(&self) -> Option<u16> {
        Some(self.ministack.port)
    }

    async fn start(&mut self, sink: &str, login: Login) -> LoadGenerator {
        self.sink = sink.into();
        let parameters = self.stack.prepare_parameters(&login.url).await;
        block_in_place(|| self.stack.deploy(&[], &parameters.iter().map(String::as_str).collect_vec()));
        let queue = self.stack.sqs.set_queue_attributes().queue_url(self.stack.get_output(&format!("{sink}Queue")));
        queue.attributes(VisibilityTimeout, VISIBILITY_TIMEOUT_SECONDS).send().await.unwrap();
        let generator = LoadGenerator::new(&format!("http://127.0.0.1:{}", self.ministack.port));
        generator
            .with_header(HOST, self.stack.get_host())
            .with_header(AUTHORIZATION, &format!("Bearer {}", self.stack.token))
    }

    fn get_role(&self) -> Option<String> {
        let function = format!("{}-sink-{}", self.stack.name, self.sink);
        let settings = self.stack.run_cli(&["lambda", "get-function-configuration", "--function-name", &function]);
        settings["Role"].as_str().unwrap().rsplit('/').next().map(Into::into)
    }

    async fn kill(&mut self) {
        block_in_place(|| servers::run_script(&["kill-functions", "--port", &self.ministack.port.to_string()]));
    }

    /// Lambda sends no shutdown signal to a function that has no extension.
    async fn stop(&mut self) {
        self.kill().await;
    }

    async fn get_counter(&self, name: &str) -> f64 {
        self.metric_reader.lock().read_sum(name)
    }

    async fn wait_until_drained(&self) {
        wait_for_empty_backlog(async || self.stack.count_messages(&self.sink).await as f64).await;
    }

    fn list_dead_letters(&self) -> Vec<DeadLetter> {
        run_json_lines(&mut self.stack.build_dead_letters_command(&["show", "--json"]))
    }

    /// Omits the metric lines and the gateway's `accepted` lines.
    fn read_log(&self) -> String {
        let is_routine = |line: &String| line.contains(r#""_aws":"#) || line.contains(r#""message":"accepted""#);
        self.stack.read_log().into_iter().filter(|line| !is_routine(line)).join("\n")
    }
}
