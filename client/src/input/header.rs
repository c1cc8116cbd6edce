//! Finds a table's header among its first rows, below any titles.

use std::collections::BTreeMap;

use super::table::RawRow;

/// How many rows decide the delimiter and the header.
pub const SAMPLE_SIZE: usize = 200;
/// A report's titles take fewer rows than this.
const MAX_TITLES: usize = 20;
/// A cell with more words than this is more likely a value than a column's name.
const MAX_NAME_WORDS: usize = 3;

/// Counts the rows above the header. `wanted` are the columns that the user has named.
pub fn count_titles(sample: &[RawRow], wanted: &[String]) -> usize {
    let Some((usual, _)) = most_common(sample.iter().map(RawRow::extent).filter(|&extent| extent > 0)) else {
        return 0;
    };
    let by_width = first_wide_row(sample, usual);
    let has_wanted = |row: &RawRow| !wanted.is_empty() && row.has_cells_named(wanted);
    if has_wanted(&sample[by_width]) {
        return by_width;
    }
    let by_names = sample.iter().take(MAX_TITLES).position(has_wanted);
    by_names.or_else(|| below_wide_titles(sample, by_width, usual)).unwrap_or(by_width)
}

/// Gives the smallest of the most common values, and how often it occurs.
pub fn most_common(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts.into_iter().rev().max_by_key(|&(_, count)| count)
}

/// The header is usually the first row that is at least as wide as most are.
fn first_wide_row(sample: &[RawRow], usual: usize) -> usize {
    let titles = sample.iter().position(|row| row.extent() >= usual).unwrap_or(0);
    let [.., last, wide] = &sample[..=titles] else { return 0 };
    if last.extent() <= 1 || wide.follows_a_gap_after(last) {
        return titles;
    }
    // A narrower row with several cells lies directly above. If it has fewer cells, it is the real header, and
    // the rows below it have too many.
    if last.cells.len() < usual {
        return 0;
    }
    // Otherwise it is a title, or a header whose last columns have no names. Taking a title for the header loses no
    // row, so it counts as one only if the wide row stands out from those below it.
    let below = &sample[titles + 1..];
    let stands_out = could_be_names(wide) && (!could_be_names(last) || !below.iter().any(could_be_names));
    if stands_out { titles } else { titles - 1 }
}

/// A title such as `Period:,1 Nov,30 Nov` can be as wide as the table. An empty line then comes before the header.
fn below_wide_titles(sample: &[RawRow], wide: usize, usual: usize) -> Option<usize> {
    let is_caption = sample[wide].cells.first().is_some_and(|cell| cell.ends_with(':'));
    let is_title = is_caption || (wide > 0 && !could_be_names(&sample[wide]));
    let is_header = |&index: &usize| {
        let row = &sample[index];
        row.follows_a_gap_after(&sample[index - 1]) && row.extent() >= usual && could_be_names(row)
    };
    (wide + 1..sample.len().min(MAX_TITLES)).find(is_header).filter(|_| is_title)
}

fn could_be_names(row: &RawRow) -> bool {
    let is_value = |cell: &String| {
        cell.starts_with(|c: char| c.is_ascii_digit()) || cell.split_whitespace().count() > MAX_NAME_WORDS
    };
    !row.cells.iter().any(is_value)
}
