//! The control socket: one JSON line in, one out. Its mode, 0600, is its only guard.
//!
//! By default it is `gavel-UID/PORT.sock` in the first of a few folders that can be written, so that it is
//! found from the port alone, also under a read-only root.

mod client;

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use gavel_protocol::control::ControlRequest;
use gavel_protocol::link::to_line;
use interprocess::local_socket::tokio::{Listener, Stream as AsyncStream, prelude::*};
use interprocess::local_socket::traits::Stream as _;
use interprocess::local_socket::{GenericFilePath, ListenerOptions, Stream};
use interprocess::os::unix::local_socket::ListenerOptionsExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::app::App;
use crate::keys::Scope;
pub use client::Client;

/// A request holds no more than a few paths.
const MAX_REQUEST: u64 = 64 << 10;
/// Half of the descriptors that HTTP clients may never take.
const MAX_CLIENTS: usize = 32;
/// A line takes microseconds, so this only ends a wait for a process that is frozen.
const LINE_TIMEOUT: Duration = Duration::from_secs(10);
/// An operator's Ctrl-C then seems to take effect at once.
const HANG_UP_PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// Opens the socket. Gives `None` if no default folder can be written, which is no reason not to serve.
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

pub(crate) async fn accept(listener: Listener, app: Arc<App>, mut closing: watch::Receiver<bool>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            _ = closing.changed() => break,
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok(stream) => {
                    clients.spawn(answer(stream, app.clone()));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
    drop(listener);
    // An operator may be waiting to hear why the server is ending.
    let _ = timeout(Duration::from_secs(1), clients.join_all()).await;
}

async fn answer(mut stream: AsyncStream, app: Arc<App>) -> io::Result<()> {
    let mut line = String::new();
    timeout(LINE_TIMEOUT, BufReader::new(&mut stream).take(MAX_REQUEST).read_line(&mut line)).await??;
    let reply = match serde_json::from_str(&line) {
        Ok(ControlRequest::Status {}) => to_line(&Ok::<_, ()>(app.status(Scope::Everything))),
        Ok(ControlRequest::Restart { models }) => tokio::select! {
            biased;
            result = app.restart(models) => to_line(&result),
            () = hang_up(&mut stream) => {
                tracing::info!("the operator hung up; the restart is called off, unless it has swapped already");
                return Ok(());
            }
        },
        Ok(ControlRequest::Reload {}) => to_line(&app.reload().await),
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
