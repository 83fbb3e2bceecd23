//! A fault-injecting TCP proxy between a sink and its store.

use std::{io, net::SocketAddr, sync::Arc};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{oneshot, watch},
    task::JoinSet,
};

/// Listens on a free port of 127.0.0.1 until it is dropped.
pub struct Proxy {
    pub address: SocketAddr,
    controls: Arc<Controls>,
    _servers: JoinSet<()>,
}

#[derive(Default)]
struct Controls {
    /// Pairs of a store port and the proxy port that forwards to it.
    routes: Vec<[u16; 2]>,
    /// A change closes all open connections.
    disconnect: watch::Sender<()>,
    /// A change permanently stops forwarding on all open connections.
    blackhole: watch::Sender<()>,
    stalled: watch::Sender<bool>,
    interceptor: Mutex<Option<ReplyInterceptor>>,
    corruption_pattern: Mutex<Option<&'static str>>,
}

struct ReplyInterceptor {
    request_pattern: &'static str,
    triggered: oneshot::Sender<WithheldReply>,
}

/// A reply that the sink is waiting for. Dropping it closes the connection.
pub struct WithheldReply {
    _release: oneshot::Sender<()>,
}

impl Proxy {
    /// Starts a proxy for `port` on 127.0.0.1.
    pub async fn start(port: u16) -> Self {
        Self::start_for_ports(&[port]).await
    }

    /// Starts a proxy for all `ports` of a store. Addresses in replies that refer to one of them are rewritten to the
    /// proxy's.
    pub async fn start_for_ports(ports: &[u16]) -> Self {
        let (mut listeners, mut routes) = (Vec::new(), Vec::new());
        for port in ports {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            routes.push([*port, listener.local_addr().unwrap().port()]);
            listeners.push((listener, *port));
        }
        let address = listeners[0].0.local_addr().unwrap();
        let (controls, mut servers) = (Arc::new(Controls { routes, ..Controls::default() }), JoinSet::new());
        for (listener, port) in listeners {
            let controls = controls.clone();
            servers.spawn(async move {
                let mut connections = JoinSet::new();
                while let Ok((client, _)) = listener.accept().await {
                    connections.spawn(controls.clone().relay(client, port));
                }
            });
        }
        Self { address, controls, _servers: servers }
    }

    /// Returns `url` with the store's address replaced by the proxy's.
    pub fn rewrite_url(&self, url: &str) -> String {
        let mut url = url.as_bytes().to_vec();
        self.controls.rewrite_addresses(&mut url);
        String::from_utf8(url).unwrap()
    }

    /// Closes all open connections.
    pub fn disconnect_all(&self) {
        self.controls.disconnect.send_replace(());
    }

    /// Stops forwarding on all open connections without closing them, like a firewall that has lost their state.
    pub fn blackhole(&self) {
        self.controls.blackhole.send_replace(());
    }

    /// No data is forwarded while `stalled` is true.
    pub fn set_stalled(&self, stalled: bool) {
        self.controls.stalled.send_replace(stalled);
    }

    /// Corrupts one byte of `pattern` in the next request that contains it.
    pub fn corrupt_next_request(&self, pattern: &'static str) {
        *self.controls.corruption_pattern.lock() = Some(pattern);
    }

    pub fn has_corrupted_request(&self) -> bool {
        self.controls.corruption_pattern.lock().is_none()
    }

    /// Forwards the next request that contains `request_pattern` to the store, and withholds the reply from the sink.
    pub async fn withhold_reply(&self, request_pattern: &'static str) -> WithheldReply {
        loop {
            let (triggered, reply_receiver) = oneshot::channel();
            *self.controls.interceptor.lock() = Some(ReplyInterceptor { request_pattern, triggered });
            // The sink may close the connection before the reply arrives.
            if let Ok(withheld) = reply_receiver.await {
                return withheld;
            }
        }
    }
}

impl Controls {
    /// Rewrites the store's addresses, both as text and in Kafka's binary encoding. All ports have five digits, so the
    /// length is unchanged.
    fn rewrite_addresses(&self, bytes: &mut [u8]) {
        const HOST: &[u8] = b"127.0.0.1";
        let encoders: [fn(u16) -> Vec<u8>; 2] =
            [|port| format!(":{port}").into(), |port| u32::from(port).to_be_bytes().into()];
        for host_index in bytes.windows(HOST.len()).positions(|window| window == HOST).collect_vec() {
            let remainder = &mut bytes[host_index + HOST.len()..];
            let mut pairs = self.routes.iter().cartesian_product(encoders).map(|(ports, encode)| ports.map(encode));
            if let Some([old, new]) = pairs.find(|[old, _]| remainder.starts_with(old)) {
                remainder[..old.len()].copy_from_slice(&new);
            }
        }
    }

    fn corrupt_request(&self, bytes: &mut [u8]) {
        let mut pattern = self.corruption_pattern.lock();
        if let Some(index) =
            pattern.and_then(|pattern| bytes.windows(pattern.len()).position(|window| window == pattern.as_bytes()))
        {
            (bytes[index], *pattern) = (!bytes[index], None);
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream, port: u16) -> io::Result<()> {
        let (mut disconnect, mut blackhole) = (self.disconnect.subscribe(), self.blackhole.subscribe());
        let mut store = TcpStream::connect(("127.0.0.1", port)).await?;
        client.set_nodelay(true).and(store.set_nodelay(true))?;
        tokio::select! {
            result = self.forward(&mut client, &mut store) => result,
            _ = disconnect.changed() => Ok(()),
            _ = blackhole.changed() => std::future::pending().await,
        }
    }

    async fn forward(&self, client: &mut TcpStream, store: &mut TcpStream) -> io::Result<()> {
        let (mut request, mut reply, mut active_interceptor) =
            (vec![0; 64 << 10], vec![0; 64 << 10], None::<ReplyInterceptor>);
        loop {
            let (bytes, target) = tokio::select! {
                read = client.read(&mut request) => {
                    let bytes = &mut request[..read?];
                    self.corrupt_request(bytes);
                    let matches_request = |interceptor: &mut ReplyInterceptor| String::from_utf8_lossy(bytes).contains(interceptor.request_pattern);
                    active_interceptor = active_interceptor.or_else(|| self.interceptor.lock().take_if(matches_request));
                    (&*bytes, &mut *store)
                }
                read = store.read(&mut reply) => {
                    if let Some(interceptor) = active_interceptor {
                        let (_release, released) = oneshot::channel();
                        _ = interceptor.triggered.send(WithheldReply { _release });
                        _ = released.await;
                        return Ok(());
                    }
                    let bytes = &mut reply[..read?];
                    self.rewrite_addresses(bytes);
                    (&*bytes, &mut *client)
                }
            };
            if bytes.is_empty() {
                return Ok(());
            }
            _ = self.stalled.subscribe().wait_for(|stalled| !stalled).await;
            target.write_all(bytes).await?;
        }
    }
}
