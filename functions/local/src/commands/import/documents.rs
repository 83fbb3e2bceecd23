//! Splits a stream into JSON objects: one per line, multi-line, concatenated, or the elements of an array.

use std::io::{self, Read};

use albireo_core::notification::MAX_BODY_BYTES;
use serde::de::IgnoredAny;

/// In bytes. It exceeds `MAX_BODY` because a body encoded as a JSON string is longer by its escapes.
const MAX_DOCUMENT_SIZE: usize = 4 * MAX_BODY_BYTES;
const READ_SIZE: usize = 1 << 20;

pub struct Document<'a> {
    /// The line on which it starts.
    pub line: u64,
    /// Its text, or the reason why this range of the input is not an object.
    pub text: Result<&'a [u8], String>,
}

pub struct DocumentReader<R> {
    input: R,
    buffer: Vec<u8>,
    /// The index of the first unread byte in `buffer`. `line` and `column` are its position in the input.
    offset: usize,
    line: u64,
    column: usize,
    /// Whether the reader is inside a top-level array.
    in_array: bool,
}

impl<R: Read> DocumentReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), offset: 0, line: 1, column: 0, in_array: false }
    }

    pub fn read_document(&mut self) -> io::Result<Option<Document<'_>>> {
        let first_byte = self.skip_separators()?;
        let (line, column) = (self.line, self.column);
        let message = match first_byte {
            None if self.in_array => "the input ends inside an array, so it is truncated".into(),
            None => return Ok(None),
            Some(b'{') => match self.measure_object()? {
                Ok(length) => return Ok(Some(Document { line, text: Ok(self.advance(length)) })),
                Err(message) => match self.skip_to_object(column)? {
                    last_line if last_line > line => format!("{message}; lines {line} to {last_line} are skipped"),
                    _ if self.in_array => format!("{message}; the rest of the line is skipped"),
                    _ => message,
                },
            },
            Some(other) => {
                self.skip_while(|byte| byte != b'\n')?;
                format!("a notification starts with {{, but this starts with '{}'", other.escape_ascii())
            }
        };
        self.in_array = false;
        Ok(Some(Document { line, text: Err(message) }))
    }

    /// Returns the first byte that is neither whitespace nor array punctuation.
    fn skip_separators(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.skip_while(|byte| byte.is_ascii_whitespace() || byte == b',')? {
                Some(bracket @ (b'[' | b']')) => {
                    self.in_array = bracket == b'[';
                    self.advance(1);
                }
                // Concatenated files keep their byte order marks.
                Some(0xEF) if self.buffer[self.offset..].starts_with("\u{feff}".as_bytes()) => self.offset += 3,
                other => return Ok(other),
            }
        }
    }

    /// Returns the length in bytes of the object that starts at `offset`.
    fn measure_object(&mut self) -> io::Result<Result<usize, String>> {
        loop {
            let unread = &self.buffer[self.offset..];
            // A number truncated after `-`, `.` or `e` would be reported as a syntax error instead of EOF.
            let complete_length = unread.iter().rposition(|byte| !b"+-.eE".contains(byte)).map_or(0, |last| last + 1);
            let mut values = serde_json::Deserializer::from_slice(&unread[..complete_length]).into_iter::<IgnoredAny>();
            let Some(Err(error)) = values.next() else { return Ok(Ok(values.byte_offset())) };
            if error.is_eof() && unread.len() > MAX_DOCUMENT_SIZE {
                return Ok(Err(format!("a notification may have {MAX_BODY_BYTES} bytes (16 MiB) at most")));
            }
            if !error.is_eof() || !self.fill_buffer()? {
                let message = error.to_string();
                let cause = message.split(" at line ").next().unwrap_or_default();
                let line = self.line + error.line() as u64 - 1;
                let column = error.column() + if line == self.line { self.column } else { 0 };
                return Ok(Err(format!("not JSON: {cause} at line {line} column {column}")));
            }
        }
    }

    /// Skips to a line that opens an object at a column of at most `indent`. Returns the last non-blank line skipped.
    fn skip_to_object(&mut self, indent: usize) -> io::Result<u64> {
        loop {
            self.skip_while(|byte| byte != b'\n')?;
            let last_line = self.line;
            let next_byte = self.skip_while(|byte| byte.is_ascii_whitespace())?;
            if next_byte.is_none_or(|byte| byte == b'{' && self.column <= indent) {
                return Ok(last_line);
            }
        }
    }

    /// Returns the first byte that fails `should_skip`, or `None` at the end of the input.
    fn skip_while(&mut self, should_skip: impl Fn(u8) -> bool) -> io::Result<Option<u8>> {
        loop {
            self.advance(self.buffer[self.offset..].iter().take_while(|byte| should_skip(**byte)).count());
            if self.offset < self.buffer.len() || !self.fill_buffer()? {
                return Ok(self.buffer.get(self.offset).copied());
            }
        }
    }

    fn advance(&mut self, length: usize) -> &[u8] {
        let consumed = &self.buffer[self.offset..self.offset + length];
        self.offset += length;
        self.line += memchr::memchr_iter(b'\n', consumed).count() as u64;
        self.column = memchr::memrchr(b'\n', consumed).map_or(self.column + length, |offset| length - offset - 1);
        consumed
    }

    /// At least doubles the unread bytes, so that a long object is parsed only a few times. Returns `false` at EOF.
    fn fill_buffer(&mut self) -> io::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.offset));
        let read_size = self.buffer.len().max(READ_SIZE) as u64;
        Ok(self.input.by_ref().take(read_size).read_to_end(&mut self.buffer)? > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_is_read_across_any_buffer_boundary() {
        let object = r#"{"a":[-1.5e+3,2E-1,true,null,"é\u00e9\n"]}"#;
        for split_offset in 0..object.len() {
            let input =
                format!(r#"{{"pad":"{}"}}{object}"#, "x".repeat(READ_SIZE - split_offset - r#"{"pad":""}"#.len()));
            let mut documents = DocumentReader::new(input.as_bytes());
            assert!(documents.read_document().unwrap().unwrap().text.is_ok());
            assert_eq!(
                documents.read_document().unwrap().unwrap().text,
                Ok(object.as_bytes()),
                "split at {split_offset}"
            );
        }
    }
}
