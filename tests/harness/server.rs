//! One `gavel serve` on a free loopback port, with a temporary folder for its log and control socket.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{Call, Connection, Reply, fixture, gavel, isolated, scripted, wait_for};

/// A server about to start. Its defaults are variables, so any flag overrides them.
pub struct Launch {
    folder: TempDir,
    args: Vec<OsString>,
    variables: Vec<(String, Option<OsString>)>,
    wrapper: Vec<String>,
    key: Option<String>,
}

pub struct Server {
    pub address: SocketAddr,
    /// Sent by [`Server::get`], [`Server::post`] and [`Server::ask`].
    pub key: Option<String>,
    process: Child,
    folder: TempDir,
}

impl Launch {
    /// Flags separated by spaces. For a value that may hold one, use [`Launch::arg`].
    pub fn flags(self, flags: &str) -> Self {
        flags.split_whitespace().fold(self, Self::arg)
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), Some(value.as_ref().into())));
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.variables.push((name.into(), None));
        self
    }

    pub fn key(mut self, key: &str) -> Self {
        self.key = Some(key.into());
        self.env("GAVEL_API_KEY", key)
    }

    /// Runs the server through another program, such as `prlimit --nofile=100`.
    pub fn under(mut self, wrapper: &str) -> Self {
        self.wrapper = wrapper.split_whitespace().map(String::from).collect();
        self
    }

    /// Writes a file in the server's working directory. The scripted backend's model is `model/` there.
    pub fn file(self, name: &str, text: &str) -> Self {
        write(&self.folder.path().join(name), text);
        self
    }

    /// Uses a shell script as the backend.
    pub fn backend_script(self, script: &str) -> Self {
        // A child writes it: were it open here while another test forks, running it would fail as "busy".
        let path = self.folder.path().join("backend.sh");
        let writing = ["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0" && chmod +x "$0""#];
        assert!(Command::new("sh").args(writing).arg(&path).arg(script).status().unwrap().success());
        self.env("GAVEL_BACKEND", path)
    }

    /// Returns when the server is ready.
    #[track_caller]
    pub fn start(self) -> Server {
        let mut server = self.spawn();
        wait_for("the server to be ready", || {
            assert!(server.process.try_wait().unwrap().is_none(), "the server exited");
            (server.try_call(&Call::get("/healthz")).ok()?.status == 200).then_some(())
        });
        server
    }

    /// Returns when the port is open.
    #[track_caller]
    pub fn spawn(self) -> Server {
        let mut server = self.run();
        server.address = wait_for("the port to open", || {
            let exited = server.process.try_wait().unwrap().is_some();
            // Under `--log-level warn` only stdout has the address, and only once the server is ready.
            let address = address_in(&server.log()).or_else(|| address_in(&server.read("stdout")));
            assert!(address.is_some() || !exited, "the server exited");
            address
        });
        server
    }

    /// Asserts that the server exits with a failure, and gives what it printed on stderr.
    #[track_caller]
    pub fn fail(self) -> String {
        let mut server = self.run();
        assert!(server.wait_for_exit().code().is_some_and(|code| code != 0), "expected a failure");
        server.log()
    }

    fn run(self) -> Server {
        let Self { folder, args, variables, wrapper, key } = self;
        let mut command = gavel();
        if let Some((program, its_args)) = wrapper.split_first() {
            command = isolated(Command::new(program));
            command.args(its_args).arg(env!("CARGO_BIN_EXE_gavel"));
        }
        for (name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command.arg("serve").args(args).current_dir(&folder);
        let process =
            command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("log")).spawn().unwrap();
        Server { address: ([127, 0, 0, 1], 0).into(), key, process, folder }
    }
}

impl Server {
    /// The real backend, on a checkpoint in `tests/fixtures` or at an absolute path.
    pub fn real(model: impl AsRef<Path>) -> Launch {
        let folder = tempfile::Builder::new().prefix("gavel-test-").tempdir().unwrap();
        Launch { folder, args: Vec::new(), variables: Vec::new(), wrapper: Vec::new(), key: None }
            .env("GAVEL_MODEL", fixture("").join(model))
            .env("GAVEL_PORT", "0")
            .env("GAVEL_CONTROL_SOCKET", "control.sock")
    }

