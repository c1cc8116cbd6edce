//! A window on a stream of text, with `\n` line ends. It holds what has been decoded and not yet consumed.

use std::io::{self, BufRead, ErrorKind};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use memchr::memchr_iter;

/// Twice the server's own default limit on a request.
pub const MAX_ROW_BYTES: usize = 32 << 20;

/// How bytes become text. A byte order mark overrides the encoding.
#[derive(Clone, Copy)]
pub struct Decoding {
    encoding: &'static Encoding,
    remedy: &'static str,
}

pub struct Text {
    bytes: Box<dyn BufRead + Send>,
    decoder: Decoder,
    remedy: &'static str,
    buffer: String,
    /// Where the unconsumed text begins in the buffer, and on which line of the file.
    start: usize,
    line: usize,
    follows_carriage_return: bool,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Whole,
    BadBytes,
}

impl Decoding {
    pub const UTF_8_ONLY: Self = Self { encoding: UTF_8, remedy: "save the file as UTF-8" };

    /// Whether text that begins with these bytes is UTF-16, in which zero bytes are usual.
    pub fn is_wide_for(self, start: &[u8]) -> bool {
        !Encoding::for_bom(start).map_or(self.encoding, |(marked, _)| marked).is_ascii_compatible()
    }

    pub fn chosen_by_flag(encoding: Option<&'static Encoding>) -> Self {
        let remedy = "pass --encoding windows-1252 if that is the file's encoding, or save it as UTF-8";
        Self { encoding: encoding.unwrap_or(UTF_8), remedy }
    }
}

impl Text {
    pub fn new(bytes: Box<dyn BufRead + Send>, Decoding { encoding, remedy }: Decoding) -> Self {
        Self {
            bytes,
            decoder: encoding.new_decoder(),
            remedy,
            buffer: String::new(),
            start: 0,
            line: 1,
            follows_carriage_return: false,
            end: None,
        }
    }

    pub fn of(text: &str) -> Self {
        Self::new(Box::new(io::BufReader::new(io::Cursor::new(text.to_owned()))), Decoding::UTF_8_ONLY)
    }

    pub fn pending(&self) -> &str {
        &self.buffer[self.start..]
    }

    /// The line on which the pending text begins, counting from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn consume(&mut self, bytes: usize) {
        self.line += count_lines(&self.pending()[..bytes]);
        self.start += bytes;
    }

    /// Deletes part of the pending text, which must hold no line end.
    pub fn delete(&mut self, range: std::ops::Range<usize>) {
        self.buffer.drain(self.start + range.start..self.start + range.end);
    }

    /// Reads on until the pending text has a whole line, and gives that without its end.
    pub fn first_line(&mut self) -> io::Result<&str> {
        let mut searched = 0;
        while !self.pending()[searched..].contains('\n') {
            searched = self.pending().len();
            if !self.fill()? {
                break;
            }
        }
        Ok(self.pending().split('\n').next().unwrap_or_default())
    }

    /// Adds to the pending text, and gives false at the end. Good text is handed over before the bad bytes after it.
    pub fn fill(&mut self) -> io::Result<bool> {
        if self.pending().len() > MAX_ROW_BYTES {
            let message =
                format!("line {}: a row may hold {} MiB, and this has more", self.line, MAX_ROW_BYTES >> 20);
            return Err(io::Error::new(ErrorKind::FileTooLarge, message));
        }
        self.buffer.drain(..self.start);
        self.start = 0;
        let length = self.buffer.len();
        while self.buffer.len() == length && self.end.is_none() {
            self.decode_more()?;
        }
        if self.buffer.len() == length && self.end == Some(End::BadBytes) {
            let line = self.line + count_lines(self.pending());
            let (encoding, remedy) = (self.decoder.encoding().name(), self.remedy);
            return Err(io::Error::other(format!("line {line}: not {encoding} text; {remedy}")));
        }
        Ok(self.buffer.len() > length)
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.bytes.fill_buf().map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => io::Error::other(format!("it is damaged or cut short ({error})")),
        })?;
        let is_last = bytes.is_empty();
        let room = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        let mut text = String::with_capacity(room.expect("a buffer is small"));
        let (result, read) = self.decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
        self.bytes.consume(read);
        self.end = match result {
            DecoderResult::Malformed(..) => Some(End::BadBytes),
            _ => is_last.then_some(End::Whole),
        };
        if text.is_empty() {
            return Ok(());
        }
        // The two halves of a CRLF may come in different reads.
        let rest = text.strip_prefix('\n').filter(|_| self.follows_carriage_return).unwrap_or(&text);
        self.follows_carriage_return = text.ends_with('\r');
        if rest.contains('\r') {
            self.buffer.push_str(&with_line_feeds(rest));
        } else {
            self.buffer.push_str(rest);
        }
        Ok(())
    }
}

pub fn with_line_feeds(text: &str) -> String {
    let mut changed = String::with_capacity(text.len());
    let mut start = 0;
    for end in memchr_iter(b'\r', text.as_bytes()) {
        changed.push_str(&text[start..end]);
        start = end + 1;
        if !text[start..].starts_with('\n') {
            changed.push('\n');
        }
    }
    changed + &text[start..]
}

pub fn count_lines(text: &str) -> usize {
    memchr_iter(b'\n', text.as_bytes()).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_end_becomes_one_line_feed() {
        assert_eq!(with_line_feeds("\ré\r\nb\r\r\nc\n\rd\r"), "\né\nb\n\nc\n\nd\n");
    }
}
