//! Bounds what clients can make the front hold or do at once, and shares that equally between keys.
//!
//! Every connection may hold a body of [`SMALL_BODY`] bytes. Anything above that comes from one shared pool,
//! as the bytes arrive and never on a header's word. The last of the pool is kept for modest bodies, so huge
//! uploads can crowd out each other but never an ordinary request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use gavel_protocol::link::Owner;
use gavel_protocol::{Code, Error};
use tokio::sync::Semaphore;

use super::pool::{Lease, Pool};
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
    places: Arc<Pool>,
    max_places: usize,
    memory: Arc<Pool>,
    pool_bytes: usize,
    workers: Arc<Semaphore>,
    /// A key's requests wait for a worker one at a time, so keys take turns.
    turnstiles: Mutex<HashMap<Owner, Weak<tokio::sync::Mutex<()>>>>,
}

/// What one request holds. Another key may take it away.
pub(super) struct Claim<'a> {
    resources: &'a Resources,
    owner: Owner,
    place: Lease,
    memory: Lease,
}

impl Resources {
    pub fn new(config: &Config) -> Self {
        Self {
            places: Arc::default(),
            // There are fewer requests than connections, so that a probe always finds one that it may take over.
            max_places: (config.max_connections * 3 / 4).max(1),
            memory: Arc::default(),
            pool_bytes: MIN_POOL.max(2 * config.max_body),
            workers: Arc::new(Semaphore::new(WORKERS)),
            turnstiles: Mutex::default(),
        }
    }

    /// Gives an empty claim, which grows with its request.
    pub fn claim(&self, owner: Owner) -> Claim<'_> {
        Claim { resources: self, owner, place: self.places.lease(owner), memory: self.memory.lease(owner) }
    }

    fn turnstile(&self, owner: Owner) -> Arc<tokio::sync::Mutex<()>> {
        let mut turnstiles = self.turnstiles.lock().unwrap_or_else(PoisonError::into_inner);
        turnstiles.retain(|_, turnstile| turnstile.strong_count() > 0);
        let turnstile = turnstiles.get(&owner).and_then(Weak::upgrade).unwrap_or_default();
        turnstiles.insert(owner, Arc::downgrade(&turnstile));
        turnstile
    }
}

impl Claim<'_> {
    /// Takes a place for a request whose body has arrived. Until then its connection can be made to give way.
    pub fn take_place(&self) -> Result<(), Error> {
        if self.place.resize(1, self.resources.max_places) { Ok(()) } else { Err(overloaded(NO_PLACE)) }
    }

    /// Reserves the memory for `bytes` in all, in place of what was reserved before.
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        let limit = self.resources.pool_bytes + if bytes <= MODEST_BODY { KEPT_FOR_MODEST } else { 0 };
        if self.memory.resize(bytes.saturating_sub(SMALL_BODY), limit) {
            Ok(())
        } else {
            Err(overloaded(NO_MEMORY))
        }
    }

    /// Returns, with the caller's refusal, once another key has taken the place or the memory.
    pub async fn evicted(&self) -> Error {
        tokio::select! {
            () = self.place.revoked() => overloaded(NO_PLACE),
            () = self.memory.revoked() => overloaded(NO_MEMORY),
        }
    }

    /// Runs work on a large body away from the serving thread.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.resources.turnstile(self.owner).lock_owned().await;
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

fn overloaded(message: &str) -> Error {
    Error::new(Code::Overloaded, message)
}
