//! Encodes records as lines of JSON or CSV.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use albireo_core::{
    Attr, DestinationBatch, EntityUpdate, Layout, RecordOptions,
    record::{FieldValue, FixedColumn},
    record_options::{ExtraColumn, Persistence},
    time::TimeFormat,
};
use anyhow::{Context, ensure};
use serde::Serializer;
use unicode_normalization::UnicodeNormalization;

use crate::{
    naming::resolve_metadata_file,
    options::{FileFormat, Options, RecordLayout},
};

pub struct RecordEncoder {
    pub layout: Arc<Layout>,
    /// The options in `layout`, adjusted to `file_format`.
    record: RecordOptions,
    list_fixed_columns: Vec<FixedColumn>,
    is_cygnus_layout: bool,
    /// `None` for JSON.
    separator: Option<u8>,
    csv_columns: Vec<String>,
}

/// The lines to append to each metadata file that CSV records reference, by path.
type MetadataFiles = BTreeMap<String, Vec<u8>>;

impl RecordEncoder {
    pub fn new(layout: &Arc<Layout>, options: Options) -> anyhow::Result<Self> {
        use FileFormat::*;
        let format = options.file_format.unwrap_or(if layout.record.is_column_mode() { JsonColumn } else { JsonRow });
        let (is_column_mode, is_csv) = (matches!(format, JsonColumn | CsvColumn), matches!(format, CsvRow | CsvColumn));
        let is_cygnus_layout = options.record_layout == RecordLayout::Cygnus;
        ensure!(
            is_column_mode || !layout.record.is_column_mode(),
            "attr_persistence=column requires file_format json-column or csv-column"
        );
        ensure!(format == CsvColumn || options.csv_columns.is_empty(), "csv_columns requires file_format=csv-column");
        ensure!(
            !(is_cygnus_layout && format == CsvColumn && options.csv_columns.is_empty()),
            "Cygnus's csv-column lines do not name their values: list the attributes in the order that your files \
             have them, as in csv_columns=temperature,pressure"
        );
        let separator = u8::try_from(options.csv_separator.unwrap_or(','))
            .ok()
            .filter(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric() && !b"\"\r\n -./:<>".contains(byte))
            .context(
                "csv_separator must be an ASCII symbol that cannot occur in a timestamp, such as , ; | or a tab",
            )?;

        let mut record = layout.record.clone();
        record.attr_persistence = if is_column_mode { Persistence::Column } else { Persistence::Row };
        record.extra_columns.extend((!is_cygnus_layout).then_some(ExtraColumn::EventId));
        let mut list_fixed_columns = record.list_fixed_columns();
        if is_cygnus_layout && is_column_mode {
            list_fixed_columns.retain(|column| *column != FixedColumn::RecvTimeTs);
            if !is_csv {
                // Cygnus's JSON has entityId, entityType, fiwareServicePath, recvTime.
                list_fixed_columns[..4].rotate_left(2);
                list_fixed_columns.swap(2, 3);
            }
        }
        Ok(Self {
            layout: layout.clone(),
            record,
            list_fixed_columns,
            is_cygnus_layout,
            separator: is_csv.then_some(separator),
            csv_columns: options.csv_columns,
        })
    }

