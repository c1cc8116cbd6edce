//! The counts of decisions that both `/status` and `/metrics` show: in all, by key name and by model.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::{HUNG_UP, Labels};
use crate::lifecycle::{Shed, Timing};
use crate::status::{Account, AccountTokens, Requests};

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
    pub work: Option<&'a Work>,
    pub shed: Option<Shed>,
}

/// What the backend did for a request that it finished.
#[derive(Clone)]
pub(crate) struct Work {
    /// The label of the model that answered, and its fingerprint.
    pub model: String,
    pub fingerprint: String,
    pub timing: Timing,
    pub tokens: AccountTokens,
}

pub(crate) struct Ledger {
    pub total: Account,
    pub by_key: BTreeMap<String, Account>,
    pub by_model: BTreeMap<String, Account>,
    /// By the reason's name.
    pub shed: BTreeMap<&'static str, u64>,
    /// The sum over answered requests.
    pub waited: Duration,
}

impl Decision<'_> {
    /// The times of a request that was answered.
    pub fn timing(&self) -> Option<Timing> {
        self.work.filter(|_| self.status < 400).map(|work| work.timing)
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            total: Account::default(),
            by_key: BTreeMap::new(),
            by_model: BTreeMap::new(),
            shed: Shed::ALL.map(|reason| (reason.name(), 0)).into(),
            waited: Duration::ZERO,
        }
    }

    pub fn enter(&mut self, decision: &Decision) {
        charge(&mut self.total, decision);
        if let Some(key) = decision.key {
            charge(account(&mut self.by_key, key), decision);
        }
        if let Some(model) = decision.model {
            charge(account(&mut self.by_model, model), decision);
        }
        if let Some(reason) = decision.shed {
            *self.shed.entry(reason.name()).or_default() += 1;
        }
        if let Some(timing) = decision.timing() {
            self.waited += timing.queue;
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        let cached = ConstCounter::new(self.total.tokens.cached);
        registry.register("tokens_cached", "Tokens that came from the prefix cache", cached);

        let shed = Family::<Labels<1>, Counter>::default();
        for (&reason, &count) in &self.shed {
            shed.get_or_create(&[("reason", reason.into())]).inc_by(count);
        }
        registry.register("shed", "Requests turned away because the server was busy", shed);

        register_accounts(registry, "key", &self.by_key);
        register_accounts(registry, "model", &self.by_model);
    }
}

fn account<'a>(accounts: &'a mut BTreeMap<String, Account>, name: &str) -> &'a mut Account {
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
    if let Some(work) = decision.work {
        tokens.input += work.tokens.input;
        tokens.computed += work.tokens.computed;
        tokens.cached += work.tokens.cached;
    }
}

fn register_accounts(registry: &mut Registry, label: &'static str, accounts: &BTreeMap<String, Account>) {
    let requests = Family::<Labels<2>, Counter>::default();
    let tokens = Family::<Labels<2>, Counter>::default();
    for (name, account) in accounts {
        let Requests { answered, refused, failed, abandoned, .. } = account.requests;
        let outcomes =
            [("answered", answered), ("refused", refused), ("failed", failed), ("abandoned", abandoned)];
        for (outcome, count) in outcomes {
            requests.get_or_create(&[(label, name.clone()), ("outcome", outcome.into())]).inc_by(count);
        }
        let AccountTokens { input, computed, cached } = account.tokens;
        for (kind, count) in [("input", input), ("computed", computed), ("cached", cached)] {
            tokens.get_or_create(&[(label, name.clone()), ("kind", kind.into())]).inc_by(count);
        }
    }
    registry.register(format!("{label}_requests"), format!("Decisions by {label} and outcome"), requests);
    registry.register(format!("{label}_tokens"), format!("Tokens of finished decisions by {label}"), tokens);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_bound_share_one_account_and_earlier_ones_keep_theirs() {
        let mut ledger = Ledger::new();
        for number in (0..MAX_ACCOUNTS + 5).chain([0]) {
            ledger.enter(&Decision {
                route: "/decide",
                status: 422,
                took: Duration::ZERO,
                key: Some(&format!("team {number}")),
                model: None,
                work: None,
                shed: None,
            });
        }
        assert_eq!(ledger.by_key.len(), MAX_ACCOUNTS + 1);
        assert_eq!(ledger.by_key[OTHER].requests.refused, 5);
        assert_eq!(ledger.by_key["team 0"].requests.refused, 2);
    }
}
