//! The HTTP client shared by the sinks whose stores have an HTTP API.

use std::{fmt, path::Path, time::Duration};

use anyhow::{Context, ensure};
use bytes::Bytes;
use reqwest::{
    Certificate, Client, RequestBuilder, StatusCode, Url,
    header::{HeaderMap, HeaderValue, LOCATION},
    redirect::Policy,
};

/// Builds a client that sends `token`, a header name and value, with every request. It follows no redirects, which
/// could disclose the token.
///
/// With `tls`, it trusts the certificates in the PEM file `ssl_ca`, or the system's if `ssl_ca` is `None`.
pub fn build_client(tls: bool, ssl_ca: Option<&Path>, token: Option<(&'static str, &str)>) -> anyhow::Result<Client> {
    let mut headers = HeaderMap::new();
    if let Some((header, token)) = token {
        let mut value =
            HeaderValue::from_str(token).context("the token contains a character that is invalid in an HTTP header")?;
        value.set_sensitive(true);
        headers.insert(header, value);
    }
    let builder = Client::builder()
        .user_agent(concat!("albireo/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(Policy::none())
        .connect_timeout(Duration::from_secs(5))
        .timeout(Duration::from_secs(120));
    let builder = match ssl_ca {
        Some(file) => {
            ensure!(tls, "ssl_ca is set, but the URL scheme uses no TLS");
            builder.tls_certs_only(load_certificates(file).with_context(|| format!("in ssl_ca {}", file.display()))?)
        }
        None if tls => builder,
        // Avoids loading the system's certificates, which a minimal container image may lack.
        None => builder.tls_certs_only([]),
    };
    Ok(builder.build()?)
}

fn load_certificates(file: &Path) -> anyhow::Result<Vec<Certificate>> {
    let certificates = Certificate::from_pem_bundle(&std::fs::read(file)?)?;
    ensure!(!certificates.is_empty(), "the file contains no PEM certificate");
    Ok(certificates)
}

/// Parses `address`, which has the form `host[:port][/path]`, into a base URL.
pub fn parse_server_url(tls: bool, address: &str) -> anyhow::Result<Url> {
    ensure!(!address.is_empty() && !address.starts_with('/'), "the URL names no host");
    let scheme = if tls { "https" } else { "http" };
    Url::parse(&format!("{scheme}://{address}")).with_context(|| format!("{address:?} is not a host and port"))
}

/// A response whose body has been read into memory.
pub struct BufferedResponse {
    pub status: StatusCode,
    pub location: Option<Url>,
    pub body: Bytes,
}

/// Sends `request` and buffers the response. An error contains only the URL's authority, because the query can contain
/// a delegation token.
pub async fn send(request: RequestBuilder) -> anyhow::Result<BufferedResponse> {
    let (client, request) = request.build_split();
    let request = request.map_err(reqwest::Error::without_url)?;
    let url = request.url().clone();
    let buffered = async {
        let response = client.execute(request).await?;
        let location = response.headers().get(LOCATION).and_then(|target| url.join(target.to_str().ok()?).ok());
        Ok(BufferedResponse { status: response.status(), location, body: response.bytes().await? })
    };
    buffered.await.map_err(reqwest::Error::without_url).with_context(|| format!("no response from {}", url.authority()))
}

/// Formats the status and the first 300 bytes of the body on one line.
impl fmt::Display for BufferedResponse {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.status)?;
        // A redirect's body repeats its target URL, including the query.
        let excerpt_length = if self.status.is_redirection() { 0 } else { self.body.len().min(300) };
        String::from_utf8_lossy(&self.body[..excerpt_length])
            .split_whitespace()
            .try_for_each(|word| write!(formatter, " {word}"))
    }
}
