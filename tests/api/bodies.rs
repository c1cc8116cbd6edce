//! How a body may arrive: its type, encoding, framing and size.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::harness::{Call, Server, example};

const PATH: &str = "/v1/systemone";

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn padded_to(length: usize) -> Vec<u8> {
    let mut body = example().to_string().into_bytes();
    body.resize(length, b' ');
    body
}

fn every_way_to_send(json: &[u8]) -> [Call; 6] {
    let zstd = |bytes| zstd::encode_all(bytes, 3).unwrap();
    let (front, back) = json.split_at(100);
    [
        Call::post(PATH, json),
        Call::new("POST", PATH).chunked(json, 333),
        Call::post(PATH, gzip(json)).header("content-encoding", "GZIP"),
        Call::post(PATH, [gzip(front), gzip(back)].concat()).header("content-encoding", "gzip"),
        Call::post(PATH, [zstd(front), zstd(back)].concat()).header("content-encoding", "zstd"),
        Call::new("POST", PATH).header("content-encoding", "zstd").chunked(&zstd(json), 7),
    ]
}

#[test]
fn a_body_of_exactly_max_body_passes_however_it_is_sent_and_one_more_byte_does_not() {
    // One limit for each side of the size at which parsing leaves the serving thread.
    for limit in [1000, 300_000] {
        let server = Server::scripted().flags(&format!("--max-body {limit}")).start();
        let expected = server.ask(&example()).ok();
        for call in every_way_to_send(&padded_to(limit)) {
            assert_eq!(server.call(&call).ok(), expected);
        }
        for call in every_way_to_send(&padded_to(limit + 1)) {
            server.call(&call).error_saying(413, "body_too_large", "--max-body");
        }
    }
}

#[test]
fn a_client_that_sends_all_of_an_oversized_body_still_reads_the_refusal() {
    let reply = Server::scripted().start().post(PATH, padded_to((16 << 20) + 1));
    reply.error_saying(413, "body_too_large", "16.0 MiB");
    assert_eq!(reply.header("connection"), Some("close"));
}

#[test]
fn a_large_legend_comes_back_as_it_was_sent() {
    let levels = json!(["é".repeat(50_000), {"b": 1.0, "a": [1]}]);
    let request = json!({"state": "", "questions": {"q": {"type": "score", "criteria": levels}}});
    let legend = &Server::scripted().start().ask(&request).ok()["answers"]["q"]["legend"];
    assert_eq!(legend.to_string(), json!({"0": levels[0], "1": levels[1]}).to_string());
}

#[test]
fn json_is_read_under_curls_content_type_or_none_and_after_a_byte_order_mark() {
    let server = Server::scripted().start();
    for kind in ["application/json", "Application/JSON; charset=utf-8", "application/x-www-form-urlencoded"] {
        server.call(&Call::ask(&example()).header("content-type", kind)).ok();
    }
    server.post(PATH, format!("\u{feff}{}", example())).ok();
}

#[test]
fn other_types_and_encodings_are_refused_by_name() {
    let server = Server::scripted().start();
    let with = |name, value| server.call(&Call::ask(&example()).header(name, value));
    with("content-type", "text/xml").error_saying(415, "unsupported_media_type", "text/xml");
    with("content-encoding", "br").error_saying(415, "unsupported_media_type", "zstd");
    with("content-encoding", "gzip, zstd").error(415, "unsupported_media_type");
    with("content-type", "multipart/form-data; boundary=x").error_saying(
        422,
        "invalid_request",
        "reads text",
    );
}

#[test]
fn a_cut_or_mislabelled_stream_is_refused_and_never_half_read() {
    let server = Server::scripted().start();
    let json = padded_to(1000);
    for (encoding, whole) in [("gzip", gzip(&json)), ("zstd", zstd::encode_all(&json[..], 3).unwrap())] {
        for body in [&whole[..whole.len() - 1], &json] {
            let call = Call::post(PATH, body).header("content-encoding", encoding);
            server.call(&call).error_saying(422, "invalid_request", encoding);
        }
    }
    let bad_chunk = Call::new("POST", PATH).header("transfer-encoding", "chunked").raw_body("zz\r\n");
    server.call(&bad_chunk).error_saying(422, "invalid_request", "chunks");
}

#[test]
fn a_connection_outlives_a_refused_request() {
    let server = Server::scripted().start();
    let mut connection = server.connect();
    connection.call(&Call::post(PATH, "{")).error(422, "invalid_request");
    connection.call(&Call::get("/nowhere")).error(404, "not_found");
    connection.call(&Call::ask(&example())).ok();
}
