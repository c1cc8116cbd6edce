//! Strict JSON reading under a size limit.
//!
//! The reader counts the code points that a value has as compact JSON. Past the limit it goes on
//! counting but stops building, so a huge body costs no memory and its refusal still gives its size.

use indexmap::IndexMap;
use indexmap::map::Entry;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use crate::content::quoted_length;
use crate::{Content, Error, Number, excerpt};

const MAX_DEPTH: usize = 64;

pub(crate) struct Reader<'a> {
    json: Jiter<'a>,
    path: Vec<Step>,
    code_points: usize,
    limit: usize,
}

enum Step {
    Key(String),
    Index(usize),
}

impl<'a> Reader<'a> {
    pub fn new(json: &'a [u8], limit: usize) -> Self {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        // NaN is allowed here so that it is later refused by name, and not as a stray letter.
        Self { json: Jiter::new(json).with_allow_inf_nan(), path: Vec::new(), code_points: 0, limit }
    }

    pub fn code_points(&self) -> usize {
        self.code_points
    }

    /// Calls `field` with each key of the body's top level; it must read or skip the value.
    pub fn fields(
        &mut self,
        mut field: impl FnMut(&mut Self, &str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.step(Jiter::peek)? != Peek::Object {
            return Err(Error::invalid("the body must be a JSON object"));
        }
        self.entries(|reader, key| field(reader, &key))
    }

    pub fn value(&mut self) -> Result<Content, Error> {
        let peek = self.step(Jiter::peek)?;
        self.known_value(peek)
    }

    /// Reads a value without counting it, keeping it only if it has at most `limit` code points.
    pub fn uncounted_value(&mut self, limit: usize) -> Result<Option<Content>, Error> {
        Ok(self.measured_value(limit)?.0)
    }

    /// The same, with the code points that it has.
    pub fn measured_value(&mut self, limit: usize) -> Result<(Option<Content>, usize), Error> {
        let outer_code_points = self.code_points;
        let outer_limit = self.limit;
        self.code_points = 0;
        self.limit = limit;
        let value = self.value()?;
        let measured = (self.within_limit().then_some(value), self.code_points);
        self.code_points = outer_code_points;
        self.limit = outer_limit;
        Ok(measured)
    }

    /// Calls `item` at each item of an array; it must read the value.
    pub fn items(&mut self, mut item: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        if self.step(Jiter::peek)? != Peek::Array {
            return Err(self.refuse("must be an array"));
        }
        let mut next = self.step(Jiter::known_array)?;
        let mut index = 0;
        while next.is_some() {
            self.path.push(Step::Index(index));
            item(self)?;
            self.path.pop();
            index += 1;
            next = self.step(Jiter::array_step)?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.step(Jiter::finish)
    }

    pub fn duplicate(&self) -> Error {
        self.refuse("this key appears twice; remove or rename one")
    }

    fn known_value(&mut self, peek: Peek) -> Result<Content, Error> {
        match peek {
            Peek::Null => {
                self.code_points += "null".len();
                self.step(Jiter::known_null).map(|()| Content::Null)
            }
            Peek::True | Peek::False => {
                self.code_points += if peek == Peek::True { "true".len() } else { "false".len() };
                self.step(|json| json.known_bool(peek)).map(Content::Bool)
            }
            Peek::String => {
                let room = self.limit.saturating_sub(self.code_points);
                let (length, text) = self.step(|json| {
                    let text = json.known_str()?;
                    let length = quoted_length(text);
                    Ok((length, if length <= room { text.to_owned() } else { String::new() }))
                })?;
                self.code_points += length;
                Ok(Content::String(text))
            }
            Peek::Array | Peek::Object if self.path.len() >= MAX_DEPTH => {
                Err(self.refuse(&format!("nested more than {MAX_DEPTH} deep; flatten it")))
            }
            Peek::Array => self.array(),
            Peek::Object => self.object(),
            _ => self.number(peek),
        }
    }

    fn number(&mut self, peek: Peek) -> Result<Content, Error> {
        let is_kept = self.within_limit();
        let read = self.step(|json| {
            let literal = json.known_number_bytes(peek)?;
            // A refused body may hold millions of these, so they are counted without being built.
            if !is_kept && literal.iter().all(u8::is_ascii_digit) {
                return Ok(Some((literal.len(), Content::Null)));
            }
            let literal = String::from_utf8_lossy(literal);
            let number = if literal.contains(['N', 'I']) { None } else { Number::from_literal(&literal) };
            Ok(number.map(|number| (number.as_str().len(), Content::Number(number))))
        })?;
        let (length, number) =
            read.ok_or_else(|| self.refuse("the number is not finite; send null or a string"))?;
        self.code_points += length;
        Ok(number)
    }

    fn array(&mut self) -> Result<Content, Error> {
        let mut items = Vec::new();
        let mut count = 0;
        let mut next = self.step(Jiter::known_array)?;
        while let Some(peek) = next {
            self.path.push(Step::Index(count));
            let item = self.known_value(peek)?;
            self.path.pop();
            if self.within_limit() {
                items.push(item);
            }
            count += 1;
            next = self.step(Jiter::array_step)?;
        }
        self.code_points += "[]".len() + count.saturating_sub(1);
        Ok(Content::Array(items))
    }

    fn object(&mut self) -> Result<Content, Error> {
        let mut entries = IndexMap::new();
        let mut count = 0usize;
        self.entries(|reader, key| {
            let Entry::Vacant(entry) = entries.entry(key) else { return Err(reader.duplicate()) };
            reader.code_points += quoted_length(entry.key()) + ":".len();
            let value = reader.value()?;
            if reader.within_limit() {
                entry.insert(value);
            }
            count += 1;
            Ok(())
        })?;
        self.code_points += "{}".len() + count.saturating_sub(1);
        Ok(Content::Object(entries))
    }

    fn entries(
        &mut self,
        mut entry: impl FnMut(&mut Self, String) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut next = self.step(|json| Ok(json.known_object()?.map(str::to_owned)))?;
        while let Some(key) = next {
            self.path.push(Step::Key(excerpt(&key)));
            entry(self, key)?;
            self.path.pop();
            next = self.step(|json| Ok(json.next_key()?.map(str::to_owned)))?;
        }
        Ok(())
    }

    fn within_limit(&self) -> bool {
        self.code_points <= self.limit
    }

    fn step<T>(&mut self, step: impl FnOnce(&mut Jiter<'a>) -> Result<T, JiterError>) -> Result<T, Error> {
        use JsonErrorType::{
            InvalidUnicodeCodePoint, LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape,
        };
        step(&mut self.json).map_err(|error| {
            let place = self.json.error_position(error.index);
            self.refuse(&match &error.error_type {
                JiterErrorType::JsonError(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape) => {
                    format!("a lone surrogate (half an emoji) at {place}; cut text between whole characters")
                }
                JiterErrorType::JsonError(InvalidUnicodeCodePoint) => {
                    format!("not valid UTF-8 at {place}; send UTF-8, and cut text between whole characters")
                }
                cause => format!("not valid JSON: {cause} at {place}"),
            })
        })
    }

    fn refuse(&self, problem: &str) -> Error {
        const SHOWN_STEPS: usize = 8;
        let mut field = String::new();
        for step in self.path.iter().take(SHOWN_STEPS) {
            match step {
                Step::Key(key) if field.is_empty() => field.push_str(key),
                Step::Key(key) => field.extend([".", key]),
                Step::Index(index) => field.push_str(&format!("[{index}]")),
            }
        }
        let field = if field.is_empty() { "the body" } else { &field };
        let more = if self.path.len() > SHOWN_STEPS { "…" } else { "" };
        Error::invalid(format!("{field}{more}: {problem}"))
    }
}
