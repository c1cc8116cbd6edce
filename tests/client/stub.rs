//! Another maker's `/v1/systemone` server, which keeps what it is sent and answers as a test says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::Desk;

pub struct Stub {
    pub desk: Desk,
    bodies: Arc<Mutex<Vec<String>>>,
}

impl Stub {
    /// `respond` gives a status and a body; the status 0 drops the connection.
    pub fn new(respond: impl Fn(&Value) -> (u16, Value) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let desk = Desk::new(format!("http://{}", listener.local_addr().unwrap()));
        let bodies = Arc::<Mutex<Vec<String>>>::default();
        let kept = bodies.clone();
        let serve = Arc::new(move |mut stream: TcpStream| {
            let body = read_body(&stream);
            let (status, reply) = serde_json::from_str(&body).map_or((404, Value::Null), |request| {
                kept.lock().unwrap().push(body);
                respond(&request)
            });
            let reply = reply.to_string();
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", reply.len());
            if status != 0 {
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

/// The same probability of yes for each question, in the least that a server may send.
pub fn nouls(request: &Value, yes: f64) -> (u16, Value) {
    let ids = request["questions"].as_object().unwrap().keys();
    let answers: Value = ids.map(|id| (id, json!({"type": "noul", "noul": yes}))).collect();
    (200, json!({"model": "stub", "answers": answers}))
}

pub fn refusal(status: u16, message: &str) -> (u16, Value) {
    (status, json!({"error": {"message": message}}))
}

fn read_body(stream: &TcpStream) -> String {
    let mut reader = BufReader::new(stream);
    let headers = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = |line: String| line.to_lowercase().strip_prefix("content-length: ")?.parse::<u64>().ok();
    let length = headers.filter_map(length).sum();
    let mut body = String::new();
    let _ = reader.take(length).read_to_string(&mut body);
    body
}
