//! What the `gavel` command asks of a running server over its control socket, one JSON line each way.
//!
//! The reply is a `Result` of the type that the request names, or of a message.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    /// Gives a [`Status`](crate::status::Status).
    Status {},
    /// Gives [`Restarted`]. With no `models`, the same ones are loaded again.
    Restart { models: Vec<String> },
    /// Gives [`Reloaded`].
    Reload {},
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reloaded {
    /// How many keys are accepted now. With none, the server needs no key.
    pub keys: usize,
    pub lifted_quarantines: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restarted {
    /// The main model.
    pub model: String,
    /// The settings that have changed in the file, and that only a new server can apply.
    pub needs_stop: Vec<String>,
}
