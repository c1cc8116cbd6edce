//! Everything that `gavel serve` was told. The flags of the same names document the fields.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gavel_protocol::Rules;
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

/// What [`Config`] has no field for.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// `--compat hosted`.
    pub hosted: bool,
    /// Called for each restart. Without it, the first settings are used again.
    pub reread: Option<Arc<dyn Fn() -> anyhow::Result<Reread> + Send + Sync>>,
}

/// What the flags, the variables and the files that they name say now.
#[non_exhaustive]
pub struct Reread {
    pub settings: Settings,
    /// The flags that have changed, and that only a new server can apply.
    pub needs_stop: Vec<String>,
}

impl Config {
    pub(crate) fn rules(&self, options: &Options) -> Rules {
        let mut rules = Rules::new(self.max_input_proxy_tokens);
        rules.max_questions = self.settings.max_questions;
        rules.hosted = options.hosted;
        rules
    }
}

impl Reread {
    pub fn new(settings: Settings, needs_stop: Vec<String>) -> Self {
        Self { settings, needs_stop }
    }
}
