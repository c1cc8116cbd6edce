//! Heavy traffic, shared by tests and benchmarks.

use std::sync::Barrier;
use std::thread;

use super::{Call, Reply, Server};

const MAX_BODY: usize = 16 << 20;

/// Bodies at the default `--max-body`, by what makes each costly.
pub fn heavy_bodies() -> [(&'static str, Call); 4] {
    let filled = |open: &str, item: &str, close: &str| {
        let count = (MAX_BODY - open.len() - close.len()) / item.len();
        [open, &item.repeat(count), close].concat().into_bytes()
    };
    let path = "/v1/systemone";
    let text = filled(r#"{"state":""#, "a", r#""}"#);
    let zeros = filled(r#"{"state":["#, "0,", "0]}");
    let compressed = zstd::encode_all(&zeros[..], 1).unwrap();
    [
        ("one string", Call::post(path, &text[..])),
        ("one string, chunked", Call::new("POST", path).chunked(&text, 1 << 16)),
        ("[0,0,…]", Call::post(path, zeros)),
        ("[0,0,…], zstd", Call::post(path, compressed).header("content-encoding", "zstd")),
    ]
}

/// Each on its own connection, and each written whole before its reply is read.
pub fn send_at_once(server: &Server, call: &Call, count: usize) -> Vec<Reply> {
    let bytes = call.to_bytes();
    let start = Barrier::new(count);
    let send = || {
        start.wait();
        let mut connection = server.connect();
        connection.write(&bytes).expect("the server takes the request");
        connection.reply()
    };
    thread::scope(|scope| {
        let senders: Vec<_> = (0..count).map(|_| scope.spawn(send)).collect();
        senders.into_iter().map(|sender| sender.join().unwrap()).collect()
    })
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) * percent / 100]
}
