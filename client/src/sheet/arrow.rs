//! Extends the Arrow schema that pyarrow, pandas and Polars store in a Parquet file.
//!
//! It holds what Parquet's own types cannot, such as a time zone or a category, and readers ignore it unless it
//! has a field for every column. Arrow's crates would add minutes to the build. So the old FlatBuffer is kept
//! whole, and a new root is put before it. The slots are those of Arrow's Message.fbs and Schema.fbs.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flatbuffers::{
    FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset, field_index_to_field_offset as slot,
};

use super::Column;

pub const SCHEMA_KEY: &str = "ARROW:schema";

/// A message begins with this and its length, and is padded to a multiple of eight bytes.
const CONTINUATION: [u8; 4] = [0xff; 4];
const ALIGNMENT: usize = 8;
const VERSION_5: i16 = 4;
const HEADER_IS_SCHEMA: u8 = 1;
const TYPE_FLOAT: u8 = 3;
const TYPE_UTF8: u8 = 5;
const PRECISION_DOUBLE: i16 = 2;

type Table = WIPOffset<TableFinishedWIPOffset>;

/// Gives the stored schema with a field for each added column, or `None` if it cannot be read.
pub fn extended(stored: &str, added: &[Column]) -> Option<String> {
    let message = BASE64_STANDARD.decode(stored).ok()?;
    let old =
        message.strip_prefix(&CONTINUATION)?.get(4..).filter(|old| old.len().is_multiple_of(ALIGNMENT))?;
    let schema = child(old, follow(old, 0)?, 2)?;
    let old_fields = child(old, schema, 1)?;

    let mut builder = FlatBufferBuilder::new();
    builder.create_vector(old);
    // The builder works backwards, and measures every place from the buffer's end.
    let kept = |place: usize| Table::new((old.len() - place) as u32);
    let count = u32::from_le_bytes(bytes_at(old, old_fields)?) as usize;
    let fields = (1..=count).map(|index| follow(old, old_fields + 4 * index).map(kept));
    let mut fields = fields.collect::<Option<Vec<_>>>()?;
    fields.extend(added.iter().map(|column| field(&mut builder, column)));
    let fields = builder.create_vector(&fields);

    let table = builder.start_table();
    builder.push_slot_always(slot(1), fields);
    if let Some(metadata) = child(old, schema, 2) {
        builder.push_slot_always(slot(2), kept(metadata));
    }
    let schema = builder.end_table(table);
    let table = builder.start_table();
    // The body's length is a 64-bit number, which also aligns the whole buffer as the old one needs.
    builder.push_slot_always(slot(3), 0_i64);
    builder.push_slot_always(slot(2), schema);
    builder.push_slot_always(slot(0), VERSION_5);
    builder.push_slot_always(slot(1), HEADER_IS_SCHEMA);
    let root = builder.end_table(table);
    builder.finish_minimal(root);
    let buffer = builder.finished_data();
    Some(BASE64_STANDARD.encode([&CONTINUATION, &(buffer.len() as u32).to_le_bytes(), buffer].concat()))
}

fn field(builder: &mut FlatBufferBuilder, column: &Column) -> Table {
    let name = builder.create_string(&column.key);
    let children = builder.create_vector::<Table>(&[]);
    let table = builder.start_table();
    if column.holds_numbers {
        builder.push_slot_always(slot(0), PRECISION_DOUBLE);
    }
    let kind = builder.end_table(table);
    let is_nullable = true;
    let table = builder.start_table();
    builder.push_slot_always(slot(0), name);
    builder.push_slot_always(slot(1), is_nullable);
    builder.push_slot_always(slot(2), if column.holds_numbers { TYPE_FLOAT } else { TYPE_UTF8 });
    builder.push_slot_always(slot(3), kind);
    builder.push_slot_always(slot(5), children);
    builder.end_table(table)
}

/// Gives the place of what a table refers to in a slot. The crate's own reader trusts its input, so it will not do.
fn child(buffer: &[u8], table: usize, index: u16) -> Option<usize> {
    let slots = table.checked_add_signed(-(i32::from_le_bytes(bytes_at(buffer, table)?) as isize))?;
    let entry = |at: u16| bytes_at(buffer, slots + usize::from(at)).map(u16::from_le_bytes);
    let offset = entry(slot(index)).filter(|&offset| offset > 0 && entry(0) > Some(slot(index)))?;
    follow(buffer, table + usize::from(offset))
}

fn follow(buffer: &[u8], place: usize) -> Option<usize> {
    Some(place + u32::from_le_bytes(bytes_at(buffer, place)?) as usize)
        .filter(|&target| target < buffer.len())
}

fn bytes_at<const N: usize>(buffer: &[u8], place: usize) -> Option<[u8; N]> {
    buffer.get(place..)?.first_chunk().copied()
}
