//! OpenDocument spreadsheets, read as a stream.
//!
//! calamine lays a sheet out whole, so one stray cell can take gigabytes, and it does not show merged cells.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result};
use calamine::Data;
use quick_xml::XmlVersion;
use quick_xml::escape::resolve_predefined_entity;
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::cells::{Cell, text};
use super::rows::{MAX_COLUMNS, RowWriter};
use crate::input::origin::Reading;

const MEDIA_TYPE: &str = "application/vnd.oasis.opendocument.spreadsheet";
/// A row or a space may claim to be repeated any number of times. No spreadsheet has more of either.
const MAX_ROWS: u32 = 1 << 24;
const MAX_SPACES: u32 = 1 << 15;

pub struct Ods(ZipArchive<Reading>);

struct Xml<R>(quick_xml::Reader<R>, Vec<u8>);

/// A cell that holds something, and how far it reaches.
struct Filled {
    cell: Cell,
    columns: std::ops::Range<u32>,
    rows_spanned: u32,
}

impl Ods {
    /// Gives `None` for an archive of another kind.
    pub fn open(mut archive: ZipArchive<Reading>) -> Option<Self> {
        let mut media_type = String::new();
        archive
            .by_name("mimetype")
            .ok()?
            .take(MEDIA_TYPE.len() as u64)
            .read_to_string(&mut media_type)
            .ok()?;
        (media_type == MEDIA_TYPE).then_some(Self(archive))
    }

    /// Gives each sheet's name, and whether it is shown.
    pub fn sheets(&mut self) -> Result<Vec<(String, bool)>> {
        let mut xml = self.content()?;
        let (mut style, mut hidden_styles, mut sheets) = (None, HashSet::new(), Vec::new());
        while let Some(tag) = xml.next_start("")? {
            match tag.name().0 {
                "style:style" => style = attribute(&tag, "style:name")?,
                "style:table-properties" if attribute(&tag, "table:display")?.as_deref() == Some("false") => {
                    hidden_styles.extend(style.take());
                }
                "table:table" => {
                    let is_hidden = attribute(&tag, "table:style-name")?
                        .is_some_and(|name| hidden_styles.contains(&name));
                    sheets.push((attribute(&tag, "table:name")?.unwrap_or_default(), !is_hidden));
                    xml.skip(&tag)?;
                }
                _ => {}
            }
        }
        Ok(sheets)
    }

    pub fn read(&mut self, name: &str, writer: &mut RowWriter) -> Result<()> {
        let mut xml = self.content()?;
        while let Some(tag) = xml.next_start("")? {
            if tag.name().0 == "table:table" && attribute(&tag, "table:name")?.unwrap_or_default() == name {
                break;
            }
        }
        let mut first = 0_u32;
        while let Some(tag) = xml.next_start("table:table")? {
            if tag.name().0 != "table:table-row" {
                continue;
            }
            let rows = first..first.saturating_add(count(&tag, "table:number-rows-repeated")?).min(MAX_ROWS);
            first = rows.end;
            let cells = xml.row()?;
            for row in rows.take_while(|_| !cells.is_empty()) {
                for Filled { cell, columns, rows_spanned } in &cells {
                    for column in columns.clone() {
                        writer.merge_down(row, column, row.saturating_add(rows_spanned - 1));
                        writer.add(row, column, cell.clone())?;
                    }
                }
            }
        }
        Ok(())
    }

    fn content(&mut self) -> Result<Xml<impl BufRead>> {
        let mut reader = quick_xml::Reader::from_reader(BufReader::new(self.0.by_name("content.xml")?));
        reader.config_mut().expand_empty_elements = true;
        Ok(Xml(reader, Vec::new()))
    }
}

