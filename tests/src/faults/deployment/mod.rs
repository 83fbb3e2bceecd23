//! The interface of a fault scenario to `albireo serve` and to the Lambda stack.

mod lambda;
mod serve;

use std::time::Duration;

use albireo_core::dead_letter::DeadLetter;

pub use self::{lambda::Lambda, serve::Serve};
use super::{load_generator::LoadGenerator, stores::Login};

/// A gateway, a queue and one sink.
#[expect(async_fn_in_trait, reason = "scenarios are not spawned, so the futures need not be Send")]
pub trait Deployment {
    const NAME: &str;
    /// The delay between two notifications of one sender.
    const SEND_INTERVAL: Duration;

    /// Creates a deployment that will listen on `port`. No sink runs until [`Deployment::start`].
    fn new(port: u16) -> Self;

    /// The port of the deployment's MiniStack, the only instance that has the sink's IAM role.
    fn emulator_port(&self) -> Option<u16> {
        None
    }

    /// Starts the sink named `sink`, and returns a generator that sends to the gateway.
    async fn start(&mut self, sink: &str, login: Login) -> LoadGenerator;

    /// The IAM role under which the sink runs.
    fn get_role(&self) -> Option<String> {
        None
    }

    /// Sends SIGKILL to every Albireo process, and restarts it.
    async fn kill(&mut self);

    /// Shuts every Albireo process down gracefully, and restarts it.
    async fn stop(&mut self);

    /// Returns the sink's counter `name`, which may reset to zero after `kill` or `stop`.
    async fn get_counter(&self, name: &str) -> f64;

    /// Waits until the queue is empty.
    async fn wait_until_drained(&self);

    fn list_dead_letters(&self) -> Vec<DeadLetter>;

    /// Returns the log of all processes so far.
    fn read_log(&self) -> String;
}
