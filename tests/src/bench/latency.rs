//! Simulates network latency to a store.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{Instant, sleep_until},
};

/// Starts a loopback relay that delays the store's replies by `delay`, and returns `url` rewritten to use it.
pub async fn add_latency(url: &str, delay: Duration) -> String {
    let (prefix, remainder) = url.split_once("127.0.0.1:").expect("the store's URL must contain 127.0.0.1:<port>");
    let (port, suffix) = remainder.split_at(remainder.find(|c: char| !c.is_ascii_digit()).unwrap_or(remainder.len()));
    let (port, listener) = (port.parse().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("{prefix}{}{suffix}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, port, delay));
        }
    });
    url
}

async fn relay(mut client: TcpStream, port: u16, delay: Duration) -> std::io::Result<()> {
    let mut store = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(store.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_store)) = (client.split(), store.split());
    let (delay_sender, mut delay_receiver) = mpsc::unbounded_channel();
    let read_replies = async {
        let mut bytes = Vec::new();
        while replies.read_buf(&mut bytes).await? > 0 {
            _ = delay_sender
                .send((Instant::now() + delay, std::mem::replace(&mut bytes, Vec::with_capacity(16 << 10))));
        }
        Ok(())
    };
    let write_replies = async {
        while let Some((deadline, bytes)) = delay_receiver.recv().await {
            sleep_until(deadline).await;
            to_client.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = copy(&mut requests, &mut to_store) => result.map(drop),
        result = read_replies => result,
        result = write_replies => result,
    }
}