    /// The backend of `supervisor/examples/scripted-backend.rs`, whose header lists its cues.
    pub fn scripted() -> Launch {
        let launch = Self::real("").file("model/journal", "");
        let model = launch.folder.path().join("model");
        let launch = launch.env("SCRIPTED_BUILD", env!("BUILD_ID"));
        launch.env("GAVEL_MODEL", model).env("GAVEL_BACKEND", Self::scripted_backend())
    }

    /// The scripted backend's program, built from the present sources.
    pub fn scripted_backend() -> &'static Path {
        scripted::program()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        Connection::open(self.address).expect("the port is open")
    }

    /// Sends exactly this, on a connection of its own, and leaves the reply to be read later.
    #[track_caller]
    pub fn begin(&self, call: &Call) -> Connection {
        let mut connection = self.connect();
        connection.write(&call.to_bytes()).expect("the server takes the request");
        connection
    }

    #[track_caller]
    pub fn call(&self, call: &Call) -> Reply {
        self.begin(call).reply()
    }

    pub fn try_call(&self, call: &Call) -> std::io::Result<Reply> {
        let mut connection = Connection::open(self.address)?;
        connection.write(&call.to_bytes())?;
        connection.try_reply()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.call(&self.keyed(Call::get(path)))
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.call(&self.keyed(Call::post(path, body)))
    }

    /// Posts to `/v1/systemone`.
    #[track_caller]
    pub fn ask(&self, request: &Value) -> Reply {
        self.call(&self.keyed(Call::ask(request)))
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.get("/status").ok()
    }

    #[track_caller]
    pub fn wait_for_status(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.status()).filter(&condition))
    }

    #[track_caller]
    pub fn wait_for_queue(&self, waiting: usize, running: usize) {
        let is_so =
            |status: &Value| status["queue"]["waiting"] == waiting && status["queue"]["running"] == running;
        self.wait_for_status(&format!("{waiting} requests waiting and {running} running"), is_so);
    }

    /// Waits until the backend is ready after exactly these restarts, oldest first, and gives the newest.
    #[track_caller]
    pub fn wait_for_recovery(&self, causes: &[&str]) -> Value {
        let status = self.wait_for_status("a new backend", |status| {
            status["backend"]["state"] == "ready" && status["restarts"].as_u64() >= Some(causes.len() as u64)
        });
        let history = status["history"].as_array().unwrap();
        let recorded: Vec<_> = history.iter().rev().map(|entry| entry["cause"].as_str().unwrap()).collect();
        assert_eq!((recorded.as_slice(), &status["restarts"]), (causes, &causes.len().into()), "{status}");
        status["history"][0].clone()
    }

    #[track_caller]
    pub fn backend_pid(&self) -> u32 {
        wait_for("a backend", || self.status()["backend"]["pid"].as_u64()) as u32
    }

    /// `gavel ARGS`, aimed at this server's control socket.
    pub fn command(&self, args: &str) -> Command {
        let mut command = gavel();
        command.args(args.split_whitespace()).env("GAVEL_CONTROL_SOCKET", self.path("control.sock"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, args: &str) -> Output {
        self.command(args).output().unwrap()
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the server to exit", || self.process.try_wait().unwrap())
    }

    /// In the server's working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn write(&self, name: &str, text: &str) {
        write(&self.path(name), text);
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn log(&self) -> String {
        self.read("log")
    }

    /// The scripted backend's record of each `start`, `check`, `begin`, `run` or `cancel`, in order.
    pub fn journal(&self, what: &str) -> Vec<String> {
        let journal = self.read("model/journal");
        journal.lines().filter_map(|line| Some(line.strip_prefix(what)?.strip_prefix(' ')?.into())).collect()
    }

    fn keyed(&self, call: Call) -> Call {
        match &self.key {
            Some(key) => call.key(key),
            None => call,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The backend follows when its link closes.
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the end of the server's log:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

/// The address in the first URL that holds nothing else. A backend's warning may name other URLs.
fn address_in(text: &str) -> Option<SocketAddr> {
    text.split("http://").skip(1).find_map(|rest| rest.split_once(['\n', '"'])?.0.parse().ok())
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
}
