//! What the HTTP routes, the control socket and the signal handlers share.

use std::sync::Arc;
use std::time::Instant;

use crate::Config;
use crate::control::Reloaded;
use crate::fitted::read_fitted;
use crate::http::Budget;
use crate::keys::Keys;
use crate::lifecycle::{Changes, Handle};
use crate::metrics::Metrics;

pub(crate) struct Front {
    pub config: Config,
    pub keys: Keys,
    pub backend: Handle,
    pub metrics: Arc<Metrics>,
    pub budget: Budget,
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

    /// Rereads the fitted files and the keys, and replaces the backend. Gives the model now served.
    pub async fn restart(&self, models: Vec<String>) -> Result<String, String> {
        tracing::info!(?models, "restart requested");
        let result = match self.reread(models).await {
            Ok(changes) => self.backend.restart(changes).await,
            Err(problem) => Err(format!("{problem}. The keys and the backend are unchanged.")),
        };
        if let Err(detail) = &result {
            tracing::warn!(detail, "the restart failed");
        }
        result
    }

    async fn reread(&self, models: Vec<String>) -> Result<Changes, String> {
        let earlier = self.config.settings.fitted.clone();
        // The files may be large or on a slow disk, and this thread serves every request.
        let reading =
            tokio::task::spawn_blocking(move || read_fitted(earlier.iter().map(|file| &*file.path)));
        let fitted = reading.await.map_err(|error| error.to_string())??;
        self.keys.reload()?;
        Ok(Changes { models, fitted })
    }
}
