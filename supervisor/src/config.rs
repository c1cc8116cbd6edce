//! Everything that `gavel serve` was told. The flags of the same names document the fields.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use gavel_protocol::Rules;
use gavel_protocol::link::Settings;

pub struct Config {
    pub host: String,
    pub port: u16,
    /// `None` for the default, which follows from the port.
    pub control_socket: Option<PathBuf>,
    pub access: Access,
    pub decision_log: Option<PathBuf>,
    pub backend: PathBuf,
    pub settings: Settings,
    pub rules: Rules,
    pub max_body: usize,
    pub max_queue: usize,
    pub max_connections: usize,
    pub request_timeout: Duration,
    pub stall_timeout: Duration,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub idle_timeout: Duration,
}

/// Who may call the server, and who may see all of its usage.
#[derive(Default)]
pub struct Access {
    pub api_key: Option<String>,
    pub api_key_file: Option<PathBuf>,
    pub operators: Vec<String>,
    pub no_auth: bool,
}

/// Reads the flags, the variables and the configuration file again, for a reload or a restart.
pub trait ConfigSource: Send + Sync {
    fn access(&self) -> Result<Access>;

    /// Gives the backend's settings, and the other flags that have changed, which only a new server can apply.
    fn settings(&self) -> Result<(Settings, Vec<String>)>;
}

impl Config {
    /// Where the server is to listen.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        let unknown = || format!("--host {} is not an address or a known name", self.host);
        let addresses =
            (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs().with_context(unknown)?;
        addresses.min_by_key(SocketAddr::is_ipv6).with_context(unknown)
    }
}
