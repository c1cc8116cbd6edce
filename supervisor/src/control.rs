//! The control socket: one JSON line in, one out. Its mode, 0600, is its only guard.
//!
//! By default it is `gavel-UID/PORT.sock` in the first of a few folders that can be written, so that it is
//! found from the port alone, also under a read-only root.

use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use interprocess::local_socket::tokio::{Listener, Stream as AsyncStream, prelude::*};
use interprocess::local_socket::traits::Stream as _;
use interprocess::local_socket::{GenericFilePath, ListenerOptions, Stream};
use interprocess::os::unix::local_socket::ListenerOptionsExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::front::Front;
use crate::keys::Scope;
use crate::status::{Report, Status};

const MAX_REQUEST: u64 = 64 << 10;
const MAX_CLIENTS: usize = 32;
const LINE_TIMEOUT: Duration = Duration::from_secs(10);
const HANG_UP_PROBE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Status {},
    Restart {
        models: Vec<String>,
        /// Without it the reply is the model's name alone, as an earlier `gavel` expects.
        #[serde(default)]
        in_detail: bool,
    },
    Reload {},
}

/// What a reload changed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reloaded {
    /// How many keys are accepted now. With none, the server needs no key.
    pub keys: usize,
    pub lifted_quarantines: usize,
}

/// What a restart came to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restarted {
    /// The main model.
    pub model: String,
    /// The settings that have changed in the file, and that only a new server can apply.
    pub needs_stop: Vec<String>,
}

/// A connection to a running server, good for one request.
pub struct Client(Stream);

impl Client {
    pub fn connect(path: Option<&Path>, port: u16) -> Result<Self> {
        let candidates = match path {
            Some(path) => vec![path.to_owned()],
            None => default_paths(port).into_iter().filter(|path| is_in_private_folder(path)).collect(),
        };
        let mut problem = format!("no server of this user has port {port}");
        for candidate in candidates {
            match connect(&candidate) {
                Ok(stream) => return Ok(Self(stream)),
                Err(error) if path.is_none() && error.kind() == ErrorKind::NotFound => {}
                Err(error) => problem = format!("no server answers at {}: {error}", candidate.display()),
            }
        }
        bail!(
            "{problem}; start `gavel serve`, or give its --port or --control-socket, as the user who runs it"
        )
    }

    pub fn status(self) -> Result<Status> {
        self.ask_status()
    }

    /// All that `GET /status` holds.
    pub fn report(self) -> Result<Report> {
        self.ask_status()
    }

    fn ask_status<T: DeserializeOwned>(self) -> Result<T> {
        self.0.set_recv_timeout(Some(LINE_TIMEOUT))?;
        self.ask(&Request::Status {})
    }

    /// Waits for the new backend, and gives its model. No `models` means the same ones again.
    /// If this process ends before the old backend has been stopped, the restart is called off.
    pub fn restart(self, models: Vec<String>) -> Result<String> {
        Ok(self.restart_in_detail(models)?.model)
    }

    /// The same, with all that the server says.
    pub fn restart_in_detail(self, models: Vec<String>) -> Result<Restarted> {
        /// A server that was started before an upgrade gives only the name.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Reply {
            Name(String),
            Whole(Restarted),
        }
        Ok(match self.ask(&Request::Restart { models, in_detail: true })? {
            Reply::Name(model) => Restarted { model, needs_stop: Vec::new() },
            Reply::Whole(restarted) => restarted,
        })
    }

    /// Has the server reread its keys and lift its quarantines.
    pub fn reload(self) -> Result<Reloaded> {
        self.0.set_recv_timeout(Some(LINE_TIMEOUT))?;
        self.ask(&Request::Reload {})
    }

    fn ask<T: DeserializeOwned>(mut self, request: &Request) -> Result<T> {
        self.0.write_all(&to_line(request)).context("the server closed the control socket")?;
        let mut line = String::new();
        if io::BufReader::new(self.0).read_line(&mut line).context("the server does not answer")? == 0 {
            bail!("the server ended before it answered; see its log");
        }
        let reply: Result<T, String> = serde_json::from_str(&line)
            .context("the server's answer is not one that this version can read")?;
        reply.map_err(|message| anyhow!(message))
    }
}

