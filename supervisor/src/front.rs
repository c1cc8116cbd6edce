//! What the HTTP routes, the control socket and the signal handlers share.

use std::sync::Arc;
use std::time::Instant;

use gavel_protocol::Rules;

use crate::control::{Reloaded, Restarted};
use crate::http::{Budget, Manual};
use crate::keys::Keys;
use crate::lifecycle::{Changes, Handle};
use crate::metrics::Metrics;
use crate::{Config, Options, Reread};

pub(crate) struct Front {
    pub config: Config,
    pub options: Options,
    pub rules: Rules,
    pub keys: Keys,
    pub backend: Handle,
    pub metrics: Arc<Metrics>,
    pub budget: Budget,
    pub manual: Manual,
    pub started: Instant,
}

impl Front {
    /// Rereads the keys and lifts the quarantines, without touching the backend.
    pub async fn reload(&self) -> Result<Reloaded, String> {
        if let Err(problem) = self.keys.reload() {
            tracing::warn!(detail = problem, "the reload failed");
            return Err(format!("{problem}. The keys are unchanged."));
        }
        let keys = self.keys.has_file().then(|| self.keys.count());
        let lifted_quarantines = self.backend.acquit().await?;
        tracing::info!(keys, lifted_quarantines, "reloaded");
        Ok(Reloaded { keys, lifted_quarantines })
    }

    /// Rereads the settings and the keys, and replaces the backend.
    pub async fn restart(&self, models: Vec<String>) -> Result<Restarted, String> {
        tracing::info!(?models, "restart requested");
        let result = match self.reread().await {
            Ok(Reread { settings, needs_stop }) => {
                if !needs_stop.is_empty() {
                    tracing::warn!(
                        flags = needs_stop.join(", "),
                        "these changes take effect only after a full stop"
                    );
                }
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

    async fn reread(&self) -> Result<Reread, String> {
        let mut reread = Reread::new(self.config.settings.clone(), Vec::new());
        if let Some(read) = self.options.reread.clone() {
            // The files may be large or on a slow disk, and this thread serves every request.
            let reading = tokio::task::spawn_blocking(move || read());
            reread =
                reading.await.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))?;
        }
        reread.settings.max_questions = self.rules.max_questions;
        self.keys.reload()?;
        Ok(reread)
    }
}
