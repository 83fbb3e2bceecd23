//! An HTTP stub of a store, for fault injection.

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinSet};

/// Listens on an ephemeral port of 127.0.0.1 until it is dropped.
pub struct Stub {
    pub address: SocketAddr,
    _server: JoinSet<()>,
}

impl Stub {
    /// Buffers the body of each request and responds with the result of `handler`.
    pub async fn start<F>(handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, handler) = (listener.local_addr().unwrap(), Arc::new(handler));
        let service = service_fn(move |request: Request<Incoming>| {
            let handler = handler.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await?.to_bytes();
                Ok::<_, hyper::Error>(handler(Request::from_parts(head, body)).await.map(Full::new))
            }
        });
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        Self { address, _server: server }
    }
}

pub fn build_response(status: u16, body: impl Into<Bytes>) -> Response<Bytes> {
    Response::builder().status(status).body(body.into()).unwrap()
}

/// Forwards `request` to `server` (`host:port`) and returns the response. Redirects are not followed.
pub async fn forward_request(request: Request<Bytes>, server: &str) -> Response<Bytes> {
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::HOST);
    let upstream_request =
        build_client().request(head.method, format!("http://{server}{}", head.uri)).headers(head.headers).body(body);
    let upstream = upstream_request.send().await.unwrap();
    let (status, mut headers) = (upstream.status().as_u16(), upstream.headers().clone());
    headers.remove(header::TRANSFER_ENCODING);
    let mut response = build_response(status, upstream.bytes().await.unwrap());
    *response.headers_mut() = headers;
    response
}

/// Builds a client for local servers, which uses no proxy and follows no redirect.
pub fn build_client() -> reqwest::Client {
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // The default TCP user timeout would abort a large request whose body the server leaves unread for 30 seconds.
    builder.tcp_user_timeout(None).tls_certs_only([]).build().unwrap()
}
