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

impl Stub {
    /// `respond` gives the status and the body for each request.
    pub fn new(respond: impl Fn(&Value) -> (u16, Value) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let desk = Desk::new(format!("http://{}", listener.local_addr().unwrap()));
        let bodies = Arc::<Mutex<Vec<String>>>::default();
        let kept = bodies.clone();
        let serve = Arc::new(move |mut stream: TcpStream| {
            let body = read_body(&stream);
            let (status, reply) = match serde_json::from_str(&body) {
                Ok(request) => {
                    kept.lock().unwrap().push(body);
                    respond(&request)
                }
                // `GET /health` has no body, and this server has no such route.
                Err(_) => (404, Value::Null),
            };
            let reply = reply.to_string();
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", reply.len());
            if status != HANG_UP {
                let _ = write!(stream, "{head}\r\n\r\n{reply}");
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

fn read_body(stream: &TcpStream) -> String {
    let mut input = BufReader::new(stream);
    let headers = (&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = |line: String| line.to_lowercase().strip_prefix("content-length: ")?.parse::<u64>().ok();
    let length = headers.filter_map(length).sum();
    let mut body = String::new();
    let _ = input.take(length).read_to_string(&mut body);
    body
}