    /// Returns each file's path and the lines to append to it. The entity's file is last, after its metadata files.
    pub fn encode_batch(
        &self,
        tenant_directory: &str,
        batch: &DestinationBatch,
    ) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
        let (mut lines, mut files) = (Vec::new(), MetadataFiles::new());
        if let Some(separator) = self.separator {
            let mut output = csv::WriterBuilder::new().delimiter(separator).flexible(true).from_writer(&mut lines);
            for (update, attr) in self.iter_records(batch) {
                let resolve_metadata_path = |attr: &Attr| {
                    format!(
                        "{tenant_directory}/{}",
                        resolve_metadata_file(&self.layout.naming, batch.destination, &update.entity, attr)
                    )
                    .nfc()
                    .collect()
                };
                self.write_csv_record(update, attr, &mut output, |attr| {
                    self.encode_csv_metadata(update, attr, resolve_metadata_path, &mut files)
                })?;
            }
            output.flush()?;
        } else {
            self.iter_records(batch).try_for_each(|(update, attr)| self.write_json_record(update, attr, &mut lines))?;
        }
        let entity_file =
            (!lines.is_empty()).then(|| (format!("{tenant_directory}/{}", batch.destination.name), lines));
        Ok(files.into_iter().chain(entity_file).collect())
    }

    /// Yields each attribute in row mode, and each update that has attributes in column mode.
    fn iter_records<'a>(
        &self,
        batch: &DestinationBatch<'a>,
    ) -> impl Iterator<Item = (&'a EntityUpdate<'a>, Option<&'a Attr<'a>>)> {
        batch.updates.iter().flat_map(|update| self.record.split_records(update).map(move |attr| (update, attr)))
    }

    fn write_json_record(
        &self,
        update: &EntityUpdate,
        attr: Option<&Attr>,
        output: &mut Vec<u8>,
    ) -> serde_json::Result<()> {
        let fixed = self.list_fixed_columns.iter().map(|column| match self.record.get_field(*column, update, attr) {
            FieldValue::Millis(millis) if self.is_cygnus_layout => {
                (column.name().into(), FieldValue::Text(millis.to_string().into()))
            }
            field => (Cow::Borrowed(column.name()), field),
        });
        let attr_fields =
            attr.is_none().then(|| self.record.iter_column_attrs(update)).into_iter().flatten().flat_map(|attr| {
                // JSON allows any key, so only a name that could collide with another is changed.
                let names = self.layout.resolve_column_names(&attr.key());
                let name = if names.plain.is_some() { attr.key().into_owned() } else { names.fallback };
                let metadata =
                    || (format!("{name}_md").into(), FieldValue::Metadata(self.record.format_metadata(&attr)));
                let metadata = self.record.has_metadata_columns().then(metadata);
                [(name.into(), FieldValue::Value(attr.value))].into_iter().chain(metadata)
            });
        serde_json::Serializer::new(&mut *output).collect_map(fixed.chain(attr_fields))?;
        output.push(b'\n');
        Ok(())
    }

    fn write_csv_record(
        &self,
        update: &EntityUpdate,
        attr: Option<&Attr>,
        output: &mut csv::Writer<&mut Vec<u8>>,
        mut metadata: impl FnMut(&Attr) -> csv::Result<Cow<'static, str>>,
    ) -> csv::Result<()> {
        for column in &self.list_fixed_columns {
            output.write_field(&*match (column, attr) {
                (FixedColumn::AttrMd, Some(attr)) => metadata(attr)?,
                _ => self.record.get_field(*column, update, attr).into_text().unwrap_or("null".into()),
            })?;
        }
        if attr.is_none() {
            let mut write = |name: Option<&str>, attr: Option<&Attr>| {
                name.map(|name| output.write_field(name)).transpose()?;
                output.write_field(&*attr.map_or("NULL".into(), |attr| attr.value.to_unquoted()))?;
                if self.record.has_metadata_columns() {
                    output.write_field(&*attr.map_or(Ok("NULL".into()), &mut metadata)?)?;
                }
                csv::Result::Ok(())
            };
            let mut remaining_attrs: Vec<_> = self.record.iter_column_attrs(update).collect();
            for column in &self.csv_columns {
                let index = remaining_attrs.iter().position(|attr| attr.key() == **column);
                write(None, index.map(|index| remaining_attrs.remove(index)).as_deref())?;
            }
            remaining_attrs.iter().try_for_each(|attr| write(Some(&attr.key()), Some(attr)))?;
        }
        output.write_record(None::<&[u8]>)
    }

    fn encode_csv_metadata(
        &self,
        update: &EntityUpdate,
        attr: &Attr,
        resolve_metadata_path: impl Fn(&Attr) -> String,
        files: &mut MetadataFiles,
    ) -> csv::Result<Cow<'static, str>> {
        if !self.is_cygnus_layout {
            return Ok(self.record.format_metadata(attr));
        }
        if attr.metadata.is_empty() {
            return Ok("NULL".into());
        }
        let (path, received) = (resolve_metadata_path(attr), update.event.received.as_millisecond().to_string());
        let mut output = csv::Writer::from_writer(files.entry(path.clone()).or_default());
        for item in &attr.metadata {
            output.write_record([&*received, &item.name, &item.value_type, &item.value.to_unquoted()])?;
        }
        output.flush()?;
        Ok(format!("hdfs://{path}").into())
    }

    /// Returns whether a file whose last bytes are `tail` ends inside a record.
    pub fn ends_in_partial_record(&self, tail: &[u8]) -> bool {
        tail.last().is_some_and(|last| *last != b'\n')
            || self.separator.is_some_and(|separator| ends_in_quotes(tail, separator))
    }

    /// Returns the bytes that terminate a partial record. The quote closes a quoted CSV field, and is literal text in
    /// an unquoted one.
    pub fn get_partial_record_terminator(&self) -> &'static [u8] {
        if self.separator.is_some() { b"<torn>\"\n" } else { b"\n" }
    }
}

/// Returns whether `tail` ends in a quoted field, by counting quotes back to the last line that starts with a
/// timestamp, as every record does.
fn ends_in_quotes(tail: &[u8], separator: u8) -> bool {
    let mut is_in_quotes = false;
    for line in tail.rsplit(|byte| *byte == b'\n') {
        is_in_quotes ^= memchr::memchr_iter(b'"', line).count() % 2 == 1;
        let first_field = line.split(|byte| [separator, b','].contains(byte)).next().unwrap_or_default();
        let is_time =
            |text: &str| text.len() >= 13 && (text.parse::<u64>().is_ok() || TimeFormat::parse(text).is_some());
        if str::from_utf8(first_field).is_ok_and(is_time) {
            return is_in_quotes;
        }
    }
    false
}
