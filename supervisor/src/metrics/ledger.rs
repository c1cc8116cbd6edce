//! The counts of decisions: in all, by key name and by model.

use std::collections::BTreeMap;
use std::time::Duration;

use gavel_protocol::link::ShedReason;
use gavel_protocol::status::Account;

use super::HUNG_UP;
use crate::keys::Scope;
use crate::queue::Receipt;

/// Counters are never dropped, so without a bound the names would pile up as keys and models are changed.
const MAX_ACCOUNTS: usize = 1000;
/// The account that all later names share.
const OTHER: &str = "other";

/// A request for a decision that has ended.
pub(crate) struct Decision<'a> {
    pub route: &'a str,
    pub status: u16,
    pub took: Duration,
    /// The key's name, or `None` if the key was refused.
    pub key: Option<&'a str>,
    /// `None` before the first model has loaded.
    pub model: Option<&'a str>,
    pub receipt: Option<&'a Receipt>,
    pub shed: Option<ShedReason>,
}

#[derive(Default)]
pub(crate) struct Ledger {
    all: Usage,
    by_key: BTreeMap<String, Usage>,
}

/// The decisions of the whole server, or of the keys of one name.
#[derive(Clone, Default)]
pub(crate) struct Usage {
    pub total: Account,
    pub by_model: BTreeMap<String, Account>,
    pub saved_tokens: u64,
    /// By the reason's name.
    shed: BTreeMap<&'static str, u64>,
    /// The sum over answered requests.
    pub waited: Duration,
}

impl Decision<'_> {
    /// The receipt of a request whose answer also passed the front's checks.
    pub fn answered(&self) -> Option<&Receipt> {
        self.receipt.filter(|_| self.status < 400)
    }
}

impl Ledger {
    pub fn enter(&mut self, decision: &Decision) {
        self.all.enter(decision);
        if let Some(key) = decision.key {
            account(&mut self.by_key, key).enter(decision);
        }
    }

    /// Gives the usage that `scope` may see, and the total of each key name in it.
    pub fn statement(&self, scope: Scope) -> (Usage, BTreeMap<String, Account>) {
        let totals = self.by_key.iter().map(|(name, usage)| (name.clone(), usage.total));
        match scope {
            Scope::Everything => (self.all.clone(), totals.collect()),
            Scope::Key(own) => {
                let usage = self.by_key.get(own).cloned().unwrap_or_default();
                (usage, totals.filter(|(name, _)| name == own).collect())
            }
        }
    }
}

impl Usage {
    fn enter(&mut self, decision: &Decision) {
        charge(&mut self.total, decision);
        if let Some(model) = decision.model {
            charge(account(&mut self.by_model, model), decision);
        }
        self.saved_tokens += decision.receipt.map_or(0, |receipt| receipt.effort.saved_tokens as u64);
        if let Some(reason) = decision.shed {
            *self.shed.entry(reason.name()).or_default() += 1;
        }
        self.waited += decision.answered().map_or(Duration::ZERO, |receipt| receipt.waited);
    }

    /// Gives a count for every reason, so that each shows before its first time.
    pub fn shed(&self) -> BTreeMap<String, u64> {
        let count = |name: &str| (name.into(), self.shed.get(name).copied().unwrap_or(0));
        ShedReason::ALL.map(ShedReason::name).map(count).into()
    }
}

fn account<'a, T: Default>(accounts: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    let has_room = accounts.len() < MAX_ACCOUNTS || accounts.contains_key(name);
    accounts.entry(if has_room { name } else { OTHER }.into()).or_default()
}

fn charge(Account { requests, tokens }: &mut Account, decision: &Decision) {
    requests.total += 1;
    match decision.status {
        HUNG_UP => requests.abandoned += 1,
        500.. => requests.failed += 1,
        400.. => requests.refused += 1,
        _ => {
            requests.answered += 1;
            requests.answered_seconds += decision.took.as_secs_f64();
        }
    }
    if let Some(receipt) = decision.receipt {
        tokens.input += receipt.input_tokens as u64;
        tokens.computed += receipt.effort.computed_tokens as u64;
        tokens.cached += receipt.effort.cached_tokens as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_bound_share_one_account_and_earlier_ones_keep_theirs() {
        let mut ledger = Ledger::default();
        for number in (0..MAX_ACCOUNTS + 5).chain([0]) {
            ledger.enter(&Decision {
                route: "/decide",
                status: 422,
                took: Duration::ZERO,
                key: Some(&format!("team {number}")),
                model: None,
                receipt: None,
                shed: None,
            });
        }
        assert_eq!(ledger.by_key.len(), MAX_ACCOUNTS + 1);
        assert_eq!(ledger.by_key[OTHER].total.requests.refused, 5);
        assert_eq!(ledger.by_key["team 0"].total.requests.refused, 2);
    }
}
