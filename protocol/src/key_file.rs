//! The file of bearer keys, which the server and its clients read alike.

/// One key in the file.
#[derive(Clone, Copy)]
pub struct KeyLine<'a> {
    /// From 1.
    pub number: usize,
    pub key: &'a str,
    /// What follows the first `#` that follows white space. It is empty for a key without a name.
    pub name: &'a str,
}

/// Skips blank lines and those that begin `#`.
pub fn key_lines(text: &str) -> impl Iterator<Item = KeyLine<'_>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(|(line, number)| {
        let (key, name) = split_name(line);
        KeyLine { number, key, name }
    })
}

fn split_name(line: &str) -> (&str, &str) {
    let mut marks = line.match_indices('#').map(|(at, _)| at);
    match marks.find(|&at| line[..at].ends_with(char::is_whitespace)) {
        Some(at) => (line[..at].trim_end(), line[at + 1..].trim_start()),
        None => (line, ""),
    }
}
