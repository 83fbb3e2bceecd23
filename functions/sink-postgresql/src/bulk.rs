//! Encodes rows in the text format of `COPY`.

use albireo_sql::{Result, RowSource, SqlValue};

/// A chunk ends with the row that brings it to this number of bytes.
const CHUNK_SIZE: usize = 64 << 10;

/// Replaces the content of `chunk` with the next rows. Returns `false` if `rows` is exhausted.
pub fn encode_next_chunk(rows: &mut dyn RowSource, shared_column_count: usize, chunk: &mut Vec<u8>) -> Result<bool> {
    chunk.clear();
    // The bytes in `chunk` that encode the previous row's shared values.
    let mut shared_range = 0..0;
    while chunk.len() < CHUNK_SIZE {
        let Some(row) = rows.next_row()? else { return Ok(false) };
        let (shared_values, per_row_values) = row.values.split_at(shared_column_count);
        if row.repeats_shared_values && !shared_range.is_empty() {
            chunk.extend_from_within(shared_range.clone());
        } else {
            shared_range.start = chunk.len();
            shared_values.iter().for_each(|value| encode_value(value, chunk));
            shared_range.end = chunk.len();
        }
        per_row_values.iter().for_each(|value| encode_value(value, chunk));
        chunk.pop();
        chunk.push(b'\n');
    }
    Ok(true)
}

/// Appends `value` and a tab to `chunk`.
fn encode_value(value: &SqlValue, chunk: &mut Vec<u8>) {
    match value {
        SqlValue::Null => chunk.extend(b"\\N"),
        SqlValue::Text(text) if !text.bytes().any(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r')) => {
            chunk.extend(text.as_bytes())
        }
        SqlValue::Text(text) => chunk
            .extend(text.replace('\\', "\\\\").replace('\t', "\\t").replace('\n', "\\n").replace('\r', "\\r").bytes()),
        number => chunk.extend(number.to_text().unwrap_or_default().as_bytes()),
    }
    chunk.push(b'\t');
}
