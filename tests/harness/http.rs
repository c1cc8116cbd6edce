//! A bare HTTP/1.1 client. Unlike a library's it never retries, sends any bytes, and can hang up at any point.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::{PATIENCE, assert_contains};

#[derive(Clone)]
pub struct Call {
    head: String,
    body: Vec<u8>,
}

pub struct Connection(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    headers: Vec<(String, String)>,
    pub text: String,
}

impl Call {
    pub fn new(method: &str, path: &str) -> Self {
        Self { head: format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\n"), body: Vec::new() }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self::new("POST", path).header("content-length", &body.len().to_string()).raw_body(body)
    }

    /// A request to `/v1/systemone`.
    pub fn ask(request: &Value) -> Self {
        Self::post("/v1/systemone", request.to_string())
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }

    pub fn host(mut self, host: &str) -> Self {
        self.head = self.head.replacen("host: localhost", &format!("host: {host}"), 1);
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", &format!("Bearer {key}"))
    }

    /// Bytes after the headers, whatever those say.
    pub fn raw_body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn chunked(self, body: &[u8], chunk_size: usize) -> Self {
        let encode = |chunk: &[u8]| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
        let chunks: Vec<_> = body.chunks(chunk_size).chain([&[][..]]).map(encode).collect();
        self.header("transfer-encoding", "chunked").raw_body(chunks.concat())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [self.head.as_bytes(), b"\r\n", &self.body].concat()
    }
}

impl Connection {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    /// Writes the whole request before it reads, as most clients do.
    #[track_caller]
    pub fn call(&mut self, call: &Call) -> Reply {
        self.write(&call.to_bytes()).expect("the server takes the request");
        self.reply()
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        self.try_reply().expect("the server replies")
    }

    pub fn try_reply(&mut self) -> io::Result<Reply> {
        let mut lines = (&mut self.0).lines();
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let status = first.split(' ').nth(1).and_then(|code| code.parse().ok());
        let status = status.ok_or_else(|| io::Error::other(format!("not a status line: {first}")))?;
        let mut reply = Reply { status, headers: Vec::new(), text: String::new() };
        for line in lines {
            let line = line?;
            let Some((name, value)) = line.split_once(": ") else { break };
            reply.headers.push((name.to_ascii_lowercase(), value.into()));
        }
        let mut body = vec![0; reply.header("content-length").and_then(|n| n.parse().ok()).unwrap_or(0)];
        self.0.read_exact(&mut body)?;
        reply.text = String::from_utf8(body).map_err(io::Error::other)?;
        Ok(reply)
    }

    /// Waits for the server to close the connection without another word.
    pub fn is_closed(&mut self) -> bool {
        self.0
            .fill_buf()
            .map_or_else(|error| error.kind() == io::ErrorKind::ConnectionReset, <[u8]>::is_empty)
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("not JSON ({error}): {self:?}"))
    }

    /// Asserts a 200, and gives its JSON.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    /// Asserts this error, in the envelope and with the headers that every error has, and gives its message.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> String {
        let error = &self.json()["error"];
        assert_eq!((self.status, error["code"].as_str()), (status, Some(code)), "{}", self.text);
        assert_eq!(self.header("content-type"), Some("application/json"));
        let id = error["request_id"].as_str().expect("an error has a request id");
        assert_eq!((self.header("x-request-id"), self.header("x-typesafe-request-id")), (Some(id), Some(id)));
        let retry_after = self.header("retry-after").and_then(|seconds| seconds.parse::<u32>().ok());
        assert_eq!(retry_after.is_some_and(|seconds| seconds > 0), status == 503, "{self:?}");
        error["message"].as_str().expect("an error has a message").into()
    }

    #[track_caller]
    pub fn error_saying(&self, status: u16, code: &str, words: &str) {
        assert_contains(&self.error(status, code), words);
    }
}
