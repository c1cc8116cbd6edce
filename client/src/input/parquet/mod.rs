//! The rows of a Parquet file, each as an object by column name.

mod values;

use std::io::{BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use gavel_protocol::{Content, excerpt};
use indexmap::IndexMap;
use parquet::basic::{Compression, ConvertedType};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::RowIter;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::Record;
use super::origin::{Origin, Reading};
use super::records::Emit;
use super::table::with_unique_keys;

/// The values of so many rows are decoded at once. Long texts make the library's default take much memory.
const DECODED_ROWS: usize = 128;

#[derive(Clone)]
pub struct ParquetFile {
    pub chunks: Chunks,
    pub metadata: Arc<ParquetMetaData>,
}

/// The file's bytes. Unlike a `File`, it can be read by several threads at once.
#[derive(Clone)]
pub struct Chunks(Arc<Origin>);

impl ParquetFile {
    pub(super) fn open(origin: Arc<Origin>) -> Result<Self> {
        let chunks = Chunks(origin);
        let metadata = ParquetMetaDataReader::new().parse_and_finish(&chunks);
        let metadata = metadata.context("it is damaged, or is Parquet that was not written to its end")?;
        let mut codecs =
            metadata.row_groups().iter().flat_map(|group| group.columns()).map(|column| column.compression());
        ensure!(
            !codecs.any(|codec| matches!(codec, Compression::BROTLI(_) | Compression::LZO)),
            "it is compressed with Brotli or LZO; write it with Snappy, zstd, gzip or LZ4"
        );
        Ok(Self { chunks, metadata: metadata.into() })
    }

    pub fn fields(&self) -> &[TypePtr] {
        self.metadata.file_metadata().schema().get_fields()
    }

    pub(super) fn names(&self) -> IndexMap<String, String> {
        with_unique_keys(self.fields().iter().map(|field| field.name().into()).collect())
    }

    pub(super) fn row_count(&self) -> usize {
        self.metadata.file_metadata().num_rows().try_into().unwrap_or(0)
    }

    pub(super) fn read(&self, emit: Emit) -> Result<()> {
        let schema = readable(&self.metadata.file_metadata().schema_descr().root_schema_ptr())?;
        let options = ReadOptionsBuilder::new().with_parquet_schema(SchemaDescriptor::new(schema).into());
        let reader = SerializedFileReader::new_with_options(self.chunks.clone(), options.build())?;
        let names = self.names();
        for (index, row) in
            RowIter::from_file_into(Box::new(reader)).with_batch_size(DECODED_ROWS).enumerate()
        {
            // The library's message may list a whole cell, byte by byte.
            let row = row.map_err(|error| {
                anyhow!("line {}: the row is damaged ({})", index + 1, excerpt(&error.to_string()))
            })?;
            let values = row
                .get_column_iter()
                .zip(self.fields())
                .map(|((_, value), kind)| values::content(value, kind));
            let cells = Content::Object(names.keys().cloned().zip(values).collect());
            if !emit(Record::new(index + 1, "", Ok(cells))) {
                break;
            }
        }
        Ok(())
    }
}

/// Gives the schema with its intervals as plain bytes, since the library's reader of rows panics on an interval.
fn readable(kind: &TypePtr) -> Result<TypePtr> {
    let info = kind.get_basic_info();
    let changed = match &**kind {
        Type::GroupType { fields, .. } => Type::GroupType {
            basic_info: info.clone(),
            fields: fields.iter().map(readable).collect::<Result<_>>()?,
        },
        Type::PrimitiveType { physical_type, type_length, .. }
            if info.converted_type() == ConvertedType::INTERVAL =>
        {
            let plain = Type::primitive_type_builder(kind.name(), *physical_type);
            plain.with_repetition(info.repetition()).with_length(*type_length).build()?
        }
        Type::PrimitiveType { .. } => return Ok(kind.clone()),
    };
    Ok(changed.into())
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.0.length()
    }
}

impl ChunkReader for Chunks {
    type T = BufReader<Reading>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        let mut reading = self.0.reading();
        reading.seek(SeekFrom::Start(start))?;
        Ok(BufReader::new(reading))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        // A damaged file may claim any length.
        if length as u64 > self.len().saturating_sub(start) {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.get_read(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
