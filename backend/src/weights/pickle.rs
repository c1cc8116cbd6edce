//! Reads the pickles that `torch.save` writes, as data. Nothing in one is called or imported.
//!
//! candle's reader trusts the lengths that it finds and copies each value that is referred to twice, so a few
//! bytes could take any amount of memory. Here values lie in one list and refer to each other by index: memory
//! grows only with the input, and nothing recurses.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

/// A value's place in its [`Pickle`].
#[derive(Clone, Copy, Debug)]
pub struct Id(usize);

#[derive(Debug)]
pub enum Value {
    None,
    Bool(bool),
    Integer(i64),
    /// An integer that is too large for `Integer`.
    Huge,
    Float(f64),
    Text(String),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values.
    Dict(Vec<(Id, Id)>),
    /// A module's name and a name in it, joined by a full stop.
    Global(String),
    /// A global and the arguments that Python would call it with.
    Call(Id, Id),
    /// What stands for data outside the pickle.
    Persistent(Id),
}

pub struct Pickle {
    values: Vec<Value>,
    pub root: Id,
}

const ORDERED_DICT: &str = "collections.OrderedDict";

/// Python's unpickler, for protocol 2.
struct Unpickler<'a> {
    input: &'a [u8],
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl Pickle {
    /// Parses a pickle. It fails at a global that `is_known` does not pass.
    pub fn parse(input: &[u8], is_known: impl Fn(&str) -> bool) -> Result<Self> {
        let mut unpickler = Unpickler {
            input,
            values: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        loop {
            match unpickler.bytes()? {
                [b'.'] => return Ok(Self { root: unpickler.pop()?, values: unpickler.values }),
                [b'c'] => {
                    let name = format!("{}.{}", unpickler.line()?, unpickler.line()?);
                    let shown = gavel_protocol::excerpt(&name);
                    ensure!(
                        name == ORDERED_DICT || is_known(&name),
                        "it names `{shown}`, which is not plain data"
                    );
                    unpickler.push(Value::Global(name));
                }
                [opcode] => unpickler.step(opcode)?,
            }
        }
    }

    pub fn get(&self, id: Id) -> &Value {
        &self.values[id.0]
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        match self.get(id) {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        match self.get(id) {
            Value::Integer(number) => usize::try_from(*number).ok(),
            _ => None,
        }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        match self.get(id) {
            Value::Sequence(items) => Some(items),
            _ => None,
        }
    }

    /// Gives the entries of a dict whose keys are text. The last of a repeated key counts.
    pub fn entries(&self, id: Id) -> Option<HashMap<&str, Id>> {
        let Value::Dict(entries) = self.get(id) else { return None };
        Some(entries.iter().filter_map(|&(key, value)| Some((self.text(key)?, value))).collect())
    }
}

impl<'a> Unpickler<'a> {
    /// Executes one opcode. The names in the comments are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            // PROTO
            0x80 => _ = self.take(1)?,
            // MARK
            b'(' => self.marks.push(self.stack.len()),
            // BINPUT and LONG_BINPUT
            b'q' | b'r' => {
                let key = self.number(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            // BINGET and LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack
                    .push(*self.memo.get(&key).context("it refers to a value that it has not defined")?);
            }
            // APPEND and APPENDS
            b'a' | b'e' => {
                let items = if opcode == b'a' { self.pop_some(1)? } else { self.pop_to_mark()? };
                let Value::Sequence(list) = self.top_value()? else { bail!("it appends to what is no list") };
                list.extend(items);
            }
            // SETITEM and SETITEMS
            b's' | b'u' => {
                let items = if opcode == b's' { self.pop_some(2)? } else { self.pop_to_mark()? };
                let (pairs, []) = items.as_chunks() else { bail!("it has a key without a value") };
                let Value::Dict(dict) = self.top_value()? else { bail!("it sets a key of what is no dict") };
                dict.extend(pairs.iter().map(|&[key, value]| (key, value)));
            }
            // BUILD sets an object's attributes, which hold only the versions of a state dict's modules.
            b'b' => _ = self.pop()?,
            _ => {
                let value = self.new_value(opcode)?;
                self.push(value);
            }
        }
        Ok(())
    }

    fn new_value(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            b'N' => Value::None,
            // NEWTRUE and NEWFALSE
            0x88 | 0x89 => Value::Bool(opcode == 0x88),
            // BININT1, BININT2 and BININT
            b'K' => Value::Integer(self.number(1)?.into()),
            b'M' => Value::Integer(self.number(2)?.into()),
            b'J' => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            // LONG1
            0x8a => {
                let length = self.number(1)?;
                long(self.take(length as usize)?)
            }
            // BINFLOAT
            b'G' => Value::Float(f64::from_be_bytes(self.bytes()?)),
            // BINUNICODE
            b'X' => {
                let length = self.number(4)?;
                Value::Text(String::from_utf8_lossy(self.take(length as usize)?).into())
            }
            // EMPTY_LIST, EMPTY_TUPLE and EMPTY_DICT
            b']' | b')' => Value::Sequence(Vec::new()),
            b'}' => Value::Dict(Vec::new()),
            // TUPLE, and TUPLE1 to TUPLE3
            b't' => Value::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Value::Sequence(self.pop_some(usize::from(opcode - 0x84))?),
            // BINPERSID
            b'Q' => Value::Persistent(self.pop()?),
            // REDUCE
            b'R' => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match &self.values[function.0] {
                    Value::Global(name) if name == ORDERED_DICT => Value::Dict(Vec::new()),
                    _ => Value::Call(function, arguments),
                }
            }
            _ => bail!("it has the opcode {opcode:#04x}, which `torch.save` does not write for plain data"),
        })
    }

    fn push(&mut self, value: Value) {
        self.stack.push(Id(self.values.len()));
        self.values.push(value);
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("it uses a value that is not there")
    }

    fn top_value(&mut self) -> Result<&mut Value> {
        let Id(index) = self.top()?;
        Ok(&mut self.values[index])
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_some(1)?[0])
    }

    fn pop_some(&mut self, count: usize) -> Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).context("it uses a value that is not there")?;
        Ok(self.stack.split_off(first))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        Ok(self.stack.split_off(mark.context("it closes a group that it has not opened")?))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.input.split_off(..count).context("it ends too soon")
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    /// Reads an unsigned little-endian number of up to four bytes.
    fn number(&mut self, bytes: usize) -> Result<u32> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    fn line(&mut self) -> Result<String> {
        let length = self.input.iter().position(|&byte| byte == b'\n').context("it ends too soon")?;
        Ok(String::from_utf8_lossy(&self.take(length + 1)?[..length]).into())
    }
}

/// Reads a little-endian integer in two's complement.
fn long(bytes: &[u8]) -> Value {
    if bytes.len() > size_of::<i64>() {
        return Value::Huge;
    }
    let sign = if bytes.last().is_some_and(|&highest| highest >= 0x80) { -1 } else { 0 };
    Value::Integer(bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
}
