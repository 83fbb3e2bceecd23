//! A minimal HTTP client. It shares the CPU with the system under test, so its overhead must be low.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use itertools::Itertools;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::Workload;
use crate::TestNotification;

/// Sends `count` requests to `port` on loopback, cycling through `notifications`. Returns the sorted latencies.
pub async fn send_notifications(
    port: u16,
    notifications: &[TestNotification],
    count: usize,
    workload: &Workload,
) -> Vec<Duration> {
    let (requests, next_index) =
        (Arc::new(notifications.iter().map(serialise_request).collect_vec()), Arc::new(AtomicUsize::new(0)));
    let reconnect = workload.reconnect;
    let spawn_client = |_| {
        let (requests, next_index) = (requests.clone(), next_index.clone());
        tokio::spawn(async move {
            let (mut latencies, mut idle_stream, mut buffer) = (Vec::new(), None, Vec::with_capacity(1024));
            while let Some(index) = Some(next_index.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count) {
                let started = Instant::now();
                let mut stream = match idle_stream.take() {
                    Some(stream) => stream,
                    None => TcpStream::connect(("127.0.0.1", port)).await.unwrap(),
                };
                stream.write_all(&requests[index % requests.len()]).await.unwrap();
                read_response(&mut stream, &mut buffer).await;
                latencies.push(started.elapsed());
                idle_stream = (!reconnect).then_some(stream);
            }
            latencies
        })
    };
    let clients = futures::future::try_join_all((0..workload.connections).map(spawn_client)).await.unwrap();
    clients.into_iter().flatten().sorted_unstable().collect()
}

fn serialise_request(TestNotification { headers, body, .. }: &TestNotification) -> Vec<u8> {
    let headers = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).join("");
    format!("POST /notify HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// Expects status 200 with an empty body, which every measured connector returns.
async fn read_response(stream: &mut TcpStream, buffer: &mut Vec<u8>) {
    buffer.clear();
    let is_chunked = |head: &[u8]| head.windows(7).any(|window| window == b"chunked");
    while !buffer.ends_with(if is_chunked(buffer) { b"\r\n0\r\n\r\n" } else { b"\r\n\r\n" }) {
        let is_open = stream.read_buf(buffer).await.unwrap() > 0;
        let is_ok = buffer.len() < 12 || buffer.starts_with(b"HTTP/1.1 200");
        assert!(is_open && is_ok, "expected status 200, received: {}", String::from_utf8_lossy(buffer));
    }
}
