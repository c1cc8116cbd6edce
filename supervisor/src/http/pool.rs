//! A bounded resource that requests hold. When it is full, the key that holds most loses its newest request.

use std::collections::BTreeMap;
use std::sync::Arc;

use gavel_protocol::link::Owner;
use gavel_protocol::{Code, Error};
use tokio::sync::SetOnce;

use crate::shares::who_gives_way;

pub(super) struct Pool {
    /// What a request is told when it gets no room, or loses it.
    refusal: Error,
    /// By the holder's id, and so oldest first. Those that hold nothing are not listed.
    holdings: BTreeMap<u64, (Arc<Holder>, usize)>,
    used: usize,
}

/// One request.
pub(super) struct Holder {
    pub id: u64,
    pub owner: Owner,
    /// Set once another key has taken what it held. It must then let go of all that it has.
    pub evicted: SetOnce<Error>,
}

impl Pool {
    pub fn new(refusal: &str) -> Self {
        Self { refusal: Error::new(Code::Overloaded, refusal), holdings: BTreeMap::new(), used: 0 }
    }

    /// Changes a holder's amount. Fails, and leaves that as it was, if the pool would then hold over `limit`.
    pub fn resize(&mut self, holder: &Arc<Holder>, amount: usize, limit: usize) -> Result<(), Error> {
        if let Some(refusal) = holder.evicted.get() {
            return Err(refusal.clone());
        }
        let more = amount.saturating_sub(self.holdings.get(&holder.id).map_or(0, |&(_, held)| held));
        while more > 0 && self.used + more > limit {
            let victim = self.choose_victim(&holder.owner, more).ok_or_else(|| self.refusal.clone())?;
            self.release(&victim);
            let _ = victim.evicted.set(self.refusal.clone());
        }
        self.release(holder);
        if amount > 0 {
            self.used += amount;
            self.holdings.insert(holder.id, (holder.clone(), amount));
        }
        Ok(())
    }

    pub fn release(&mut self, holder: &Holder) {
        self.used -= self.holdings.remove(&holder.id).map_or(0, |(_, held)| held);
    }

    fn choose_victim(&self, newcomer: &Owner, amount: usize) -> Option<Arc<Holder>> {
        let holdings = self.holdings.values().map(|(holder, held)| (holder.owner, *held));
        let owner = who_gives_way(holdings, newcomer, amount)?;
        self.holdings.values().map(|(holder, _)| holder).rfind(|holder| holder.owner == owner).cloned()
    }
}
