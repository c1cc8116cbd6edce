//! A Parquet file. The columns of a Parquet input are copied as they are encoded, which keeps their types.
//!
//! Parquet is written column by column, and an input's group may have millions of rows. So each new column waits
//! in a temporary file until its group is whole.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, DoubleType};
use parquet::file::metadata::{KeyValue, RowGroupMetaData};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::{Type, TypePtr};

use super::{Cell, Column, Sink, arrow};
use crate::input::ParquetFile;

/// The size of a group where no input decides it. DuckDB's own is about the same.
const GROUP_ROWS: usize = 100_000;
/// So many values are handed to the library at once.
const BATCH_ROWS: usize = 256;

pub struct Writer {
    file: SerializedFileWriter<Sink>,
    original: Option<ParquetFile>,
    waiting: Vec<Waiting>,
    /// In the group that is being gathered.
    rows: usize,
}

/// A new column's cells, each as its length and its bytes. An empty one becomes null.
struct Waiting {
    file: BufWriter<File>,
    holds_numbers: bool,
}

impl Writer {
    pub fn new(sink: Sink, columns: &[Column], original: Option<&ParquetFile>) -> Result<Self> {
        let mut fields = original.map_or(Vec::new(), |original| original.fields().into());
        let mut waiting = Vec::new();
        let added = &columns[fields.len()..];
        for column in added {
            fields.push(field_of(column)?);
            waiting.push(Waiting {
                file: BufWriter::new(tempfile::tempfile()?),
                holds_numbers: column.holds_numbers,
            });
        }
        let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        let properties =
            properties.set_key_value_metadata(original.map(|original| metadata_of(original, added))).build();
        let file = SerializedFileWriter::new(sink, schema.into(), properties.into())?;
        Ok(Self { file, original: original.cloned(), waiting, rows: 0 })
    }

    pub fn add_row(&mut self, cells: Vec<Cell>) -> Result<()> {
        let copied = cells.len() - self.waiting.len();
        for (waiting, cell) in self.waiting.iter_mut().zip(&cells[copied..]) {
            match cell {
                Cell::Text(text) => waiting.add(text.as_bytes())?,
                Cell::Number(number) => waiting.add(&number.to_le_bytes())?,
            }
        }
        self.rows += 1;
        let whole = self.original_group().map_or(GROUP_ROWS, |group| group.num_rows() as usize);
        if self.rows == whole { self.write_group() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Sink> {
        ensure!(self.original_group().is_none(), "the input has fewer rows than it claims");
        if self.rows > 0 {
            self.write_group()?;
        }
        Ok(self.file.into_inner()?)
    }

    /// Gives the input's group that the gathered rows belong to.
    fn original_group(&self) -> Option<&RowGroupMetaData> {
        let groups = self.original.as_ref()?.metadata.row_groups().iter();
        groups.filter(|group| group.num_rows() > 0).nth(self.file.flushed_row_groups().len())
    }

    fn write_group(&mut self) -> Result<()> {
        let copied = self.original_group().map_or(Vec::new(), |group| group.columns().into());
        let mut group = self.file.next_row_group()?;
        for (metadata, original) in copied.into_iter().zip(self.original.iter().cycle()) {
            let chunk = ColumnCloseResult {
                bytes_written: metadata.compressed_size() as u64,
                rows_written: self.rows as u64,
                metadata,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(&original.chunks, chunk)?;
        }
        for waiting in &mut self.waiting {
            let mut column = group.next_column()?.context("the schema lacks a column")?;
            if waiting.holds_numbers {
                let number =
                    |bytes: Vec<u8>| f64::from_le_bytes(bytes.try_into().expect("a number has eight bytes"));
                waiting.empty_into::<DoubleType>(&mut column, self.rows, number)?;
            } else {
                waiting.empty_into::<ByteArrayType>(&mut column, self.rows, ByteArray::from)?;
            }
            column.close()?;
        }
        group.close()?;
        self.rows = 0;
        Ok(())
    }
}

impl Waiting {
    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(&u32::try_from(bytes.len())?.to_le_bytes())?;
        Ok(self.file.write_all(bytes)?)
    }

    fn empty_into<T: DataType>(
        &mut self,
        column: &mut SerializedColumnWriter,
        rows: usize,
        value_of: fn(Vec<u8>) -> T::T,
    ) -> Result<()> {
        self.file.rewind()?;
        let mut reader = BufReader::new(self.file.get_ref());
        for first in (0..rows).step_by(BATCH_ROWS) {
            let (mut values, mut is_present) = (Vec::new(), Vec::new());
            for _ in first..rows.min(first + BATCH_ROWS) {
                let mut length = [0; 4];
                reader.read_exact(&mut length)?;
                let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
                reader.read_exact(&mut bytes)?;
                is_present.push(i16::from(!bytes.is_empty()));
                values.extend((!bytes.is_empty()).then(|| value_of(bytes)));
            }
            column.typed::<T>().write_batch(&values, Some(&is_present), None)?;
        }
        Ok(self.file.rewind()?)
    }
}

/// Gives the input's own metadata, with its Arrow schema extended.
fn metadata_of(original: &ParquetFile, added: &[Column]) -> Vec<KeyValue> {
    let entries = original.metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let kept = |entry: &KeyValue| match entry.key.as_str() {
        arrow::SCHEMA_KEY => {
            Some(KeyValue::new(entry.key.clone(), arrow::extended(entry.value.as_ref()?, added)?))
        }
        // Spark would trust its stored schema, and miss the new columns.
        key if key.starts_with("org.apache.spark") || key.ends_with(".schema") => None,
        _ => Some(entry.clone()),
    };
    entries.filter_map(kept).collect()
}

fn field_of(column: &Column) -> Result<TypePtr> {
    let field = match column.holds_numbers {
        true => Type::primitive_type_builder(&column.key, Physical::DOUBLE),
        false => Type::primitive_type_builder(&column.key, Physical::BYTE_ARRAY)
            .with_logical_type(Some(LogicalType::String)),
    };
    Ok(Arc::new(field.with_repetition(Repetition::OPTIONAL).build()?))
}
