//! A Hugging Face hub on loopback, with the repository acme/tiny, and acme/base for it to name.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha1::{Digest, Sha1};
use tempfile::TempDir;

use crate::harness::{Launch, Server, gavel};
use crate::{files_of, hex, sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Variables that would lead a test to the developer's own proxy, cache or token.
const INHERITED: [&str; 16] = [
    "ALL_PROXY",
    "all_proxy",
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "NO_PROXY",
    "no_proxy",
    "HF_HUB_OFFLINE",
    "HF_HUB_CACHE",
    "HF_TOKEN",
    "HF_TOKEN_PATH",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HUGGINGFACE_HUB_CACHE",
    "HUGGING_FACE_HUB_TOKEN",
    "TRANSFORMERS_OFFLINE",
];

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

#[derive(Default)]
pub struct State {
    /// What `main` is.
    pub commit: &'static str,
    pub files: Vec<(String, Vec<u8>)>,
    pub base_files: Vec<(String, Vec<u8>)>,
    /// Each request's path, and the first byte that it asked for.
    pub requests: Vec<(String, usize)>,
    /// Each request's lines, from the first to the last header.
    pub heads: Vec<Vec<String>>,
    /// A path that begins with the first of a pair is redirected, with the second in its place.
    pub redirects: Vec<(&'static str, String)>,
    /// Downloads need this token.
    pub gate: Option<&'static str>,
    /// This token is refused everywhere.
    pub expired: Option<&'static str>,
    /// No more than this much of a file is ever sent.
    pub cut_at: Option<usize>,
    /// The file of this name arrives with one bit wrong.
    pub garbles: Option<&'static str>,
    pub down: bool,
    pub fault: Option<Fault>,
    /// Connections that are never answered.
    held: Vec<TcpStream>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// It strikes the requests whose path has this in it.
    pub call: &'static str,
    /// The status, with any header of its own. With none, there is no answer at all.
    pub status: Option<&'static str>,
    pub times: usize,
}

impl MockHub {
    pub fn serving(checkpoint: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state =
            Arc::new(Mutex::new(State { commit: COMMIT, files: files_of(checkpoint), ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|peer| shared.lock().unwrap().serve(peer))
        });
        Self { url, state, home: tempfile::tempdir().unwrap() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn launch(&self, model: &str) -> Launch {
        let launch = INHERITED.into_iter().fold(Server::real(""), Launch::without_env);
        launch.env("GAVEL_MODEL", model).env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home())
    }

    /// `gavel ARGS`, with this hub and its cache.
    pub fn command(&self, args: &str) -> Command {
        let mut command = gavel();
        for name in INHERITED {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home()).args(args.split_whitespace());
        command
    }

    pub fn run(&self, args: &str) -> Output {
        self.command(args).output().unwrap()
    }

    /// For each request since the last call, the value of one of its headers.
    pub fn take_headers(&self, name: &str) -> Vec<Option<String>> {
        let value = |line: &String| {
            let (found, value) = line.split_once(": ")?;
            found.eq_ignore_ascii_case(name).then(|| value.to_owned())
        };
        std::mem::take(&mut self.state().heads).iter().map(|head| head.iter().find_map(value)).collect()
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home().join("hub/models--acme--tiny").join(path)
    }
}

pub fn git_hash(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

impl State {
    fn serve(&mut self, mut peer: TcpStream) {
        let lines = BufReader::new(&peer).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)).filter(|_| !self.down) else {
            return;
        };
        let header = |prefix| head.iter().find_map(|line| line.strip_prefix(prefix));
        let first = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((path.into(), first));
        self.heads.push(head.clone());
        let redirect =
            self.redirects.iter().find_map(|(from, to)| Some(format!("{to}{}", path.strip_prefix(from)?)));
        if let Some(location) = redirect {
            let _ = write!(peer, "HTTP/1.1 302 Found\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n");
            return;
        }

        let (mut status, mut body) = self.answer(path, header("authorization: Bearer "));
        if let Some(fault) = self.fault.as_mut().filter(|fault| path.contains(fault.call) && fault.times > 0)
        {
            fault.times -= 1;
            let Some(refusal) = fault.status else { return self.held.push(peer) };
            status = refusal;
            body = b"<!doctype html>".into();
        } else if first > 0 {
            status = "206 Partial Content";
            body.drain(..first);
        }
        let head =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        body.truncate(self.cut_at.unwrap_or(usize::MAX).saturating_sub(first));
        let _ = peer.write_all(&[head.as_bytes(), &body].concat());
    }

    /// The status, with any header of its own, and the body.
    fn answer(&self, path: &str, token: Option<&str>) -> (&'static str, Vec<u8>) {
        if token.is_some() && token == self.expired {
            return ("401 Unauthorized", Vec::new());
        }
        let is_base =
            !self.base_files.is_empty() && path.trim_start_matches("/api/models").starts_with("/acme/base/");
        let (repository, files) =
            if is_base { ("acme/base", &self.base_files) } else { ("acme/tiny", &self.files) };
        let name = path.strip_prefix(&format!("/{repository}/resolve/{}/", self.commit));
        if let Some((name, bytes)) = files.iter().find(|(file, _)| Some(file.as_str()) == name) {
            if self.gate.is_some() && self.gate != token {
                return ("401 Unauthorized\r\nx-error-code: GatedRepo", Vec::new());
            }
            let mut bytes = bytes.clone();
            *bytes.last_mut().unwrap() ^= u8::from(self.garbles == Some(name));
            return ("200 OK", bytes);
        }
        let listed = |(name, bytes): &(String, Vec<u8>)| {
            let large = name.ends_with(".safetensors").then(|| json!({"oid": sha256(bytes)}));
            json!({"type": "file", "path": name, "size": bytes.len(), "oid": git_hash(bytes), "lfs": large})
        };
        let body = match path
            .strip_prefix(&format!("/api/models/{repository}/"))
            .and_then(|rest| rest.split_once('/'))
        {
            Some(("revision", revision)) if ["main", self.commit].contains(&revision) => {
                json!({"sha": self.commit})
            }
            Some(("revision", _)) => return ("404 Not Found\r\nx-error-code: RevisionNotFound", Vec::new()),
            Some(("tree", _)) => files.iter().map(listed).collect(),
            _ => return ("401 Unauthorized", Vec::new()),
        };
        ("200 OK", body.to_string().into())
    }
}
