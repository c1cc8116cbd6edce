//! Another maker's `/v1/systemone` server, which keeps what it is sent and answers as a test says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::Desk;

/// In place of a status, this makes the stub close the connection without a response.
pub const HANG_UP: u16 = 0;

pub struct Stub {
    pub desk: Desk,
    bodies: Arc<Mutex<Vec<String>>>,
}

/// A request as it arrived.
pub struct Incoming {
    pub path: String,
    /// In lower case, a line for each.
    pub headers: String,
    /// Null if there is no body.
    pub json: Value,
    body: String,
}

impl Stub {
    /// `respond` gives the status and the body for each request. This server has no other route.
    pub fn new(respond: impl Fn(&Value) -> (u16, Value) + Send + Sync + 'static) -> Self {
        Self::with_headers(move |incoming| {
            let (status, body) = if incoming.path == "/health" || incoming.path.ends_with("/batch") {
                (404, Value::Null)
            } else {
                respond(&incoming.json)
            };
            (status, String::new(), body)
        })
    }

    /// `respond` gives the status, any header lines, and the body.
    pub fn with_headers(respond: impl Fn(&Incoming) -> (u16, String, Value) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let desk = Desk::new(format!("http://{}", listener.local_addr().unwrap()));
        let bodies = Arc::<Mutex<Vec<String>>>::default();
        let kept = bodies.clone();
        let serve = Arc::new(move |mut stream: TcpStream| {
            let Some(incoming) = read_request(&stream) else { return };
            if !incoming.body.is_empty() {
                kept.lock().unwrap().push(incoming.body.clone());
            }
            let (status, headers, reply) = respond(&incoming);
            let reply = reply.to_string();
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", reply.len());
            if status != HANG_UP {
                let _ = stream.write_all(format!("{head}\r\n{headers}\r\n{reply}").as_bytes());
            }
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
        Self { desk, bodies }
    }

    /// Says yes to everything.
    pub fn agreeable() -> Self {
        Self::new(|request| nouls(request, 0.75))
    }

    /// The bodies since the last call.
    pub fn take_bodies(&self) -> Vec<String> {
        std::mem::take(&mut self.bodies.lock().unwrap())
    }

    pub fn take_states(&self) -> Vec<Value> {
        self.take_bodies()
            .iter()
            .map(|body| serde_json::from_str::<Value>(body).unwrap()["state"].take())
            .collect()
    }
}

/// Answers each question with the same probability of yes, and with only the fields that a server must send.
pub fn nouls(request: &Value, yes: f64) -> (u16, Value) {
    let ids = request["questions"].as_object().unwrap().keys();
    let answers: Value = ids.map(|id| (id, json!({"type": "noul", "noul": yes}))).collect();
    (200, json!({"model": "stub", "answers": answers}))
}

pub fn refusal(status: u16, message: &str) -> (u16, Value) {
    (status, json!({"error": {"message": message}}))
}

/// Gives `None` if the client went away before its request was whole.
fn read_request(stream: &TcpStream) -> Option<Incoming> {
    let mut input = BufReader::new(stream);
    let mut lines = (&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let headers = Vec::from_iter(lines).join("\n").to_lowercase();
    let length = headers.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    input.take(length.unwrap_or(0)).read_to_string(&mut body).ok()?;
    let json = if first.starts_with("GET") { Value::Null } else { serde_json::from_str(&body).ok()? };
    Some(Incoming { path: first.split(' ').nth(1)?.into(), headers, json, body })
}
