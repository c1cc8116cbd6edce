//! Bounds what clients can make the front hold or do at once, and shares that equally between keys.
//!
//! Every connection may hold a body of [`SMALL_BODY`] bytes. Anything above that comes from one shared pool,
//! as the bytes arrive and never on a header's word. The last of the pool is kept for modest bodies, so huge
//! uploads can crowd out each other but never an ordinary request.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use gavel_protocol::Error;
use gavel_protocol::link::Owner;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};

use super::pool::{Holder, Pool};
use crate::config::Config;

/// This is also the most that is parsed on the thread that serves every connection, in well under a millisecond.
pub(super) const SMALL_BODY: usize = 64 << 10;
/// Eight bodies of the default limit.
const MIN_POOL: usize = 128 << 20;
/// The largest request that the default size proxy lets through is smaller, in any script.
const MODEST_BODY: usize = 1 << 20;
/// Thirty-two modest bodies can arrive while huge ones fill the rest.
const KEPT_FOR_MODEST: usize = 32 << 20;
/// The threads for large bodies. Each may hold an inflated body and its tree, outside the pool.
const WORKERS: usize = 2;

const NO_PLACE: &str = "too many requests are open at once; retry, or raise --max-connections";
const NO_MEMORY: &str = "too many large bodies are arriving at once; retry";

pub(super) struct Resources {
    places: Mutex<Pool>,
    max_places: usize,
    memory: Mutex<Pool>,
    pool_bytes: usize,
    claims: AtomicU64,
    workers: Arc<Semaphore>,
    /// A key's requests wait for a worker one at a time, so keys take turns.
    turnstiles: Mutex<HashMap<Owner, Weak<tokio::sync::Mutex<()>>>>,
}

/// What one request holds. Another key may take it away.
pub(super) struct Claim<'a> {
    resources: &'a Resources,
    holder: Arc<Holder>,
}

impl Resources {
    pub fn new(config: &Config) -> Self {
        Self {
            places: Mutex::new(Pool::new(NO_PLACE)),
            // There are fewer requests than connections, so that a probe always finds one that it may take over.
            max_places: (config.max_connections * 3 / 4).max(1),
            memory: Mutex::new(Pool::new(NO_MEMORY)),
            pool_bytes: MIN_POOL.max(2 * config.max_body),
            claims: AtomicU64::new(0),
            workers: Arc::new(Semaphore::new(WORKERS)),
            turnstiles: Mutex::default(),
        }
    }

    /// Gives an empty claim, which grows with its request.
    pub fn claim(&self, owner: Owner) -> Claim<'_> {
        let id = self.claims.fetch_add(1, Ordering::Relaxed);
        Claim { resources: self, holder: Arc::new(Holder { id, owner, evicted: SetOnce::new() }) }
    }

    fn turnstile(&self, owner: Owner) -> Arc<tokio::sync::Mutex<()>> {
        let mut turnstiles = self.turnstiles.lock();
        turnstiles.retain(|_, turnstile| turnstile.strong_count() > 0);
        let turnstile = turnstiles.get(&owner).and_then(Weak::upgrade).unwrap_or_default();
        turnstiles.insert(owner, Arc::downgrade(&turnstile));
        turnstile
    }
}

impl Claim<'_> {
    /// Takes a place for a request whose body has arrived. Until then its connection can be made to give way.
    pub fn take_place(&self) -> Result<(), Error> {
        self.resources.places.lock().resize(&self.holder, 1, self.resources.max_places)
    }

    /// Reserves the memory for `bytes` in all, in place of what was reserved before.
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        let limit = self.resources.pool_bytes + if bytes <= MODEST_BODY { KEPT_FOR_MODEST } else { 0 };
        self.resources.memory.lock().resize(&self.holder, bytes.saturating_sub(SMALL_BODY), limit)
    }

    /// Returns, with the caller's refusal, once another key has taken the place or the memory.
    pub async fn evicted(&self) -> Error {
        self.holder.evicted.wait().await.clone()
    }

    pub async fn unless_evicted<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            biased;
            result = work => result,
            refusal = self.evicted() => Err(refusal),
        }
    }

    /// Runs work on a large body away from the serving thread.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.resources.turnstile(self.holder.owner).lock_owned().await;
        let worker = self.resources.workers.clone().acquire_owned().await;
        drop(turn);
        // The permit moves with the work, which goes on if its caller hangs up.
        let task = tokio::task::spawn_blocking(move || {
            let result = work();
            drop(worker);
            result
        });
        task.await.unwrap_or_else(|_| Err(Error::internal("the request could not be processed")))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.resources.places.lock().release(&self.holder);
        self.resources.memory.lock().release(&self.holder);
    }
}
