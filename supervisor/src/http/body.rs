//! Receives a request's body within the limits on type, size, memory and time, and inflates it.

use std::borrow::Cow;
use std::io::Read;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use bytesize::ByteSize;
use gavel_protocol::{Code, Error, excerpt};
use http_body_util::BodyExt;

use super::connections::Activity;
use super::resources::Claim;
use crate::config::Config;

/// A body as it was sent.
pub(super) struct Upload {
    bytes: Vec<u8>,
    encoding: Encoding,
}

#[derive(Clone, Copy)]
enum Encoding {
    Identity,
    Gzip,
    Zstd,
}

impl Upload {
    pub async fn receive(config: &Config, request: Request, claim: &Claim<'_>) -> Result<Self, Error> {
        let (head, body) = request.into_parts();
        check_content_type(&head.headers)?;
        let encoding = encoding(&head.headers)?;
        let limit = config.max_body;
        let patience = config.body_timeout;
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large("is", limit));
        }
        let reading = read(body, limit, claim);
        let bytes = tokio::time::timeout(patience, reading).await.map_err(|_| {
            let patience = humantime::format_duration(patience);
            Error::new(Code::BodyTimeout, format!("the body took over {patience} to arrive; send it again"))
        })??;
        if let Some(activity) = head.extensions.get::<Activity>() {
            activity.body_arrived();
        }
        Ok(Self { bytes, encoding })
    }

    /// The JSON, or `body_too_large` as soon as it passes `limit`.
    pub fn inflate(&self, limit: usize) -> Result<Cow<'_, [u8]>, Error> {
        let sent = self.bytes.as_slice();
        if sent.len() > limit {
            return Err(too_large("is", limit));
        }
        let mut json = Vec::new();
        let mut drain = |decoder: &mut dyn Read| decoder.take(limit as u64 + 1).read_to_end(&mut json);
        let (name, result) = match self.encoding {
            Encoding::Identity => return Ok(sent.into()),
            Encoding::Gzip => ("gzip", drain(&mut flate2::bufread::MultiGzDecoder::new(sent))),
            Encoding::Zstd => {
                ("zstd", zstd::Decoder::with_buffer(sent).and_then(|mut zstd| drain(&mut zstd)))
            }
        };
        match result {
            Ok(length) if length > limit => Err(too_large("inflates to", limit)),
            Ok(_) => Ok(json.into()),
            Err(error) => Err(Error::invalid(format!(
                "the body is not valid {name}, as Content-Encoding says: {error}"
            ))),
        }
    }
}

async fn read(mut body: Body, limit: usize, claim: &Claim<'_>) -> Result<Vec<u8>, Error> {
    let longest = body.size_hint().exact().map_or(limit, |declared| declared as usize);
    let mut bytes = Vec::new();
    while let Some(arrival) = body.frame().await {
        let arrival =
            arrival.map_err(|_| Error::invalid("the body was cut short, or its chunks are malformed"))?;
        let Some(chunk) = arrival.data_ref() else { continue };
        let length = bytes.len() + chunk.len();
        if length > limit {
            return Err(too_large("is", limit));
        }
        if length > bytes.capacity() {
            let capacity = length.next_power_of_two().min(longest);
            claim.reserve(capacity)?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(chunk);
    }
    Ok(bytes)
}

fn check_content_type(headers: &HeaderMap) -> Result<(), Error> {
    let declared = lowercase(headers, header::CONTENT_TYPE);
    match declared.split(';').next().unwrap_or_default().trim() {
        // The last is what curl sends when told nothing.
        "" | "application/json" | "application/x-www-form-urlencoded" => Ok(()),
        media if media.starts_with("application/") && media.ends_with("+json") => Ok(()),
        media if media.starts_with("multipart/") => Err(Error::invalid(
            "the body is multipart, and this server reads text, not images; send JSON, and describe any image \
             in `state`",
        )),
        media => Err(unsupported("Content-Type", media, "application/json")),
    }
}

fn encoding(headers: &HeaderMap) -> Result<Encoding, Error> {
    match lowercase(headers, header::CONTENT_ENCODING).as_str() {
        "" | "identity" => Ok(Encoding::Identity),
        "gzip" | "x-gzip" => Ok(Encoding::Gzip),
        "zstd" => Ok(Encoding::Zstd),
        other => Err(unsupported("Content-Encoding", other, "zstd, gzip or none")),
    }
}

fn lowercase(headers: &HeaderMap, name: header::HeaderName) -> String {
    let mut values: Vec<_> =
        headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
    values.dedup();
    values.join(", ").to_ascii_lowercase()
}

fn unsupported(header: &str, value: &str, supported: &str) -> Error {
    let message = format!("{header}: `{}` is not read here; send {supported}", excerpt(value));
    Error::new(Code::UnsupportedMediaType, message)
}

fn too_large(verb: &str, limit: usize) -> Error {
    let limit = ByteSize(limit as u64);
    Error::new(Code::BodyTooLarge, format!("the body {verb} over {limit}; send less, or raise --max-body"))
}
