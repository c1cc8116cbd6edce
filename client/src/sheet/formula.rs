//! Keeps a spreadsheet from running the text of a CSV file as a formula, in a way that can be undone.
//!
//! A spreadsheet splits a line at its own locale's delimiter, and honours a quote only where a cell begins. So
//! quoting is not enough: with another delimiter than the file's, a cell may begin in the middle of a text.

/// A cell that begins with one of these is a formula.
const SIGNS: [char; 4] = ['=', '+', '-', '@'];
/// A cell may begin after any of these.
const BREAKS: [char; 5] = [',', ';', '\t', '\n', '\r'];
/// A formula needs one of these to call a function or a program.
const CALLS: [char; 2] = ['(', '|'];
/// This marks a cell as text.
const MARK: char = '\'';

/// Marks as text each part of a cell that a spreadsheet could run, in a file with this delimiter.
pub fn escape(cell: &str, delimiter: char) -> String {
    // A file with semicolons is for a locale whose decimal mark is the comma.
    let is_number = |text: &str| {
        let text = if delimiter == ';' { text.replace(',', ".") } else { text.into() };
        text.parse().is_ok_and(f64::is_finite)
    };
    if !cell.contains(SIGNS) || is_number(cell) {
        return cell.into();
    }
    let mut escaped = String::new();
    for (before, rest) in parts(cell) {
        let is_formula = match before {
            None => first_part(rest).trim_start().starts_with(SIGNS),
            Some(before @ (',' | ';')) if before == delimiter => false,
            Some(before @ (',' | ';' | '\t')) if rest.starts_with(SIGNS) => {
                !rest.split(before).next().is_some_and(is_number)
            }
            // Lists, signatures and phone numbers begin with a sign too, but they can call nothing.
            Some(_) => {
                let line = bare(rest.lines().next().unwrap_or_default());
                line.starts_with('=') || (line.starts_with(SIGNS) && line.contains(CALLS))
            }
        };
        // A text that looks marked is marked again, so that it is read back as it was.
        if is_formula || is_marked(rest) {
            escaped.push(MARK);
        }
        escaped.push_str(first_part(rest));
    }
    escaped
}

/// Undoes [`escape`].
pub fn unescape(cell: &str) -> String {
    parts(cell).map(|(_, rest)| &first_part(rest)[usize::from(is_marked(rest))..]).collect()
}

/// Gives each place where a cell could begin: the break before it, and the text from there to the end.
fn parts(cell: &str) -> impl Iterator<Item = (Option<char>, &str)> {
    let breaks = cell.char_indices().filter(|(_, c)| BREAKS.contains(c));
    std::iter::once((None, cell)).chain(breaks.map(|(at, c)| (Some(c), &cell[at + 1..])))
}

/// The text up to and including the first break.
fn first_part(text: &str) -> &str {
    text.split_inclusive(BREAKS).next().unwrap_or_default()
}

fn is_marked(text: &str) -> bool {
    text.starts_with(MARK) && bare(text.trim_start_matches(MARK)).starts_with(SIGNS)
}

/// Skips what a spreadsheet may skip at the start of a cell. It stops at a break, where another cell begins.
fn bare(text: &str) -> &str {
    text.trim_start_matches(|c: char| (c.is_whitespace() || c == '"') && !BREAKS.contains(&c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_run_is_marked() {
        for (cell, escaped) in [
            ("=1+1", "'=1+1"),
            ("-ve", "'-ve"),
            ("-5.5", "-5.5"),
            ("hi;=1+1;", "hi;'=1+1;"),
            ("hi; =1+1", "hi;' =1+1"),
            ("a\t@SUM(1)", "a\t'@SUM(1)"),
            ("a;-5;b, -c", "a;-5;b, -c"),
            ("Items:\n- mug\n+44 20 7946", "Items:\n- mug\n+44 20 7946"),
            ("a\n-cmd|' /c calc'!A0", "a\n'-cmd|' /c calc'!A0"),
        ] {
            assert_eq!(escape(cell, ','), escaped);
        }
        assert_eq!(escape("-1,50", ';'), "-1,50");
        assert_eq!(escape("hi,=1+1;=2", ';'), "hi,'=1+1;=2");
    }

    #[test]
    fn every_short_text_is_read_back_as_it_was() {
        const ALPHABET: [char; 10] = ['\'', '=', '-', '(', '1', ';', ',', '\n', ' ', '"'];
        for number in 0..ALPHABET.len().pow(5) {
            let letter = |place| ALPHABET[number / ALPHABET.len().pow(place) % ALPHABET.len()];
            let cell: String = (0..5).map(letter).collect();
            for delimiter in [',', ';'] {
                assert_eq!(unescape(&escape(&cell, delimiter)), cell);
            }
        }
    }
}
