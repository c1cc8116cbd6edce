//! Bounds what clients can make the front hold or do at once.
//!
//! Every connection may hold a body of [`SMALL_BODY`] bytes. Anything above that comes from one shared pool,
//! as the bytes arrive and never on a header's word. The last of the pool is kept for modest bodies, so huge
//! uploads can crowd out each other but never an ordinary request.

use std::sync::Arc;

use gavel_protocol::{Code, Error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Config;

/// This is also the most that is parsed on the thread that serves every connection.
pub(super) const SMALL_BODY: usize = 64 << 10;
const MIN_POOL: usize = 128 << 20;
/// A body up to this size may also use [`KEPT_FOR_MODEST`].
const MODEST_BODY: usize = 1 << 20;
const KEPT_FOR_MODEST: usize = 32 << 20;
const KIB: usize = 1 << 10;
/// The threads for large bodies. Each may hold an inflated body and its tree, outside the pool.
const WORKERS: usize = 2;

pub(crate) struct Budget {
    requests: Arc<Semaphore>,
    pool_kib: Arc<Semaphore>,
    workers: Arc<Semaphore>,
}

/// One body's share of the pool, in KiB.
pub(super) struct Reservation(OwnedSemaphorePermit);

impl Budget {
    pub fn new(config: &Config) -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            // There are fewer requests than connections, so that a probe always finds one that it may take over.
            requests: semaphore((config.max_connections * 3 / 4).max(1)),
            pool_kib: semaphore((MIN_POOL.max(2 * config.max_body) + KEPT_FOR_MODEST) / KIB),
            workers: semaphore(WORKERS),
        }
    }

    /// An empty reservation, which grows with its body.
    pub(super) fn reserve(&self) -> Result<Reservation, Error> {
        take(&self.pool_kib, 0).map(Reservation)
    }

    /// A place for a request whose body has arrived. Until then its connection can be made to give way.
    pub(super) fn place(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.requests.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                Code::Overloaded,
                "too many requests are open at once; retry, or raise --max-connections",
            )
        })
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
        let held = self.0.num_permits();
        let needed = bytes.saturating_sub(SMALL_BODY).div_ceil(KIB);
        if needed <= held {
            drop(self.0.split(held - needed));
            return Ok(());
        }
        let pool = self.0.semaphore();
        let more = take(pool, needed - held)?;
        if bytes > MODEST_BODY && pool.available_permits() < KEPT_FOR_MODEST / KIB {
            return Err(pool_is_full());
        }
        self.0.merge(more);
        Ok(())
    }
}

fn take(pool: &Arc<Semaphore>, kib: usize) -> Result<OwnedSemaphorePermit, Error> {
    let permit = u32::try_from(kib).ok().and_then(|kib| pool.clone().try_acquire_many_owned(kib).ok());
    permit.ok_or_else(pool_is_full)
}

fn pool_is_full() -> Error {
    Error::new(Code::Overloaded, "too many large bodies are arriving at once; retry")
}
