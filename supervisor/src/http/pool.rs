//! A bounded resource that requests lease. When it is full, the key that holds most loses its newest lease.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gavel_protocol::link::Owner;
use tokio::sync::SetOnce;

use crate::shares::who_gives_way;

#[derive(Default)]
pub(super) struct Pool(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the lease's id, and so oldest first. Leases that hold nothing are not listed.
    holdings: BTreeMap<u64, Holding>,
    used: usize,
    last_id: u64,
}

struct Holding {
    owner: Owner,
    amount: usize,
    revoked: Arc<SetOnce<()>>,
}

/// Holds its amount until it is dropped or revoked.
pub(super) struct Lease {
    pool: Arc<Pool>,
    id: u64,
    owner: Owner,
    revoked: Arc<SetOnce<()>>,
}

impl Pool {
    /// Gives a lease of nothing.
    pub fn lease(self: &Arc<Self>, owner: Owner) -> Lease {
        let mut state = self.lock();
        state.last_id += 1;
        Lease { pool: self.clone(), id: state.last_id, owner, revoked: Arc::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    /// Changes the amount. Gives false, and leaves the lease as it was, if the pool would then hold over `limit`.
    pub fn resize(&self, amount: usize, limit: usize) -> bool {
        if self.revoked.initialized() {
            return false;
        }
        let mut state = self.pool.lock();
        let more = amount.saturating_sub(state.holdings.get(&self.id).map_or(0, |held| held.amount));
        while more > 0 && state.used + more > limit {
            let Some(victim) = state.choose_victim(&self.owner, more).and_then(|id| state.release(id)) else {
                return false;
            };
            let _ = victim.revoked.set(());
        }
        state.release(self.id);
        if amount > 0 {
            state.used += amount;
            state
                .holdings
                .insert(self.id, Holding { owner: self.owner, amount, revoked: self.revoked.clone() });
        }
        true
    }

    /// Returns once another key has taken the lease. Its holder must then let go of what it stood for.
    pub async fn revoked(&self) {
        self.revoked.wait().await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.lock().release(self.id);
    }
}

impl State {
    fn choose_victim(&self, newcomer: &Owner, amount: usize) -> Option<u64> {
        let owner =
            who_gives_way(self.holdings.values().map(|held| (held.owner, held.amount)), newcomer, amount)?;
        self.holdings.iter().rfind(|(_, held)| held.owner == owner).map(|(&id, _)| id)
    }

    fn release(&mut self, id: u64) -> Option<Holding> {
        self.holdings.remove(&id).inspect(|held| self.used -= held.amount)
    }
}
