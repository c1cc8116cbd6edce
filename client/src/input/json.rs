//! Rows from JSON Lines, from values that each span several lines, or from one array.

use gavel_protocol::Content;
use serde_json::value::RawValue;

use super::Row;

pub fn rows(text: &str) -> Vec<Row> {
    let values = serde_json::from_str::<Vec<&RawValue>>(text)
        .or_else(|_| serde_json::Deserializer::from_str(text).into_iter().collect());
    // With any fault in the file, only line ends tell where the next row begins.
    let pieces: Vec<&str> = match values {
        Ok(values) => values.into_iter().map(RawValue::get).collect(),
        Err(_) => text.lines().filter(|line| !line.trim().is_empty()).collect(),
    };
    let (mut line, mut counted_to) = (1, 0);
    let row = |piece: &str| {
        let offset = piece.as_ptr().addr() - text.as_ptr().addr();
        line += text[counted_to..offset].matches('\n').count();
        counted_to = offset;
        Row::new(line, piece, parse(piece).map_err(|problem| problem.replace(" line 1 column", " column")))
    };
    pieces.into_iter().map(row).collect()
}

pub fn parse(text: &str) -> Result<Content, String> {
    Content::parse(text.as_bytes()).map_err(|error| error.message.trim_start_matches("the body: ").to_owned())
}