impl<R: BufRead> Xml<R> {
    fn next(&mut self) -> Result<Event<'_>> {
        self.1.clear();
        self.0.read_event_into(&mut self.1).context("it is damaged, or has a password")
    }

    /// Gives the next opening tag, or `None` at the end of the element `within` or of the file.
    fn next_start(&mut self, within: &str) -> Result<Option<BytesStart<'static>>> {
        loop {
            match self.next()? {
                Event::Start(tag) => return Ok(Some(tag.into_owned())),
                Event::End(tag) if tag.name().0 == within => return Ok(None),
                Event::Eof => return Ok(None),
                _ => {}
            }
        }
    }

    fn skip(&mut self, tag: &BytesStart) -> Result<()> {
        self.0.read_to_end_into(tag.name(), &mut self.1)?;
        Ok(())
    }

    fn row(&mut self) -> Result<Vec<Filled>> {
        let mut cells = Vec::new();
        let mut first = 0_u32;
        while let Some(tag) = self.next_start("table:table-row")? {
            let columns =
                first..first.saturating_add(count(&tag, "table:number-columns-repeated")?).min(MAX_COLUMNS);
            first = columns.end;
            let shown = self.paragraphs(&tag)?;
            let cell = value(&tag, shown)?;
            if tag.name().0 == "table:table-cell" && !cell.is_empty() {
                cells.push(Filled { cell, columns, rows_spanned: count(&tag, "table:number-rows-spanned")? });
            }
        }
        Ok(cells)
    }

    /// Reads a cell to its end, and gives the text that it shows, or `None` if it has no paragraph.
    fn paragraphs(&mut self, cell: &BytesStart) -> Result<Option<String>> {
        let mut paragraphs: Vec<String> = Vec::new();
        let mut is_inside = false;
        loop {
            let piece = match self.next()?.into_owned() {
                Event::Start(tag) => match tag.name().0 {
                    "text:p" => {
                        paragraphs.push(String::new());
                        is_inside = true;
                        continue;
                    }
                    "text:s" => " ".repeat(count(&tag, "text:c")?.min(MAX_SPACES) as usize),
                    "text:tab" => "\t".into(),
                    "text:line-break" => "\n".into(),
                    "text:span" | "text:a" => continue,
                    // Comments and pictures have paragraphs of their own.
                    _ if !is_inside => {
                        self.skip(&tag)?;
                        continue;
                    }
                    _ => continue,
                },
                Event::Text(text) => text.xml10_content().into_owned(),
                Event::GeneralRef(entity) => match entity.resolve_char_ref()? {
                    Some(character) => character.into(),
                    None => resolve_predefined_entity(&entity).unwrap_or_default().into(),
                },
                Event::End(tag) if tag.name() == cell.name() => break,
                Event::End(tag) => {
                    is_inside &= tag.name().0 != "text:p";
                    continue;
                }
                Event::Eof => anyhow::bail!("it is cut short"),
                _ => continue,
            };
            if let Some(paragraph) = paragraphs.last_mut().filter(|_| is_inside) {
                paragraph.push_str(&piece);
            }
        }
        Ok((!paragraphs.is_empty()).then(|| paragraphs.join("\n")))
    }
}

/// A cell's stored value counts before the text that it shows.
fn value(cell: &BytesStart, shown: Option<String>) -> Result<Cell> {
    let number = attribute(cell, "office:value")?.and_then(|number| number.parse().ok()).map(Data::Float);
    let stored = number
        .or(attribute(cell, "office:date-value")?.map(Data::DateTimeIso))
        .or(attribute(cell, "office:time-value")?.map(Data::DurationIso))
        .or(attribute(cell, "office:boolean-value")?.map(|value| Data::Bool(value == "true")))
        .or(attribute(cell, "office:string-value")?
            .filter(|value| !value.is_empty())
            .or(shown)
            .map(Data::String));
    Ok(match stored {
        None if attribute(cell, "table:formula")?.is_some() => Cell::Uncomputed,
        stored => text(&stored.unwrap_or_default()),
    })
}

fn attribute(tag: &BytesStart, name: &str) -> Result<Option<String>> {
    let Some(attribute) = tag.try_get_attribute(name)? else { return Ok(None) };
    Ok(Some(attribute.normalized_value(XmlVersion::Implicit1_0)?.into_owned()))
}

/// Reads an attribute that is 1 unless it is given.
fn count(tag: &BytesStart, name: &str) -> Result<u32> {
    Ok(attribute(tag, name)?.and_then(|count| count.parse().ok()).unwrap_or(1).max(1))
}
