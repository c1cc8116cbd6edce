//! Bounds what clients can make the front hold or do at once.
//!
//! Every request may hold [`SMALL_BODY`] bytes, and the number of requests is capped. Anything above that comes
//! from one shared pool, so large uploads can crowd out each other but never an ordinary request.

use std::sync::Arc;

use gavel_protocol::{Code, Error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Config;

/// This is also the most that is parsed on the thread that serves every connection.
pub(super) const SMALL_BODY: usize = 64 << 10;
const MIN_POOL: usize = 128 << 20;
const KIB: usize = 1 << 10;
/// The threads for large bodies. Each may hold an inflated body and its tree, outside the pool.
const WORKERS: usize = 2;

pub(crate) struct Budget {
    requests: Arc<Semaphore>,
    pool_kib: Arc<Semaphore>,
    workers: Arc<Semaphore>,
}

pub(super) struct Reservation {
    _request: OwnedSemaphorePermit,
    kib: OwnedSemaphorePermit,
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            // There are fewer requests than connections, so that a probe always finds one that it may take over.
            requests: semaphore((config.max_connections * 3 / 4).max(1)),
            pool_kib: semaphore(MIN_POOL.max(2 * config.max_body) / KIB),
            workers: semaphore(WORKERS),
        }
    }

    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation, Error> {
        let request = self.requests.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                Code::Overloaded,
                "too many requests are open at once; retry, or raise --max-connections",
            )
        })?;
        Ok(Reservation { _request: request, kib: take(&self.pool_kib, pooled_kib(bytes))? })
    }

    /// Runs work on a large body away from the serving thread.
    pub(super) async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let worker = self.workers.clone().acquire_owned().await;
        // The permit moves with the work, which goes on if its caller hangs up.
        let task = tokio::task::spawn_blocking(move || {
            let result = work();
            drop(worker);
            result
        });
        task.await.unwrap_or_else(|_| Err(Error::internal("the request could not be processed")))
    }
}

impl Reservation {
    pub fn resize(&mut self, bytes: usize) -> Result<(), Error> {
        let held = self.kib.num_permits();
        let needed = pooled_kib(bytes);
        if needed > held {
            self.kib.merge(take(self.kib.semaphore(), needed - held)?);
        } else {
            drop(self.kib.split(held - needed));
        }
        Ok(())
    }
}

fn pooled_kib(bytes: usize) -> usize {
    bytes.saturating_sub(SMALL_BODY).div_ceil(KIB)
}

fn take(pool: &Arc<Semaphore>, kib: usize) -> Result<OwnedSemaphorePermit, Error> {
    let permit = u32::try_from(kib).ok().and_then(|kib| pool.clone().try_acquire_many_owned(kib).ok());
    permit.ok_or_else(|| Error::new(Code::Overloaded, "too many large bodies are arriving at once; retry"))
}
