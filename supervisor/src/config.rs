//! Everything that `gavel serve` was told. The flags of the same names document the fields.

use std::path::PathBuf;
use std::time::Duration;

use gavel_protocol::link::Settings;

pub struct Config {
    pub host: String,
    pub port: u16,
    /// `None` for the default, which follows from the port.
    pub control_socket: Option<PathBuf>,
    pub api_key: Option<String>,
    pub api_key_file: Option<PathBuf>,
    pub no_auth: bool,
    pub backend: PathBuf,
    pub settings: Settings,
    pub max_body: usize,
    pub max_input_proxy_tokens: usize,
    pub max_queue: usize,
    pub max_connections: usize,
    pub request_timeout: Duration,
    pub stall_timeout: Duration,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub idle_timeout: Duration,
}
