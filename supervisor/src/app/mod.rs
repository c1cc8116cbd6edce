//! What the HTTP routes, the control socket and the signal handlers share.

mod description;
mod status;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use gavel_protocol::control::{Reloaded, Restarted};

use crate::config::{Config, ConfigSource};
use crate::decision_log::DecisionLog;
use crate::keys::Keys;
use crate::machine::Changes;
use crate::metrics::Metrics;
use crate::runtime::Handle;
pub use description::{Limits, ModelDetails};

pub(crate) struct App {
    pub config: Config,
    pub source: Box<dyn ConfigSource>,
    pub address: SocketAddr,
    pub keys: Keys,
    pub backend: Handle,
    pub metrics: Arc<Metrics>,
    pub decision_log: Option<DecisionLog>,
    pub started: Instant,
}

impl App {
    /// Rereads the keys, lifts the quarantines and reopens the decision log, without touching the backend.
    pub async fn reload(self: &Arc<Self>) -> Result<Reloaded, String> {
        if let Err(problem) = self.read_files(Self::reread_keys).await {
            tracing::warn!(detail = problem, "the reload failed");
            return Err(format!("{problem}. The keys are unchanged."));
        }
        let keys = self.keys.count();
        let lifted_quarantines = self.backend.clear_blame().await?;
        if let Err(problem) = self.read_files(Self::reopen_log).await {
            tracing::warn!(detail = problem, "the decision log could not be reopened");
            return Err(format!(
                "{problem}. The keys were reread, and decisions still go to the earlier file."
            ));
        }
        tracing::info!(keys, lifted_quarantines, "reloaded");
        Ok(Reloaded { keys, lifted_quarantines })
    }

    /// Rereads the settings and the keys, and replaces the backend.
    pub async fn restart(self: &Arc<Self>, models: Vec<String>) -> Result<Restarted, String> {
        tracing::info!(?models, "restart requested");
        let reread = self.read_files(|app| {
            let settings = app.source.settings()?;
            app.reread_keys()?;
            Ok(settings)
        });
        let result = match reread.await {
            Ok((mut settings, needs_stop)) => {
                if !needs_stop.is_empty() {
                    let flags = needs_stop.join(", ");
                    tracing::warn!(flags, "these changes take effect only after a full stop");
                }
                settings.max_questions = self.config.rules.max_questions;
                let changes = Changes { models, settings: Box::new(settings) };
                self.backend.restart(changes).await.map(|model| Restarted { model, needs_stop })
            }
            Err(problem) => Err(format!("{problem}. The keys and the backend are unchanged.")),
        };
        if let Err(detail) = &result {
            tracing::warn!(detail, "the restart failed");
        }
        result
    }

    fn reopen_log(&self) -> Result<()> {
        self.decision_log.as_ref().map_or(Ok(()), DecisionLog::reopen)
    }

    fn reread_keys(&self) -> Result<()> {
        self.keys.replace(Keys::load(&self.source.access()?, self.address)?)
    }

    /// Runs `read` on another thread. Files may be large or on a slow disk, and this one serves every request.
    async fn read_files<T: Send + 'static>(
        self: &Arc<Self>,
        read: fn(&Self) -> Result<T>,
    ) -> Result<T, String> {
        let app = self.clone();
        let reading = tokio::task::spawn_blocking(move || read(&app));
        reading.await.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
    }
}
