//! Records from JSON Lines, from values that each span several lines, or from one array.

use gavel_protocol::Content;
use serde_json::value::RawValue;

use super::Record;

pub fn records(text: &str) -> Vec<Record> {
    let values = serde_json::from_str::<Vec<&RawValue>>(text)
        .or_else(|_| serde_json::Deserializer::from_str(text).into_iter().collect());
    // If the file is not valid JSON as a whole, only line ends can tell where the next record begins.
    let sources: Vec<&str> = match values {
        Ok(values) => values.into_iter().map(RawValue::get).collect(),
        Err(_) => text.lines().filter(|line| !line.trim().is_empty()).collect(),
    };
    let mut records = Vec::new();
    let mut line = 1;
    let mut counted_to = 0;
    for source in sources {
        // Each source is a slice of `text`, so its address gives its place in the file.
        debug_assert!(text.as_bytes().as_ptr_range().contains(&source.as_ptr()));
        let offset = source.as_ptr().addr() - text.as_ptr().addr();
        line += text[counted_to..offset].matches('\n').count();
        counted_to = offset;
        // The parser counts lines from the record's start, so its "line 1" would mislead.
        let content = parse(source).map_err(|problem| problem.replace(" line 1 column", " column"));
        records.push(Record::new(line, source, content));
    }
    records
}

pub fn parse(text: &str) -> Result<Content, String> {
    Content::parse(text.as_bytes()).map_err(|error| error.message.trim_start_matches("the body: ").to_owned())
}
