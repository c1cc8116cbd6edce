//! Parsers for flags' values. Each error says what a good value looks like.

use std::time::Duration;

use bytesize::ByteSize;
use gavel_protocol::MOST_QUESTIONS;
use gavel_protocol::QuestionType;
use gavel_protocol::link::DeviceId;
use gavel_protocol::link::Precision;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_COUNT: usize = 1 << 30;
const MAX_SIZE: u64 = 1 << 50;

/// `None` is `auto`. The alias keeps clap from reading the `Option` as "this flag may be absent".
pub type DeviceChoice = Option<DeviceId>;

pub fn duration(text: &str) -> Result<Duration, String> {
    let value =
        humantime::parse_duration(text).ok().filter(|value| !value.is_zero() && *value <= MAX_DURATION);
    value.ok_or_else(|| {
        "give a time with its unit, such as 500ms or 30s, above zero and at most a year".into()
    })
}

pub fn size(text: &str) -> Result<u64, String> {
    let value = text.parse().ok().map(|ByteSize(bytes)| bytes).filter(|bytes| (1..=MAX_SIZE).contains(bytes));
    value.ok_or_else(|| "give a size above zero, such as 16MiB or 8GiB".into())
}

/// A size that may be `0`, for none.
pub fn size_or_zero(text: &str) -> Result<u64, String> {
    let value = text.parse().ok().map(|ByteSize(bytes)| bytes).filter(|bytes| *bytes <= MAX_SIZE);
    value.ok_or_else(|| "give a size, such as 512MiB, or 0 for none".into())
}

pub fn precision(text: &str) -> Result<Precision, String> {
    let value = Precision::ALL.into_iter().find(|precision| precision.name() == text);
    value.ok_or_else(|| "give full, int16, int8 or fp8".into())
}

pub fn count(text: &str) -> Result<usize, String> {
    let value = text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
    value.ok_or_else(|| format!("give a whole number from 1 to {MAX_COUNT}"))
}

pub fn question_count(text: &str) -> Result<usize, String> {
    let value = text.parse().ok().filter(|count| (1..=MOST_QUESTIONS).contains(count));
    value.ok_or_else(|| format!("give a whole number from 1 to {MOST_QUESTIONS}"))
}

pub fn port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| "give a port from 0 to 65535".into())
}

pub fn device(text: &str) -> Result<DeviceChoice, String> {
    if text == "auto" {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| "give auto, cpu, cuda or cuda:N".into())
}

/// `1.2` for every type of question, or `noul=3.2` for one.
pub fn temperature(text: &str) -> Result<(Option<QuestionType>, f64), String> {
    let (name, number) = match text.split_once('=') {
        Some((name, number)) => (Some(name.trim()), number),
        None => (None, text),
    };
    let unknown = |name| format!("`{name}` is not choice, noul or score");
    let kind = name.map(|name| QuestionType::from_name(name).ok_or_else(|| unknown(name))).transpose()?;
    let value = number.trim().parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
    Ok((kind, value.ok_or("give a number above zero, such as 1.2 or noul=3.2")?))
}
