//! Decompresses request bodies, up to [`MAX_BODY_BYTES`].

use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;
use http::StatusCode;

use super::limits::MAX_BODY_BYTES;
use crate::request_error::RequestError;

/// No JSON text starts with these bytes. They are more reliable than `Content-Encoding`, which dead letters do not
/// store, and which a proxy may keep after it has decompressed the body.
const MAGIC_BYTES: [u8; 2] = [0x1f, 0x8b];

/// A valid gzip body whose decompressed size is within the limit.
pub(crate) struct GzipBody<'a> {
    compressed: &'a [u8],
    /// In bytes, after decompression.
    pub size: usize,
}

impl<'a> GzipBody<'a> {
    /// Validates and measures `body` without buffering its content. Returns `None` if it is not gzip.
    pub fn detect(body: &'a [u8]) -> Result<Option<Self>, RequestError> {
        if !body.starts_with(&MAGIC_BYTES) {
            return Ok(None);
        }
        let mut decoder = MultiGzDecoder::new(body).take(MAX_BODY_BYTES as u64 + 1);
        match io::copy(&mut decoder, &mut io::sink()).map(|size| size as usize) {
            Ok(size @ ..=MAX_BODY_BYTES) => Ok(Some(Self { compressed: body, size })),
            Ok(_) => Err(RequestError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body may have {MAX_BODY_BYTES} bytes (16 MiB) at most, but this one decompresses to more"),
            )),
            Err(error) => Err(RequestError::bad_request(format!("the body is not valid gzip: {error}"))),
        }
    }

    pub fn decompress(&self) -> Vec<u8> {
        let mut body = vec![0; self.size];
        MultiGzDecoder::new(self.compressed).read_exact(&mut body).expect("detect has decompressed the same bytes");
        body
    }
}
