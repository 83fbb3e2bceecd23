//! Runs a function binary against a fake of the Lambda runtime API.

use std::{
    process::Child,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, Request, Response};
use jiff::Timestamp;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::sync::{Mutex, mpsc};

use super::{build_command, fake::FakeAws, payload::read_local_variable};
use crate::{
    process::find_binary,
    stores::dynamodb::get_emulator_address,
    stub::{Stub, build_response},
};

/// A running function process, which gets SIGKILL on drop.
pub struct Function {
    child: Child,
    /// When the process was started.
    pub started: Instant,
    /// The timeout of each invocation.
    pub timeout: Duration,
    invocations: mpsc::UnboundedSender<(Bytes, Duration)>,
    responses: mpsc::UnboundedReceiver<Bytes>,
    log: NamedTempFile,
    _runtime: Stub,
}

impl Function {
    /// Starts the gateway with one queue for each of `sinks`. A queue's URL is its sink's name.
    pub async fn start_gateway(aws: &FakeAws, sinks: &[&str]) -> Self {
        let urls: String = sinks.iter().map(|sink| format!("{sink}: ")).collect();
        let queues = sinks.iter().map(|sink| (format!("{sink}Queue"), sink.to_string()));
        let settings = [("ALBIREO_SINK".into(), urls), ("ALBIREO_TOKEN".into(), read_local_variable("ALBIREO_TOKEN"))];
        Self::start("gateway", aws, queues.chain(settings)).await
    }

    pub async fn start_sink(aws: &FakeAws, kind: &str, url: &str) -> Self {
        let mut variables = vec![("ALBIREO_SINK".into(), url.into()), ("queue".into(), kind.into())];
        if kind == "dynamodb" {
            variables.push(("AWS_ENDPOINT_URL_DYNAMODB".into(), format!("http://{}", get_emulator_address())));
        }
        Self::start(&format!("sink-{kind}"), aws, variables).await
    }

    pub async fn start(name: &str, aws: &FakeAws, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let ((invocations, invocation_receiver), (response_sender, responses)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let invocation_receiver = Arc::new(Mutex::new(invocation_receiver));
        let runtime = Stub::start(move |request| {
            handle_runtime_request(request, invocation_receiver.clone(), response_sender.clone())
        })
        .await;
        let log = NamedTempFile::new().unwrap();
        let mut command = build_command(find_binary(name), aws.port());
        command.env("AWS_LAMBDA_RUNTIME_API", runtime.address.to_string()).env("AWS_LAMBDA_FUNCTION_NAME", name);
        command.env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "256").env("AWS_LAMBDA_FUNCTION_VERSION", "1");
        command.env("bucket", "bucket").envs(variables).stdout(log.reopen().unwrap());
        let (started, timeout) = (Instant::now(), Duration::from_secs(60));
        Self { child: command.spawn().unwrap(), started, timeout, invocations, responses, log, _runtime: runtime }
    }

    /// Invokes the function, and returns its response or error.
    pub async fn invoke(&mut self, payload: &Value) -> Value {
        self.invoke_timed(payload).await.0
    }

    /// Like [`Function::invoke`], but also returns the invocation's duration.
    pub async fn invoke_timed(&mut self, payload: &Value) -> (Value, Duration) {
        let payload = payload.to_string().into();
        let invoked_at = Instant::now();
        self.invocations.send((payload, self.timeout)).unwrap();
        loop {
            if let Ok(response) = tokio::time::timeout(Duration::from_secs(1), self.responses.recv()).await {
                return (serde_json::from_slice(&response.unwrap()).unwrap(), invoked_at.elapsed());
            }
            let is_running = self.child.try_wait().unwrap().is_none();
            assert!(
                is_running && invoked_at.elapsed() < Duration::from_secs(120),
                "the function exited or timed out without a response: {:.4000}",
                self.read_log()
            );
        }
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// Returns the peak resident set size.
    pub fn get_peak_memory_bytes(&self) -> u64 {
        crate::usage::get_memory_bytes(self.child.id(), "VmHWM")
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

async fn handle_runtime_request(
    request: Request<Bytes>,
    invocation_receiver: Arc<Mutex<mpsc::UnboundedReceiver<(Bytes, Duration)>>>,
    response_sender: mpsc::UnboundedSender<Bytes>,
) -> Response<Bytes> {
    if request.method() == Method::POST {
        _ = response_sender.send(request.into_body());
        return build_response(202, "");
    }
    let Some((payload, timeout)) = invocation_receiver.lock().await.recv().await else {
        return build_response(500, "");
    };
    let next_invocation = Response::builder().header("lambda-runtime-aws-request-id", "1");
    next_invocation
        .header("lambda-runtime-deadline-ms", (Timestamp::now() + timeout).as_millisecond())
        .body(payload)
        .unwrap()
}
