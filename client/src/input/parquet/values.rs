//! Parquet's values as JSON. What JSON has no type for becomes text, and no digit is lost.

use chrono::{DateTime, NaiveTime};
use gavel_protocol::Content;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::record::Field;
use parquet::schema::types::Type;

use crate::answer::text;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// `kind` is the value's type in the file's schema.
pub fn content(value: &Field, kind: &Type) -> Content {
    let logical = kind.get_basic_info().logical_type_ref();
    match (value, logical) {
        (Field::Null, _) => Content::Null,
        (Field::Bool(value), _) => Content::Bool(*value),
        (Field::Str(text), _) => text.as_str().into(),
        (Field::Bytes(bytes), _) => Content::String(bytes_text(bytes.data(), kind)),
        (Field::TimestampMillis(count), _) => moment(*count, 1_000, logical),
        (Field::TimestampMicros(count), _) => moment(*count, 1_000_000, logical),
        (Field::Long(count), Some(LogicalType::Timestamp(time))) => {
            moment(*count, per_second(&time.unit), logical)
        }
        (Field::TimeMillis(count), _) => time_of_day((*count).into(), 1_000),
        (Field::TimeMicros(count), _) => time_of_day(*count, 1_000_000),
        (Field::Int(count), Some(LogicalType::Time(time))) => {
            time_of_day((*count).into(), per_second(&time.unit))
        }
        (Field::Long(count), Some(LogicalType::Time(time))) => time_of_day(*count, per_second(&time.unit)),
        (Field::Date(_) | Field::Decimal(_), _) => value.to_string().trim_end_matches('.').into(),
        (Field::Group(row), _) => {
            let fields = row.get_column_iter().enumerate();
            Content::Object(
                fields.map(|(at, (name, value))| (name.clone(), content(value, child(kind, at)))).collect(),
            )
        }
        (Field::ListInternal(list), _) => {
            let is_wrapped = kind.get_basic_info().converted_type() == ConvertedType::LIST;
            let element = if is_wrapped { child(child(kind, 0), 0) } else { kind };
            Content::Array(list.elements().iter().map(|value| content(value, element)).collect())
        }
        (Field::MapInternal(map), _) => {
            let pair = child(kind, 0);
            let entry = |(key, value): &(Field, Field)| {
                (text(&content(key, child(pair, 0))), content(value, child(pair, 1)))
            };
            Content::Object(map.entries().iter().map(entry).collect())
        }
        // The rest are numbers. JSON has no NaN and no infinity, so those stay text.
        (number, _) => {
            let digits = number.to_string();
            Content::parse(digits.as_bytes()).unwrap_or(Content::String(digits))
        }
    }
}

/// Old writers nest lists in other ways, and then the nearest type has to do.
fn child(kind: &Type, index: usize) -> &Type {
    if kind.is_group() { kind.get_fields().get(index).map_or(kind, |child| child) } else { kind }
}

fn per_second(unit: &TimeUnit) -> i64 {
    match unit {
        TimeUnit::MILLIS => 1_000,
        TimeUnit::MICROS => 1_000_000,
        TimeUnit::NANOS => NANOS_PER_SECOND,
    }
}

fn split(count: i64, per_second: i64) -> (i64, u32) {
    (count.div_euclid(per_second), (count.rem_euclid(per_second) * (NANOS_PER_SECOND / per_second)) as u32)
}

fn moment(count: i64, per_second: i64, logical: Option<&LogicalType>) -> Content {
    let (seconds, nanos) = split(count, per_second);
    let is_utc = matches!(logical, Some(LogicalType::Timestamp(time)) if time.is_adjusted_to_u_t_c);
    let zone = if is_utc { "+00:00" } else { "" };
    let moment =
        DateTime::from_timestamp(seconds, nanos).map(|moment| format!("{}{zone}", moment.naive_utc()));
    Content::String(moment.unwrap_or_else(|| count.to_string()))
}

fn time_of_day(count: i64, per_second: i64) -> Content {
    let (seconds, nanos) = split(count, per_second);
    let time = u32::try_from(seconds)
        .ok()
        .and_then(|seconds| NaiveTime::from_num_seconds_from_midnight_opt(seconds, nanos));
    Content::String(time.map_or_else(|| count.to_string(), |time| time.to_string()))
}

fn bytes_text(bytes: &[u8], kind: &Type) -> String {
    let info = kind.get_basic_info();
    match bytes.as_chunks() {
        ([_, _, _, _], []) if info.logical_type_ref() == Some(&LogicalType::Uuid) => {
            [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
        }
        (&[months, days, millis], []) if info.converted_type() == ConvertedType::INTERVAL => {
            let [months, days, millis] = [months, days, millis].map(u32::from_le_bytes);
            format!("P{months}M{days}DT{}S", f64::from(millis) / 1e3)
        }
        // Some writers store text without saying so.
        _ => String::from_utf8(bytes.into()).unwrap_or_else(|_| hex::encode(bytes)),
    }
}
