//! Decodes text files and streams, and reads the process's environment.

use std::{io::Read, path::Path};

use anyhow::Context;

/// Reads `file` as UTF-8, or in the encoding of its byte order mark.
pub fn read_text(file: &Path) -> anyhow::Result<String> {
    let read = || {
        let mut text = String::new();
        decode_bom(std::fs::File::open(file)?).read_to_string(&mut text).map(|_| text)
    };
    read().with_context(|| format!("cannot read {}", file.display()))
}

/// Strips a byte order mark, and transcodes UTF-16 that has one to UTF-8. Other input passes unchanged.
pub fn decode_bom(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Returns the environment variables whose name and value are UTF-8. `std::env::vars` panics on any other.
pub fn get_environment_variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}
