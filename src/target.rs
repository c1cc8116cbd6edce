//! The flags that say which running server a command is for.

use std::path::PathBuf;

use gavel_supervisor::control::Client;

use crate::values;

#[derive(clap::Args)]
pub struct Target {
    /// The server's port, from which its control socket is found
    #[arg(long, env = "GAVEL_PORT", default_value = "8080", value_parser = values::port)]
    port: u16,
    /// The server's control socket, if it was given one
    #[arg(long, env = "GAVEL_CONTROL_SOCKET", value_name = "PATH")]
    control_socket: Option<PathBuf>,
}

impl Target {
    pub fn connect(&self) -> anyhow::Result<Client> {
        Client::connect(self.control_socket.as_deref(), self.port)
    }
}