/// `None` if no default folder can be written, which is no reason not to serve.
pub(crate) fn bind(path: Option<&Path>, port: u16) -> Result<Option<Listener>> {
    let failure = |path: &Path, error| {
        anyhow!(
            "cannot use {} as the control socket: {error}; choose another with --control-socket",
            path.display()
        )
    };
    if let Some(path) = path {
        return listen(path).map(Some).map_err(|error| failure(path, error));
    }
    for path in default_paths(port) {
        if let Some(folder) = path.parent() {
            // It may be there already. The next check decides whether it will do.
            let _ = DirBuilder::new().mode(0o700).create(folder);
        }
        if !is_in_private_folder(&path) {
            continue;
        }
        match listen(&path) {
            Ok(listener) => return Ok(Some(listener)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(failure(&path, error)),
            Err(_) => {}
        }
    }
    tracing::warn!(
        "no folder for the control socket; `gavel status` and `gavel restart` need --control-socket"
    );
    Ok(None)
}

pub(crate) async fn accept(listener: Listener, front: Arc<Front>, mut closing: watch::Receiver<bool>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            _ = closing.changed() => break,
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok(stream) => {
                    clients.spawn(answer(stream, front.clone()));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
    drop(listener);
    // An operator may be waiting to hear why the server is ending.
    let _ = timeout(Duration::from_secs(1), clients.join_all()).await;
}

async fn answer(mut stream: AsyncStream, front: Arc<Front>) -> io::Result<()> {
    let mut line = String::new();
    timeout(LINE_TIMEOUT, BufReader::new(&mut stream).take(MAX_REQUEST).read_line(&mut line)).await??;
    let reply = match serde_json::from_str(&line) {
        Ok(Request::Status {}) => to_line(&Ok::<_, ()>(Report::of(&front, Scope::Everything))),
        Ok(Request::Restart { models, in_detail }) => tokio::select! {
            biased;
            result = front.restart(models) => {
                if in_detail { to_line(&result) } else { to_line(&result.map(|restarted| restarted.model)) }
            }
            () = hang_up(&mut stream) => {
                tracing::info!("the operator hung up; the restart is called off, unless it has swapped already");
                return Ok(());
            }
        },
        Ok(Request::Reload {}) => to_line(&front.reload().await),
        Err(error) => to_line(&Err::<(), _>(format!("not a command that this server knows: {error}"))),
    };
    timeout(LINE_TIMEOUT, stream.write_all(&reply)).await?
}

/// Returns when the client has gone.
async fn hang_up(stream: &mut AsyncStream) {
    let _ = tokio::io::copy(stream, &mut tokio::io::sink()).await;
    // A script may close only its writing side and still await the answer. A space before that is valid JSON.
    while stream.write_all(b" ").await.is_ok() {
        tokio::time::sleep(HANG_UP_PROBE_INTERVAL).await;
    }
}

/// Replaces a socket left by a crash, but never a live one or another kind of file.
fn listen(path: &Path) -> io::Result<Listener> {
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other("a file that is not a socket is there"));
        }
        match connect(path) {
            Ok(_) => return Err(io::Error::new(ErrorKind::AddrInUse, "another server is using it")),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => return Err(error),
        }
    }
    ListenerOptions::new().name(path.to_fs_name::<GenericFilePath>()?).mode(0o600).create_tokio()
}

fn connect(path: &Path) -> io::Result<Stream> {
    Stream::connect(path.to_fs_name::<GenericFilePath>()?)
}

/// The fixed folders come first, since a service and an operator's shell seldom share variables.
fn default_paths(port: u16) -> [PathBuf; 3] {
    let name = format!("gavel-{}/{port}.sock", nix::unistd::geteuid());
    ["/tmp".into(), "/dev/shm".into(), std::env::temp_dir()].map(|folder: PathBuf| folder.join(&name))
}

/// Anyone can make a folder in `/tmp`, and could then pose as the server.
fn is_in_private_folder(path: &Path) -> bool {
    path.parent().and_then(|folder| fs::symlink_metadata(folder).ok()).is_some_and(|folder| {
        folder.is_dir() && folder.uid() == nix::unistd::geteuid().as_raw() && folder.mode() & 0o022 == 0
    })
}

fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("control messages have string keys");
    line.push(b'\n');
    line
}
