//! The `gavel` command's end of the control socket.

use std::io::{self, BufRead, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use gavel_protocol::control::{ControlRequest, Reloaded, Restarted};
use gavel_protocol::link::to_line;
use gavel_protocol::status::Status;
use interprocess::local_socket::Stream;
use interprocess::local_socket::traits::Stream as _;
use serde::de::DeserializeOwned;

use super::{LINE_TIMEOUT, connect, default_paths, is_in_private_folder};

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
        self.0.set_recv_timeout(Some(LINE_TIMEOUT))?;
        self.ask(&ControlRequest::Status {})
    }

    /// Waits for the new backend. No `models` means the same ones again.
    ///
    /// If this process ends before the old backend has been stopped, the restart is called off.
    pub fn restart(self, models: Vec<String>) -> Result<Restarted> {
        self.ask(&ControlRequest::Restart { models })
    }

    /// Has the server reread its keys and lift its quarantines.
    pub fn reload(self) -> Result<Reloaded> {
        self.0.set_recv_timeout(Some(LINE_TIMEOUT))?;
        self.ask(&ControlRequest::Reload {})
    }

    fn ask<T: DeserializeOwned>(mut self, request: &ControlRequest) -> Result<T> {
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
